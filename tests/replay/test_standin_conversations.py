"""What takes more than one message: recorded from real servers, and played to the official SDK's client."""

from contextlib import asynccontextmanager

import httpx2
import pytest
import trio
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.types import ElicitResult

import mcpledger
from mcpledger.testing import Recording
from tests.auth.authority import Authority
from tests.auth.people import guarded, works
from tests.replay.standins import over_stdio, serving
from tests.support import events
from tests.transports.harness import Harness, connected

pytestmark = pytest.mark.slow


@asynccontextmanager
async def sdk_client(wire, path="log.db", **options):
    if wire == "stdio":
        async with Client(over_stdio(path), **options) as client:
            yield client
    else:
        with serving(path) as url:
            async with Client(url, **options) as client:
                yield client


async def text_of(client, tool):
    with trio.fail_after(20):
        return (await client.call_tool(tool, {})).content[0].text


@pytest.mark.parametrize(
    ("wire", "recorded_era", "client_era", "capture"),
    [
        ("stdio", "legacy", "auto", "full"),
        ("http", "legacy", "auto", "facts"),
        ("stdio", "modern", "auto", "facts"),
        ("http", "modern", "auto", "full"),
        ("stdio", "modern", "legacy", "facts"),
        ("http", "modern", "legacy", "full"),
    ],
)
async def test_a_result_waits_for_the_answer_to_its_question(
    nursery, monkeypatch, wire, recorded_era, client_era, capture
):
    monkeypatch.setenv("MCP_PROTOCOL_NEGOTIATION", recorded_era)
    options = {"log": "log.db", "capture": capture, "elicit": lambda _request: {"name": "Ada"}}
    async with connected(nursery, wire, **options) as (host, _):
        assert (await host.call("mcp__s__greet")).text == "hello Ada"
        assert events(host, "connected")[0].revision.startswith("2026") == (recorded_era == "modern")
    order = []

    async def slow_person(_context, question):
        await trio.sleep(0.2)
        order.append(question.message)
        return ElicitResult(action="accept", content={"name": "Bo"})

    async with sdk_client(wire, mode=client_era, elicitation_callback=slow_person) as client:
        order.append(await text_of(client, "greet"))
    if capture == "full":
        assert order == ["Who is there?", "hello Ada"]
    else:
        assert ["placeholder" in text for text in order] == [True, True]


class Events(EventStore):
    def __init__(self):
        self.stored = []

    async def store_event(self, stream_id, message):
        self.stored.append((stream_id, message))
        return str(len(self.stored))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.stored[int(last_event_id) - 1][0]
        for number, (its_stream, message) in enumerate(self.stored, 1):
            if number > int(last_event_id) and its_stream == stream and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return stream


@pytest.mark.parametrize("wire", ["http", "stdio"])
async def test_each_stream_is_resumed_with_its_own_rest(nursery, monkeypatch, wire):
    """The first call's stream is resumed last. Over stdio there is nothing to resume, so the rest follows."""
    monkeypatch.setenv("MCP_PROTOCOL_NEGOTIATION", "legacy")
    harness = Harness(nursery)
    for name in ("first", "second"):

        async def poll(ctx: Context, *, name: str = name) -> str:
            await trio.sleep(0.3)  # The SDK sends the stream's first event id in the background.
            await ctx.close_sse_stream()
            await trio.sleep(0.1)
            return name

        harness.server.add_tool(poll, name, structured_output=False)
    url = await harness._serve_app(
        harness.server.streamable_http_app(event_store=Events(), retry_interval=20)
    )
    options = {"servers": {"s": {"type": "http", "url": url + "/mcp"}}, "allow": ["mcp__s"]}
    async with mcpledger.open_host(**options, log="log.db", capture="full") as host:
        assert [(await host.call(f"mcp__s__{name}")).text for name in ("first", "second")]
        assert len(events(host, "call-resumed")) == 2
    async with sdk_client(wire) as client:
        assert [await text_of(client, name) for name in ("second", "first")] == ["second", "first"]


class Renewing(httpx2.Auth):
    """Tries once more after a 401, as a client with a refresh token does."""

    def __init__(self):
        self.challenges = []

    def auth_flow(self, request):
        response = yield request
        if response.status_code == 401:
            self.challenges.append(response.headers["www-authenticate"])
            yield request


async def test_a_refused_token_is_refused_again_and_the_next_one_works():
    with Authority() as authority:
        async with guarded(authority, signed_in=True):
            pass
        async with guarded(authority, log="log.db", capture="full") as host:
            authority.access.clear()
            assert await works(host)
    with serving("log.db") as url:
        http = httpx2.AsyncClient(auth=(auth := Renewing()))
        async with http, Client(streamable_http_client(url, http_client=http)) as client:
            assert auth.challenges == []
            assert await text_of(client, "read") == "did read"
    assert [challenge.split()[0] for challenge in auth.challenges] == ["Bearer"]


async def test_a_server_that_wanted_a_sign_in_wants_it_of_every_client():
    """It says that nobody can sign in to it, and a look for its authorization server ends at once."""
    with Authority() as authority:
        async with guarded(authority, log="log.db") as host:
            assert host.status()["s"].state == "needs-auth"
    output = []
    with serving("log.db", printed=output) as url:
        for mode in ("auto", "legacy", "legacy"):
            async with httpx2.AsyncClient(auth=(auth := Renewing())) as http:
                with pytest.RaisesGroup(MCPError, allow_unwrapped=True, flatten_subgroups=True):
                    async with Client(streamable_http_client(url, http_client=http), mode=mode):
                        pass
            assert auth.challenges
        async with httpx2.AsyncClient() as http:
            found = await http.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"))
        assert found.status_code == 404
    assert "no authorization server" in output[0]


async def test_a_placeholder_is_not_held_to_an_output_schema(nursery):
    harness = Harness(nursery)

    @harness.server.tool()
    def total() -> int:
        return 7

    options = {"servers": {"s": await harness.over_http()}, "allow": ["mcp__s"], "log": "log.db"}
    async with mcpledger.open_host(**options) as host:
        assert (await host.call("mcp__s__total")).structured_content == {"result": 7}
    async with sdk_client("stdio") as client:
        assert "placeholder" in await text_of(client, "total")
    async with Recording("log.db").host() as host:
        assert "placeholder" in (await host.call("mcp__s__total")).text
