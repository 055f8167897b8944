"""Resources, prompts and instructions through the gateway."""

import json

import pytest
from mcp import MCPError, types

from tests.gateway.harness import either_version, gateway, library, through
from tests.support import Fault, FaultyServer, until

SUBSCRIBABLE = {"capabilities": {"tools": {}, "resources": {"subscribe": True}}}
LISTS = (
    Fault("resources/list", times=0, result={"resources": [{"uri": "log://today", "name": "today"}]}),
    Fault("resources/templates/list", times=0, result={"resourceTemplates": []}),
)


async def read(client, uri):
    (part,) = (await client.read_resource(uri)).contents
    assert part.uri == uri
    return part.text


@either_version
async def test_each_name_leads_to_its_server(version):
    """Two servers' resources, templates, prompts and completions stay apart, even under one URI."""
    async with gateway({name: library(name) for name in "ab"}) as front, front.client(version) as client:
        uris = [item.uri for item in (await client.list_resources()).resources]
        assert uris == ["book://index", "mcpledger://b/book://index"]
        assert [await read(client, uri) for uri in uris] == ["the index of a", "the index of b"]
        assert await read(client, "b://page/7") == "page 7 of b"
        with pytest.raises(MCPError, match="Resource not found"):
            await client.read_resource("c://page/7")

        assert [item.name for item in (await client.list_prompts()).prompts] == [
            "mcp__a__review",
            "mcp__b__review",
        ]
        filled = await client.get_prompt("mcp__b__review", {"title": "Emma"})
        assert filled.messages[0].content.text == "Review Emma for b."
        with pytest.raises(MCPError, match="did you mean mcp__b__review"):
            await client.get_prompt("mcp__b__reveiw")
        for reference in (
            types.PromptReference(name="mcp__b__review"),
            types.ResourceTemplateReference(uri="b://page/{number}"),
        ):
            assert (await client.complete(reference, {"name": "title", "value": "E"})).completion.values == [
                "E-b"
            ]
        assert "# a\nAsk a about books.\n\n# b\nAsk b about books." in client.instructions


async def test_a_fronted_server_speaks_for_itself():
    """Its instructions and its prompts' names are unchanged."""
    async with gateway({"a": library("a")}, fronted="a") as front, front.client() as client:
        assert client.instructions == "Ask a about books."
        assert (
            (await client.get_prompt("review", {"title": "Emma"})).messages[0].content.text.endswith("for a.")
        )


async def test_a_denied_server_shows_nothing():
    """A rule against a whole server also keeps back its resources, prompts and instructions."""
    async with gateway({"a": library("a")}, deny=["mcp__a"]) as front, front.client() as client:
        assert (await client.list_resources()).resources == []
        assert (await client.list_prompts()).prompts == []
        assert "books" not in client.instructions
        with pytest.raises(MCPError, match="deny rule"):
            await client.read_resource("mcpledger://a/book://index")
        with pytest.raises(MCPError, match="deny rule"):
            await client.session.send_request(
                types.SubscribeRequest(params={"uri": "mcpledger://a/book://index"}), types.EmptyResult
            )


async def test_a_link_in_a_result_can_be_read():
    """A resource that no list has is read from the server that linked to it."""
    link = {"type": "resource_link", "uri": "tmp://1", "name": "draft"}
    faults = (
        Fault("tools/call", result={"content": [link]}),
        Fault("resources/read", result={"contents": [{"uri": "tmp://1", "text": "a draft"}]}),
    )
    with FaultyServer(*LISTS, *faults, **SUBSCRIBABLE) as server:
        async with gateway({"a": library("a"), "s": server.entry}) as front, front.client() as client:
            await client.call_tool("mcp__s__echo")
            assert await read(client, "tmp://1") == "a draft"


@either_version
async def test_updates_reach_a_subscriber(version):
    """The gateway subscribes for its client, passes updates on, and unsubscribes when the client does."""
    heard = []

    async def hear(message):
        heard.append(message)

    update = {"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": "log://today"}}
    faults = (*LISTS, Fault("tools/call", send=[json.dumps(update)]))
    async with through(*faults, version=version, server=SUBSCRIBABLE, client={"message_handler": hear}) as (
        client,
        _,
        server,
    ):
        if version == "legacy":
            params = {"params": {"uri": "log://today"}}
            await client.session.send_request(types.SubscribeRequest(**params), types.EmptyResult)
            await client.call_tool("mcp__s__echo")
            await until(lambda: any(isinstance(item, types.ResourceUpdatedNotification) for item in heard))
            await client.session.send_request(types.UnsubscribeRequest(**params), types.EmptyResult)
        else:
            async with client.listen(resource_subscriptions=["log://today"]) as changes:
                await client.call_tool("mcp__s__echo")
                assert (await anext(changes)).uri == "log://today"
        await until(lambda: server.received("resources/unsubscribe"))
        assert len(server.received("resources/subscribe")) == 1


async def test_a_session_that_ends_takes_its_subscriptions_along():
    """An HTTP gateway outlives its clients, and keeps nothing going for one that has left."""
    with FaultyServer(*LISTS, **SUBSCRIBABLE) as server:
        async with gateway({"s": server.entry}, http=True) as front:
            async with front.client() as client:
                request = types.SubscribeRequest(params={"uri": "log://today"})
                await client.session.send_request(request, types.EmptyResult)
                await until(lambda: server.received("resources/subscribe"))
            await until(lambda: server.received("resources/unsubscribe"))
