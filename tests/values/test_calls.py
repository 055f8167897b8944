"""Any value passes through a call exactly, in both directions, or is refused with the reason."""

import dataclasses
import enum
import json
import pickle
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath
from types import MappingProxyType
from uuid import UUID

import pytest

import mcpledger
from mcpledger.actors.codec import decoder
from mcpledger.actors.codec.encoder import encode_received
from mcpledger.events.limits import Limits
from tests.values.samples import AMBIGUOUS, MIRROR, at, carrying, exact, replies, samples

ALLOW = json.dumps({"permissions": {"allow": ["mcp__s"]}})


async def answer_to(host, method, params):
    if method == "resources/read":
        return (await host.read_resource("s", params["uri"])).raw
    try:
        request = host.call if method == "tools/call" else host.get_prompt
        return (await request(f"mcp__s__{params['name']}", params["arguments"])).raw
    except mcpledger.ServerError as error:
        if error.code is None:
            raise
        return {"data": error.data}


@pytest.mark.parametrize("with_hooks", [False, True])
async def test_any_json_passes_exactly_or_is_refused(with_hooks):
    """What is no valid JSON still arrives from a server, unless it is ambiguous, but is never sent to one."""

    def pass_on(call):
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": call["tool_input"]}}

    hooks = [mcpledger.Hook("PreToolUse", pass_on), mcpledger.Hook("PostToolUse", lambda _call: None)]
    hooks = hooks if with_hooks else []
    async with mcpledger.open_host(servers={"s": MIRROR}, settings=ALLOW, hooks=hooks) as host:
        for data, is_valid in samples(5 if with_hooks else 40):
            is_ambiguous = data[5:-1] in AMBIGUOUS
            for method, params, paths in replies(data):
                if is_ambiguous:
                    with pytest.raises(mcpledger.ServerError, match=r"same key twice|nested deeper"):
                        await answer_to(host, method, params)
                    continue
                answer = await answer_to(host, method, params)
                for path in paths:
                    assert exact(encode_received(at(answer, path))) == exact(data)["v"]
            if is_valid:
                seen = await host.call("mcp__s__seen", {"v": at(answer, path)})
                assert exact(seen.text)["params"]["arguments"] == exact(data)
            elif not is_ambiguous:
                with pytest.raises(mcpledger.ConfigError, match="cannot be sent as JSON: v "):
                    await host.call("mcp__s__seen", {"v": at(answer, path)})


@dataclasses.dataclass
class Row:
    price: object


async def test_python_values_are_sent_in_their_usual_form_or_refused_by_place():
    loop = []
    loop.append(loop)
    unsendable = [float("nan"), float("inf"), Decimal("NaN"), "caf\udce9", b"private", {"private"}, {1: 2}]
    async with mcpledger.open_host(servers={"s": MIRROR}, settings=ALLOW) as host:
        for value in (*unsendable, {"\udc80": 1}, 10**5_000, object(), loop):
            with pytest.raises(mcpledger.ConfigError, match=r"JSON: rows\[1\]\.price") as caught:
                await host.call("mcp__s__seen", {"rows": [Row(1), Row(value)]})
            assert "private" not in str(caught.value)
        values = [Decimal("12345678901234567.89"), date(2026, 1, 2), UUID(int=1), PurePosixPath("a/b")]
        values += [enum.Enum("Colour", {"RED": "red"}).RED, MappingProxyType({"a": (1,)})]
        seen = await host.call("mcp__s__seen", {"v": values})
    sent = json.loads(seen.text, parse_float=Decimal)["params"]["arguments"]["v"]
    assert sent == [values[0], "2026-01-02", str(values[2]), "a/b", "red", {"a": [1]}]


async def test_a_long_number_is_a_float_that_remembers_its_digits():
    """Code that expects floats keeps working, and a model is shown every digit and only valid Unicode."""
    result = rb'{"structuredContent":{"n":12345678901234567.89,"plain":0.25,"cut":"\ud83d"}}'
    async with mcpledger.open_host(servers={"s": MIRROR}, settings=ALLOW) as host:
        found = (await host.call("mcp__s__result", carrying(result))).structured_content
        shown = await host.toolbox().call("mcp__s__result", carrying(result))
        cut = rb'{"content":[{"type":"text","text":"a\ud83d"}]}'
        assert (await host.toolbox().call("mcp__s__result", carrying(cut))).content[0]["text"] == "a\ufffd"
        with pytest.raises(mcpledger.ServerError, match="a\ufffd"):
            await host.call("mcp__s__error", carrying(rb'{"code":1,"message":"a\ud83d"}'))
    number = pickle.loads(pickle.dumps(found["n"]))
    assert (str(number), number * 1, type(found["plain"])) == (
        "12345678901234567.89",
        float(str(number)),
        float,
    )
    assert "12345678901234567.89" in shown.text


async def test_a_function_gets_and_returns_exact_values():
    def same(value):
        return {"value": value}

    def not_a_number():
        return {"value": float("nan")}

    async with mcpledger.open_host(
        servers={}, functions=[same, not_a_number], ask=lambda _request: True
    ) as host:
        for digits in ("12345678901234567.89", "1e400"):
            result = await host.call("same", {"value": Decimal(digits)})
            assert Decimal(str(result.structured_content["value"])) == Decimal(digits)
        assert (await host.call("not_a_number")).text == '{"value":NaN}'


async def test_an_answer_to_a_form_that_json_cannot_hold_is_not_sent():
    form = b'{"message":"m","requestedSchema":{"type":"object","properties":{"n":{"type":"number"}}}}'
    options = {"settings": ALLOW, "elicit": lambda _request: {"n": float("nan")}}
    async with mcpledger.open_host(servers={"s": MIRROR}, **options) as host:
        answer = json.loads((await host.call("mcp__s__ask", carrying(form))).text)
    assert "content.n is not a finite number" in answer["error"]["message"]


@pytest.mark.parametrize("item", [b"{}", b"[]", b"0", b'""', b'"\\",[{\\\\"'])
def test_values_are_counted_exactly_and_before_decoding(item):
    """Commas and brackets inside text do not count. A refused message need not even be JSON to its end."""
    limits = Limits(values_max=1_000)
    assert len(decoder.decode(b"[%b]" % b",".join([item] * 999), limits)) == 999
    for data in (b"[%b]" % b",".join([item] * 1_000), b"[" + (item + b",") * 400_000):
        with pytest.raises(decoder.Refused) as caught:
            decoder.decode(data, limits)
        assert "limit of 1000 values" in caught.value.cause


async def test_a_result_with_too_many_values_fails_its_call_alone():
    many = b'{"structuredContent":[%b]}' % b",".join([b"{}"] * 2_000)
    async with mcpledger.open_host(
        servers={"s": MIRROR}, settings=ALLOW, limits={"values_max": 1_000}
    ) as host:
        with pytest.raises(mcpledger.ServerError, match="values_max"):
            await host.call("mcp__s__result", carrying(many))
        assert not (await host.call("mcp__s__seen")).is_error
