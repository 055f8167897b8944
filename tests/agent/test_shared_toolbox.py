"""A shared toolbox keeps nothing of one conversation, and a call can carry `_meta`."""

import base64
import io
import json

import pytest
import trio
from mcp.server.mcpserver import MCPServer
from PIL import Image

import mcpledger
from mcpledger.toolbox.formats import Responses
from tests.support import Fault, hosting, reaches, until


def shared(host):
    return host.toolbox("openai-responses", shared=True)


def names(box):
    return [definition["name"] for definition in box.definitions()]


async def test_no_call_goes_to_the_background(monkeypatch):
    """Its result could reach another user's conversation."""
    monkeypatch.setenv("CLAUDE_CODE_MCP_AUTO_BACKGROUND_MS", "1")
    async with hosting() as (host, _):
        assert (await shared(host).call("mcp__s__sleep", {"seconds": 0.1})).text == "sleep"


async def test_images_never_run_out_and_errors_have_none(monkeypatch):
    monkeypatch.setattr(Responses, "images_max", 1)
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "png")
    content = [{"type": "image", "mimeType": "image/png", "data": base64.b64encode(file.getvalue()).decode()}]
    faults = (
        Fault("tools/call:count", result={"content": content, "isError": True}),
        Fault("tools/call:echo", times=0, result={"content": content}),
    )
    async with hosting(*faults) as (host, _):
        box = shared(host)
        assert "saved to" in (await box.call("mcp__s__count")).text
        for _ in range(2):
            assert (await box.call("mcp__s__echo", {"text": ""})).content == content


async def test_an_outage_changes_no_request_but_a_removed_tool_goes():
    async with hosting(entry={"restart": True}) as (host, server):
        box = shared(host)
        await box.call("mcp__s__add_tool", {"name": "extra"})
        await until(lambda: "mcp__s__extra" in names(box))
        before = names(box), box.instructions()
        server.add(Fault("tools/call", exit=1))
        await box.call("mcp__s__count")
        await reaches(host, "reconnecting")
        assert (names(box), box.instructions()) == before
        await until(lambda: "mcp__s__extra" not in names(box))
        assert "mcp__s__count" in names(box)
        await host.disable("s")
        await until(lambda: "Not available (disabled" in box.instructions())


async def test_what_belongs_to_one_conversation_is_refused():
    async with mcpledger.open_host(servers={}) as host:
        for options in ({}, {"format": "openai", "search": True}):
            with pytest.raises(mcpledger.ConfigError, match="cannot be shared"):
                host.toolbox(shared=True, **options)


async def test_meta_is_sent_checked_and_not_logged():
    async with hosting() as (host, server):
        for call in (host.call, shared(host).call):
            await call("mcp__s__count", meta={"example.com/user": "canary-ada"})
            assert server.received("tools/call")[-1]["params"]["_meta"]["example.com/user"] == "canary-ada"
            reserved = {"progressToken": 1}, {"io.modelcontextprotocol/protocolVersion": "1"}
            for bad in (*reserved, {"a": object()}, {"a": float("nan")}, {"a": "\ud800"}, ["a"]):
                with pytest.raises(mcpledger.ConfigError, match=r"^meta m"):
                    await call("mcp__s__count", meta=bad)
        assert server.runs("count") == 2
    assert "canary-ada" not in str([event async for event in host.events()])


async def test_the_claude_agent_sdks_entry_is_an_in_process_server(scratch):
    """`create_sdk_mcp_server` returns such an entry. It needs no bridge, and a file cannot use it."""
    server = MCPServer("calculator")

    @server.tool()
    async def add(a: int, b: int) -> int:
        await trio.lowlevel.checkpoint()
        return a + b

    entry = {"type": "sdk", "name": "calculator", "instance": server}
    in_file = json.dumps({"mcpServers": {"file": entry | {"instance": "x"}}})
    async with mcpledger.open_host(
        servers={"calc": entry}, mcp_config=[in_file], allow=["mcp__calc"]
    ) as host:
        assert (await host.call("mcp__calc__add", {"a": 2, "b": 3})).text == "5"
        assert {name: status.transport for name, status in host.status().items()} == {
            "calc": "in-process",
            "file": "sdk",
        }
