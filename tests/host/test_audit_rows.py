"""Each call that somebody asks for has exactly one audit row, and it says what the caller got."""

from collections import Counter
from contextlib import closing

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import mcpledger
from mcpledger.audit.calls import calls
from mcpledger.audit.health import health
from mcpledger.audit.reader import Scope, Walk
from mcpledger.store.sqlite import SqliteLog
from tests.support import Fault, events, hosting, until

OBJECT = {"type": "object"}
NAMES = ("fine", "fails", "errs", "hangs", "denied", "asks", "blocked", "vetoed", "replaced", "slow_hook")
TOOLS = [{"name": name, "inputSchema": OBJECT} for name in NAMES] + [
    {"name": name, "inputSchema": OBJECT, "outputSchema": OBJECT | {"required": ["n"]}}
    for name in ("fits", "misfits")
]
ANSWERS = [
    Fault("tools/call:fails", times=0, result={"content": [], "isError": True}),
    Fault("tools/call:errs", times=0, error={"code": -32602, "message": "bad"}),
    Fault("tools/call:hangs", times=0, silent=True),
    Fault("tools/call:fits", times=0, result={"content": [], "structuredContent": {"n": 1}}),
    Fault("tools/call:misfits", times=0, result={"content": [], "structuredContent": {}}),
    Fault("tools/call", times=0, result={"content": []}),
    Fault("resources/read", times=0, result={"contents": []}),
]


async def never(_request):
    await trio.sleep_forever()


async def ask(request):
    return await never(request) if request.arguments.get("waits") else request.arguments.get("allowed")


def crash(_request):
    raise RuntimeError


def replace_with_error(_request):
    return {"hookSpecificOutput": {"updatedToolOutput": {"content": [], "isError": True}}}


OPTIONS = {
    "allow": [f"mcp__s__{tool['name']}" for tool in TOOLS if tool["name"] != "asks"],
    "deny": ["mcp__s__denied", "WaitForMcpServers"],
    "ask": ask,
    "hooks": [
        mcpledger.Hook("PreToolUse", crash, "mcp__s__blocked"),
        mcpledger.Hook("PostToolUse", crash, "mcp__s__vetoed"),
        mcpledger.Hook("PostToolUse", replace_with_error, "mcp__s__replaced"),
        mcpledger.Hook("PostToolUse", never, "mcp__s__slow_hook"),
    ],
}
DIRECT = [
    *((f"mcp__s__{tool['name']}", {}) for tool in TOOLS),
    ("mcp__s__asks", {"allowed": True}),
    ("mcp__s__asks", {"waits": True}),
    ("mcp__s__fine", {"x": float("nan")}),
    ("mcp__s__missing", {}),
    ("mcp__nobody__missing", {}),
]
# A toolbox turns every failure into a result, so each of these says what its row must be.
BUILT_IN = [
    ("ToolSearch", {"query": "fine"}, "answered"),
    ("ToolSearch", {}, "not-sent"),
    ("ListMcpResourcesTool", {}, "answered"),
    ("ReadMcpResourceTool", {"server": "s", "uri": "note://1"}, "answered"),
    ("ReadMcpResourceTool", {"server": "nobody", "uri": "note://1"}, "not-sent"),
    ("WaitForMcpServers", {}, "denied"),
    ("mcp__s__fine", ["no", "object"], "not-sent"),
]
OUTCOMES = {
    mcpledger.PermissionDenied: ("denied", False),
    mcpledger.UnknownTool: ("not-sent", False),
    mcpledger.ConfigError: ("not-sent", False),
    mcpledger.ServerError: ("answered", True),
}
# What a cancelled caller leaves behind: the server has the call, a person is asked, or a hook has the result.
CANCELLED = {"hangs": ("unknown", False), "asks": ("not-sent", False), "slow_hook": ("answered", True)}


def rows(path, run):
    with closing(SqliteLog(path)) as log:
        return list(calls(Walk(log, Scope(run=run))))


