"""The embedder's own functions as tools."""

import enum
import functools
import sys
import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pydantic
import pytest
import trio

import mcpledger
from tests.agent.scripted import Scripted, hosted, names, tool
from tests.support import events


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Address:
    city: str


def order(
    item: Annotated[str, "What to order."],
    /,
    to: Address,
    due: date,
    size: Size = Size.SMALL,
    *,
    json: Literal["a", "b"] | None = None,
):
    """Order something."""
    return {"item": item, "to": to, "weekday": due.isoweekday(), "is_small": size is Size.SMALL}


async def add(a: int, b: int = 1) -> int:
    return a + b


async def test_schema_and_arguments_follow_the_annotations():
    """The function gets the types that it declares, and the model sees them, with the docstring."""
    async with hosted(functions=[order], allow=["order"], connect=False, ready=False) as host:
        (offered,) = host.tools()
        assert (offered.name, offered.server, offered.description) == (
            "order",
            "functions",
            "Order something.",
        )
        assert offered.input_schema["required"] == ["item", "to", "due"]
        assert offered.input_schema["properties"]["item"] == {
            "type": "string",
            "description": "What to order.",
        }
        result = await host.call("order", {"item": "tea", "to": {"city": "Oslo"}, "due": "2026-03-02"})
        assert result.structured_content == {
            "item": "tea",
            "to": {"city": "Oslo"},
            "weekday": 1,
            "is_small": True,
        }
        refused = await host.call("order", {"item": "tea", "to": {}, "due": "2026-03-02", "colour": "red"})
        assert refused.is_error and "to.city: Field required" in refused.text and "colour" in refused.text
        assert names(host.toolbox("openai")) == ["order"]


async def test_functions_share_permissions_and_the_log():
    """A function is denied, asked about and recorded like any MCP tool, even beside a server of its name."""
    functions = {"add": add, "wipe": lambda: "wiped", "other": lambda: "ran"}
    others = {"functions": Scripted(tool("add"))}
    async with hosted(others=others, functions=functions, allow=["add"], deny=["wipe"]) as host:
        assert [item.name for item in host.tools()] == ["add", "mcp__functions__add", "other"]
        await host.reload()
        assert (await host.call("add", {"a": 2})).text == "3"
        for name in ("wipe", "other", "mcp__functions__add"):
            with pytest.raises(mcpledger.PermissionDenied):
                await host.call(name)
        ended = [(event.name, event.outcome) for event in events(host, "call-ended")]
        assert ended == [("add", "answered"), ("wipe", "denied"), ("other", "denied"), ("add", "denied")]


async def test_a_function_that_fails_or_blocks_affects_only_its_call():
    """An exception or exit is an error result, a blocked thread holds nothing up, and a timeout cancels."""
    release, was_cancelled = threading.Event(), trio.Event()

    async def hang():
        try:
            await trio.sleep_forever()
        finally:
            was_cancelled.set()

    functions = {"add": add, "hang": hang, "block": lambda: release.wait(), "divide": lambda: 1 / 0}
    functions |= {"leave": lambda: sys.exit(3), "wrapped": lambda: add(1, 1)}
    async with hosted(functions=functions, allow=list(functions)) as host:
        for name, output in (("divide", "ZeroDivisionError: division by zero"), ("leave", "SystemExit: 3")):
            result = await host.call(name)
            assert (result.is_error, result.text) == (True, output)
        for name in ("hang", "block"):
            with pytest.raises(mcpledger.OutcomeUnknown):
                await host.call(name, timeout=0.2)
        await was_cancelled.wait()
        assert (await host.call("wrapped")).text == "2"
    release.set()


async def test_bound_arguments_stay_the_embedders():
    """A model can neither see nor replace what a `partial` has bound."""
    async with hosted(functions={"inc": functools.partial(add, b=10)}, allow=["inc"]) as host:
        assert list(host.tools()[0].input_schema["properties"]) == ["a"]
        assert (await host.call("inc", {"a": 1})).text == "11"
        assert (await host.call("inc", {"a": 1, "b": 0})).is_error


def opaque(lock: threading.Event):
    pass


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([lambda: 1], "'<lambda>' cannot name a tool"),
        ({"mcp__s__t": add}, "cannot name a tool"),
        ({"ToolSearch": add}, "already a tool named ToolSearch"),
        ([add, add], "already a tool named add"),
        ([opaque], "the function opaque cannot be a tool"),
    ],
)
def test_unusable_functions_are_named_at_once(functions, message):
    """The mistake shows when the host is made, not when a model first calls."""
    with pytest.raises(mcpledger.ConfigError, match=message):
        mcpledger.open_host(functions=functions)


@pytest.mark.parametrize("arguments", [{"force": "yes"}, {"force": 1}, {"days": "00"}, {"days": False}])
async def test_rules_also_judge_the_arguments_as_converted(arguments):
    """Another spelling of a denied value does not reach the function."""

    def wipe(force: bool = False, days: int = 30):
        return f"{force} {days}"

    async with hosted(functions=[wipe], allow=["wipe"], deny=["wipe(force:true)", "wipe(days:0)"]) as host:
        with pytest.raises(mcpledger.PermissionDenied, match="deny rule"):
            await host.call("wipe", arguments)
        assert (await host.call("wipe", {"force": "no", "days": "7"})).text == "False 7"


async def test_hooks_see_the_arguments_as_converted_and_can_hand_them_back():
    def wipe(force: bool, key: pydantic.SecretStr):
        return f"{force} {key.get_secret_value()}"

    def hook(event):
        seen.append(event["tool_input"])
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": event["tool_input"]}}

    seen = []
    async with hosted(functions=[wipe], allow=["wipe"], hooks=[mcpledger.Hook("PreToolUse", hook)]) as host:
        assert (await host.call("wipe", {"force": "yes", "key": "k"})).text == "True k"
    assert seen == [{"force": True, "key": "k"}]


async def async_lines():
    yield "one"


def lines():
    yield "one"


@pytest.mark.parametrize("function", [async_lines, lines])
def test_a_generator_is_refused(function):
    """An async one's body would never run, and a plain one's would run on the host's own loop."""
    with pytest.raises(mcpledger.ConfigError, match=r"lines cannot be a tool: .*must return its result"):
        mcpledger.open_host(servers={}, functions=[function])
