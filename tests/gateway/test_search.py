"""`serve --search`: two tools stand for all the others."""

import json

import pytest
import trio

from mcpledger import Hook
from tests.agent.scripted import Scripted, tool
from tests.gateway.harness import every_way, gateway, names, text
from tests.gateway.test_command import lines
from tests.gateway.test_http import INITIALIZE
from tests.support import FaultyServer, events

TWO = ["ToolSearch", "CallMcpTool"]


def servers():
    tools = [tool("query", "Run SQL.", {"sql": {"type": "string"}}), tool("drop", "Run SQL that drops.")]
    tools += [tool("pinned", _meta={"anthropic/alwaysLoad": True})]
    tools += [tool("redraw", "Run SQL.", _meta={"ui": {"visibility": ["app"]}})]
    return {"s": Scripted(*tools).entry}


@every_way
async def test_a_search_and_a_call_change_no_list(version, http):
    """A client that lists only once reaches every tool, and another client sees nothing of that."""
    hooked = []
    hook = Hook("PreToolUse", lambda event: hooked.append(event["tool_name"]))
    async with (
        gateway(servers(), http=http, defers=True, deny=["mcp__s__drop"], hooks=[hook]) as front,
        front.client(version) as client,
        front.client(version) as other,
    ):
        listed = await names(client)
        assert listed == [*TWO, "mcp__s__pinned", "mcp__s__redraw", "mcpledger_status", "mcpledger_why"]
        assert client.instructions.endswith("with ToolSearch: mcp__s__query")
        _, definition = (await text(client, "ToolSearch", {"query": "sql"})).splitlines()
        assert json.loads(definition) == tool("mcp__s__query", "Run SQL.", {"sql": {"type": "string"}})
        assert await text(client, "CallMcpTool", {"name": "mcp__s__query", "arguments": "{}"}) == "query ran"
        assert "It was not run" in await text(client, "CallMcpTool", {"name": "mcp__s__drop"})
        assert await names(client) == await names(other) == listed
        assert hooked[:2] == ["ToolSearch", "mcp__s__query"]
        started = [(event.server, event.name) for event in events(front.host, "call-started")]
        assert started == [("", "ToolSearch"), ("s", "query"), ("s", "drop")]
        assert len(events(front.host, "call-ended")) == 3


async def test_mistakes_are_results_that_a_model_can_read():
    """Each has its row in the audit, and none reaches a server."""
    mistakes = [
        ("CallMcpTool", {}, "needs the argument `name`"),
        ("CallMcpTool", {"name": "mcp__s__query", "sql": "x"}, "in `arguments`"),
        ("CallMcpTool", {"name": "mcp__s__query", "arguments": [1]}, "in `arguments`"),
        ("CallMcpTool", {"name": "mcp__s__querry"}, "did you mean mcp__s__query?"),
        ("CallMcpTool", {"name": "mcp__s__redraw"}, "no tool named mcp__s__redraw"),
        ("ToolSearch", {}, "needs the argument `query`"),
    ]
    async with gateway(servers(), defers=True) as front, front.client() as client:
        for name, arguments, message in mistakes:
            result = await client.call_tool(name, arguments)
            assert result.is_error and message in result.content[0].text
        assert len(events(front.host, "call-ended")) == len(mistakes)
        assert "No tool matches" in await text(client, "ToolSearch", {"query": "playlist"})
        assert "no tool named absent" in await text(client, "ToolSearch", {"query": "select:query,absent"})


async def test_an_apps_tool_is_refused_even_before_its_server_has_listed_it():
    server = Scripted()
    async with gateway({"s": server.entry}, defers=True) as front, front.client() as client:
        await names(client)
        server.lists["tools"].append(tool("erase", _meta={"ui": {"visibility": ["app"]}}))
        server.delay = 0.3
        async with trio.open_nursery() as nursery:
            nursery.start_soon(front.host.reconnect, "s")
            await trio.sleep(0.05)
            assert "no tool named" in await text(client, "CallMcpTool", {"name": "mcp__s__erase"})
    assert not server.params_of("tools/call")


async def test_a_fronted_server_keeps_its_own_names():
    """A client may also call a deferred tool directly."""
    async with gateway(servers(), fronted="s", defers=True) as front, front.client() as client:
        assert await names(client) == [*TWO, "pinned", "redraw"]
        assert '{"name":"query"' in await text(client, "ToolSearch", {"query": "sql"})
        assert (
            await text(client, "CallMcpTool", {"name": "query"}) == await text(client, "query") == "query ran"
        )


async def test_a_rule_against_searching_lists_everything():
    """Otherwise no tool could be found."""
    async with gateway(servers(), defers=True, deny=["ToolSearch"]) as front, front.client() as client:
        listed = await names(client)
        assert "mcp__s__query" in listed and "ToolSearch" not in listed


@pytest.mark.slow
def test_the_command_defers(cli):
    """`--search` reaches the gateway."""
    with FaultyServer() as server:
        typed = lines(INITIALIZE, {"method": "notifications/initialized"}, {"id": 2, "method": "tools/list"})
        done = cli("serve", "--search", "--", server.entry["command"], *server.entry["args"], stdin=typed)
        answers = {message.get("id"): message for message in map(json.loads, done.stdout.splitlines())}
        assert [tool["name"] for tool in answers[2]["result"]["tools"]] == TWO