async def exercise(requests):
    got = Counter()

    async def call(name, arguments):
        try:
            got[name, "answered", (await host.call(name, arguments)).is_error] += 1
        except mcpledger.HostError as error:
            got[(name, *OUTCOMES[type(error)])] += 1
        except BaseException:
            got[(name, *CANCELLED[name.removeprefix("mcp__s__")])] += 1
            raise

    async def call_for_model(name, arguments, outcome):
        assert (await box.call(name, arguments)).is_error == (outcome != "answered")
        got[name, outcome, False] += 1

    stuck = [
        name
        for name, arguments, *_ in requests
        if name.endswith(("hangs", "slow_hook")) or "waits" in arguments
    ]
    async with hosting(*ANSWERS, tools=TOOLS, host=OPTIONS) as (host, server):
        box = host.toolbox(search=True)
        async with trio.open_nursery() as nursery:
            for request in requests:
                nursery.start_soon(call if len(request) == 2 else call_for_model, *request)
            await until(lambda: got.total() == len(requests) - len(stuck))
            await until(
                lambda: (
                    sum(event.type == "call-answered" for event in events(host))
                    >= sum(
                        name.endswith(("fits", "vetoed", "replaced", "slow_hook")) for name, *_ in requests
                    )
                )
            )
            await until(
                lambda: str(server.received("tools/call")).count("hangs") == stuck.count("mcp__s__hangs")
            )
            nursery.cancel_scope.cancel()
    assert Counter((row.name, row.outcome, row.is_error) for row in rows(host.log_path, host.run)) == got
    assert got.total() == len(requests)
    for kind in ("call-started", "call-ended"):
        assert sorted(event.call for event in events(host, kind)) == list(range(1, len(requests) + 1))


@settings(max_examples=8)
@given(st.lists(st.sampled_from(DIRECT + BUILT_IN), min_size=1, max_size=40))
def test_concurrent_calls_of_any_kind_each_have_one_true_row(requests):
    trio.run(exercise, requests)


def test_every_kind_of_call_has_one_true_row():
    trio.run(exercise, DIRECT + BUILT_IN)


async def test_a_wait_for_a_person_is_an_event_and_closing_ends_the_call():
    async def call():
        with pytest.raises(mcpledger.ServerUnavailable, match="closed"):
            await host.call("mcp__s__asks", {"waits": True})

    async with trio.open_nursery() as nursery, hosting(tools=TOOLS, host=OPTIONS) as (host, _):
        nursery.start_soon(call)
        (waiting,) = await until(lambda: events(host, "call-waiting"))
        assert (waiting.server, waiting.name, waiting.on) == ("s", "asks", "person")
        assert [row.outcome for row in rows(host.log_path, host.run)] == [None]
    assert [(row.tool, row.outcome) for row in rows(host.log_path, host.run)] == [("asks", "not-sent")]


async def test_a_resource_read_by_the_built_in_tool_is_one_row_with_its_uri():
    async with hosting(*ANSWERS, tools=TOOLS) as (host, _):
        await host.toolbox().call("ReadMcpResourceTool", {"server": "s", "uri": "note://1"})
    (row,) = rows(host.log_path, host.run)
    assert (row.server, row.method, row.tool, row.name) == (
        "s",
        "resources/read",
        "note://1",
        "ReadMcpResourceTool",
    )


async def test_a_callers_mistake_is_no_error_in_its_servers_health():
    async with hosting(*ANSWERS, tools=TOOLS) as (host, _):
        for name, arguments in ("missing", {}), ("fine", {"x": float("nan")}), ("errs", {}):
            with pytest.raises(mcpledger.HostError):
                await host.call(f"mcp__s__{name}", arguments)
    with closing(SqliteLog(host.log_path)) as log:
        assert [(server.calls, server.errors) for server in health(Walk(log, Scope()))] == [(1, 1)]


async def test_editing_a_tool_changes_it_for_nobody_else():
    async with hosting(tools=TOOLS) as (host, _):
        edited = host.tools()[0]
        edited.input_schema["required"] = edited.definition["inputSchema"]["required"] = ["x"]
        assert host.tools()[0].input_schema == host.tools()[0].definition["inputSchema"] == OBJECT


async def test_a_call_that_is_not_sent_is_filed_under_its_server_and_tool():
    """`audit calls --server` must find it, and its reason is the cause alone."""
    async with hosting(*ANSWERS, tools=TOOLS) as (host, _):
        with pytest.raises(mcpledger.ConfigError):
            await host.call("mcp__s__fine", {"x": float("nan")})
        await host.disable("s")
        with pytest.raises(mcpledger.ServerUnavailable, match="To fix"):
            await host.call("mcp__s__fine")
        cause = host.status()["s"].reason
    with closing(SqliteLog(host.log_path)) as log:
        rows = [(row.tool, row.reason) for row in calls(Walk(log, Scope(servers=("s",))))]
    assert rows == [("fine", "its arguments cannot be sent as JSON"), ("fine", f"disabled: {cause}")]
