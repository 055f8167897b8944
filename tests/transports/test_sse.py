"""The HTTP+SSE transport against a server that misbehaves."""

import json
from contextlib import asynccontextmanager

import pytest
import trio

import mcpledger
from tests.support import events, reaches, story, until
from tests.transports.wires import QUICK, answer_to, listening, read_request

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"


def reply(status, body=b"", headers=""):
    return f"HTTP/1.1 {status} -\r\n{headers}content-length: {len(body)}\r\n\r\n".encode() + body


class SseServer:
    """Like the real ones, it answers -32602 until a session has had its handshake."""

    def __init__(self, greeting="event: endpoint\ndata: /messages?session={session}\n\n", head=STREAM):
        self._pushing = trio.Lock()
        self.greeting, self.head = greeting, head
        self.streams, self.greeted, self.posts, self.ran = {}, set(), [], 0
        self.on_call = []  # Each replaces the handling of one call.

    async def serve(self, stream):
        while True:
            first, headers, body = await read_request(stream)
            if first.startswith("GET"):
                self.streams[session := f"session-{len(self.streams):08}"] = stream
                await stream.send_all(self.head + self.greeting.format(session=session).encode())
                await stream.receive_some()
                return
            request, session = json.loads(body), first.split()[1].rpartition("=")[2]
            self.posts.append((request.get("method"), session, first, headers))
            is_special = request.get("method") == "tools/call" and self.on_call
            await (self.on_call.pop(0) if is_special else self.handle)(stream, request, session)

    async def handle(self, stream, request, session):
        await stream.send_all(reply(202, b"Accepted"))
        if request.get("method") == "initialize":
            self.greeted.add(session)
        if "id" in request and session not in self.greeted:
            await self.push({"id": request["id"], "error": {"code": -32602, "message": "Invalid"}}, session)
        elif "id" in request:
            self.ran += request["method"] == "tools/call"
            await self.push(answer_to(request), session)

    async def push(self, message, session=None):
        data = message if isinstance(message, bytes) else b"data: %b\r\n\r\n" % json.dumps(message).encode()
        async with self._pushing:  # A ping and a call may be answered at once.
            await self.streams[session or max(self.streams)].send_all(data)


@asynccontextmanager
async def hosted(nursery, server, entry=None, **limits):
    url = f"http://127.0.0.1:{await listening(nursery, server.serve)}/base/sse"
    servers = {"s": {"type": "sse", "url": url} | (entry or {})}
    async with mcpledger.open_host(servers=servers, allow=["mcp__s"], limits=QUICK | limits) as host:
        await host.wait_ready()
        yield host


@pytest.mark.parametrize("how", ["the stream ends", "the stream names another session"])
async def test_every_new_session_gets_a_full_handshake(nursery, how):
    async with hosted(nursery, server := SseServer()) as host:
        if how == "the stream ends":
            await server.streams["session-00000000"].aclose()
        else:
            await server.push(b"event: endpoint\ndata: /messages?session=other\n\n")
        await until(lambda: story(host) == ["pending", "connected", "reconnecting", "connected"])
        assert (await host.call("mcp__s__t")).text == "ok"
    later = [method for method, session, *_ in server.posts if session == "session-00000001"]
    assert later == ["initialize", "notifications/initialized", "tools/list", "tools/call"]


async def test_a_call_refused_for_its_session_is_sent_again_once(nursery):
    """The stream may stay open though the process behind the balancer has changed."""

    async def forget(stream, _request, session):
        await stream.send_all(reply(404, f"Could not find session {session}".encode()))

    async with hosted(nursery, server := SseServer()) as host:
        server.on_call = [forget]
        assert (await host.call("mcp__s__t")).text == "ok"
        assert (server.ran, len(server.streams)) == (1, 2)
        assert "[session]" in events(host, "expired")[0].reason


@pytest.mark.parametrize("fate", ["dropped", "503"])
async def test_a_post_that_fails_costs_only_its_call(nursery, fate):
    async def fail(stream, *_):
        await (stream.aclose() if fate == "dropped" else stream.send_all(reply(503)))

    async with hosted(nursery, server := SseServer()) as host:
        server.on_call = [fail]
        with pytest.raises(mcpledger.OutcomeUnknown):
            await host.call("mcp__s__t")
        assert (await host.call("mcp__s__t")).text == "ok"
        assert (server.ran, len(server.streams)) == (1, 1)


