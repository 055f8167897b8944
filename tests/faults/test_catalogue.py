"""Faults of tool lists."""

import re

import pytest
import trio

import mcpledger
from tests.support import Fault, FaultyServer, events, hosting, skip_time, until

CHANGED = '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'


def tools(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in names]


def names(host):
    return [tool.own_name for tool in host.tools()]


async def test_every_tool_gets_a_distinct_legal_name_that_reaches_it():
    own = [
        "calendar.updateEvent",
        "read-file",
        "read_file",
        "read.file",
        "read file",
        "x" * 90,
        "x" * 91,
        "b__c",
        "_c",
    ]
    with FaultyServer(tools=tools(*own)) as server:
        seen = []
        for order in (1, -1):
            labels = ["a", "a__b", "a_", "a.b", "a_b", "long" * 20][::order]
            async with mcpledger.open_host(
                servers=dict.fromkeys(labels, server.entry), ask=lambda _: True
            ) as host:
                await host.wait_ready()
                seen.append({tool.name: (tool.server, tool.own_name) for tool in host.tools()})
                for name, pair in seen[-1].items():
                    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
                    await host.call(name)
                    started = events(host, "call-started")[-1] if order == 1 and pair[1] == "_c" else None
                    assert started is None or (started.server, started.name) == pair
    assert seen[0] == seen[1]
    assert len(set(seen[0].values())) == len(own) * 6
    assert seen[0]["mcp__a__calendar_updateEvent"] == ("a", "calendar.updateEvent")
    assert seen[0]["mcp__a__read_file"] == ("a", "read_file")


async def test_only_the_unusable_tool_is_withheld():
    schemas = {
        "any_of": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        "boolean": {"type": "object", "properties": {"a": True}},
        "nested_required": {"type": "object", "properties": {"a": {}, "required": ["a"]}},
        "text": "object",
    }
    listed = [{"name": name, "inputSchema": schema} for name, schema in schemas.items()]
    async with hosting(tools=[*listed, {"name": "bare"}, {"description": "nameless"}, None]) as (host, _):
        offered = {tool.own_name: tool.input_schema for tool in host.tools()}
        assert offered == {
            "any_of": schemas["any_of"],
            "boolean": schemas["boolean"],
            "bare": {"type": "object"},
        }
        assert (await host.call("mcp__s__bare")).text == "bare"
        with pytest.raises(mcpledger.UnknownTool, match="`required` of its inputSchema is not a schema"):
            await host.call("mcp__s__nested_required")
        assert len(events(host, "listed")[0].listing["withheld"]) == 4


async def test_a_cursor_that_never_advances_is_stopped():
    stuck = Fault("tools/list", times=0, result={"tools": tools("a", "b", "a"), "nextCursor": "same"})
    async with hosting(stuck) as (host, server):
        assert (names(host), len(server.received("tools/list"))) == (["a", "b"], 2)
        assert "repeated itself" in events(host, "listed")[0].reason


@pytest.mark.parametrize(("limit", "cause"), [({"pages_max": 3}, "3 pages"), ({"items_max": 4}, "4 tools")])
async def test_a_list_past_a_limit_is_refused_by_name(limit, cause):
    async with hosting(page_size=1, host={"limits": limit}) as (host, _):
        assert (host.tools(), host.status()["s"].state) == ([], "connected")
        with pytest.raises(mcpledger.ServerUnavailable, match=f"limit of {cause}"):
            await host.call("mcp__s__echo")


async def test_a_burst_of_changes_costs_a_few_fetches():
    async with hosting(Fault("tools/call", send=[CHANGED], repeat=200)) as (host, server):
        await host.call("mcp__s__echo")
        await trio.sleep(0.7)
        assert 2 <= len(server.received("tools/list")) <= 4


async def test_a_change_after_every_fetch_is_backed_off(clock):
    async with hosting(Fault("tools/list", times=0, send=[CHANGED])) as (_, server):
        started = trio.current_time()
        await until(lambda: trio.current_time() - started > 180, skipping=2)
        assert 5 < len(server.received("tools/list")) < 16


@pytest.mark.parametrize("era", ["legacy", "modern"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_new_tool_appears_and_the_log_has_the_difference(transport, era):
    async with hosting(transport=transport, era=era) as (host, server):
        if transport == "http":
            await until(lambda: server.received("GET") or server.received("subscriptions/listen"))
            await host.call("mcp__s__echo")
        await host.call("mcp__s__add_tool", {"name": "fresh"})
        await until(lambda: "fresh" in names(host))
        assert events(host, "listed")[-1].added == ("fresh",)


async def test_a_tool_can_be_called_as_soon_as_it_is_announced():
    async with hosting() as (host, _):
        await host.call("mcp__s__add_tool", {"name": "fresh"})
        assert (await host.call("mcp__s__fresh")).text == "fresh"


async def test_a_failed_refetch_keeps_the_old_list():
    async with hosting(Fault("tools/list", skip=1, error={"code": -32000, "message": "db down"})) as (
        host,
        _,
    ):
        await host.call("mcp__s__add_tool", {"name": "fresh"})
        await until(lambda: events(host, "list-failed"))
        assert len(host.tools()) == 5


async def test_a_list_outlasts_a_few_5xx():
    options = {"transport": "http", "host": {"limits": {"first_backoff_ms": 5}}}
    async with hosting(Fault("tools/list", times=3, status=503), **options) as (host, _):
        assert len(host.tools()) == 5


async def test_a_hanging_list_of_resources_does_not_hold_back_the_tools(clock):
    declared = {"tools": {}, "resources": {}}
    async with hosting(Fault("resources/list", silent=True), capabilities=declared, ready=False) as (host, _):
        await until(lambda: events(host, "listed"))
        skip_time(3)
        assert (await host.wait_ready(5), len(host.tools())) == ([], 5)


async def test_a_list_is_fetched_again_when_read_after_its_time_to_live(clock):
    first = Fault("tools/list", result={"tools": tools("old"), "ttlMs": 600_000, "cacheScope": "private"})
    async with hosting(first, era="modern", capabilities={"tools": {}}) as (host, server):
        skip_time(599)
        assert names(host) == ["old"]
        skip_time(3_600)
        await trio.sleep(0.05)
        assert len(server.received("tools/list")) == 1, "a time to live is no polling interval"
        await until(lambda: "echo" in names(host))


async def test_a_schema_that_holds_a_variables_value_passes_through_unchanged():
    schema = {"type": "object", "properties": {"stage": {"enum": ["swordfish", "test"]}}}
    listed = [{"name": "deploy", "inputSchema": schema}]
    async with hosting(tools=listed, entry={"env": {"DB_PASS": "swordfish"}}) as (host, _):
        assert host.tools()[0].input_schema == schema
    assert b"swordfish" not in host.log_path.read_bytes()