async def test_an_answer_may_come_before_its_post_ends_and_among_other_events(nursery):
    async def hold_the_post(_stream, request, _session):
        await server.push(b": ping\n\nevent: ping\ndata: {}\n\ndata: not json\n\ndata:\n\n")
        await server.push(b"event: endpoint\ndata: /messages?session=session-00000000\n\n")
        await server.push(answer_to(request, "early"))

    async with hosted(nursery, server := SseServer()) as host:
        server.on_call = [hold_the_post]
        assert (await host.call("mcp__s__t")).text == "early"
        assert [event.text for event in await until(lambda: events(host, "noise"))] == ["not json\n"]
        assert story(host) == ["pending", "connected"]


async def test_an_event_without_end_is_given_up(nursery):
    async with hosted(nursery, server := SseServer(), message_bytes_max=1_000) as host:
        await server.push(b"data: " + b"x" * 5_000)
        await until(lambda: events(host, "reconnecting"))
        assert "over the limit of 1000 bytes" in events(host, "reconnecting")[0].reason


async def test_a_relative_endpoint_gets_the_entrys_headers(nursery):
    server = SseServer("\ufeffevent: endpoint\r\ndata: messages?session={session} \r\n\r\n")
    async with hosted(nursery, server, {"headers": {"X-Key": "value"}}) as host:
        assert host.status()["s"].state == "connected"
    assert {(first.split("?")[0], headers["x-key"]) for *_, first, headers in server.posts} == {
        ("POST /base/messages", "value")
    }


@pytest.mark.parametrize("spelling", ["http://127.0.0.1:{}/m?key=hidden", "//127.0.0.1:{}/m"])
async def test_an_endpoint_on_another_origin_gets_nothing(nursery, spelling):
    visits = []

    async def note(stream):
        visits.append(stream)

    other = await listening(nursery, note)
    async with hosted(nursery, SseServer(f"event: endpoint\ndata: {spelling.format(other)}\n\n")) as host:
        assert story(host) == ["pending", "failed"]
        assert f"another origin, http://127.0.0.1:{other}, which" in host.status()["s"].reason
    assert visits == []


@pytest.mark.parametrize(
    ("server", "reason"),
    [
        (SseServer("event: endpoint\ndata: http://h:port/\n\n"), "is not a URL"),
        (
            SseServer("", reply(200, b"<html>", "content-type: text/html\r\n")),
            "no MCP message, but text/html",
        ),
        (SseServer("", reply(405)), "HTTP 405"),
        (SseServer("", reply(503, b"busy")), "HTTP 503: busy (tried 4 times)"),
        (
            SseServer("", reply(200, b"", "content-type: text/event-stream\r\n")),
            "before it named an endpoint",
        ),
    ],
)
async def test_a_stream_that_is_of_no_use_names_the_cause(nursery, server, reason):
    async with hosted(nursery, server) as host:
        assert host.status()["s"].state == "failed"
        assert reason in host.status()["s"].reason


async def test_a_stream_that_names_no_endpoint_meets_the_start_limit(nursery):
    async with hosted(nursery, SseServer(": ping\n\n"), {"startupTimeout": 200}) as host:
        assert "start-up limit" in host.status()["s"].reason


async def test_a_401_on_the_stream_asks_for_a_sign_in(nursery):
    async with hosted(nursery, SseServer("", reply(401, b"", "www-authenticate: Bearer\r\n"))) as host:
        await reaches(host, "needs-auth")


async def test_a_stream_that_keeps_ending_uses_up_the_attempts(nursery):
    """A handshake that works is no reason to try for ever."""
    async with hosted(nursery, server := SseServer(), reconnect_attempts=2) as host:
        for number in range(1, 4):
            await until(lambda: story(host).count("connected") == number)  # noqa: B023
            await trio.aclose_forcefully(server.streams[max(server.streams)])
        await reaches(host, "failed")
        assert len(server.streams) == 3
