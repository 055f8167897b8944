"""The WebSocket transport against servers that misbehave, over TLS and through a proxy."""

import json
from contextlib import asynccontextmanager, suppress

import pytest
import trio
from trio_websocket import ConnectionClosed, wrap_server_stream

import mcpledger
from tests.certificates import FAR, make_certificate, over_tls
from tests.support import events, story, until
from tests.transports.wires import QUICK, Proxy, answer_to, listening, read_request


class SocketServer:
    def __init__(self, *on_call):
        self.on_call = list(on_call)  # Each replaces the answer to one call.
        self.requests, self.methods, self.closings = [], [], []

    async def serve(self, stream):
        async with trio.open_nursery() as nursery:
            self.requests.append(request := await wrap_server_stream(nursery, stream))
            socket = await request.accept(subprotocol="mcp")
            with suppress(ConnectionClosed):
                while message := json.loads(await socket.get_message()):
                    self.methods.append(message["method"])
                    if message["method"] == "tools/call" and self.on_call:
                        await self.on_call.pop(0)(socket, stream, message)
                    elif "id" in message:
                        await socket.send_message(json.dumps(answer_to(message)))
            self.closings.append(socket.closed.code)
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def hosted(nursery, serve, url="ws://127.0.0.1:{}/", entry=None, **limits):
    servers = {"s": {"type": "ws", "url": url.format(await listening(nursery, serve))} | (entry or {})}
    async with mcpledger.open_host(servers=servers, allow=["mcp__s"], limits=QUICK | limits) as host:
        await host.wait_ready()
        yield host


def saying(answer, *, then_close):
    async def serve(stream):
        await read_request(stream)
        await stream.send_all(answer)
        if not then_close:
            await trio.sleep_forever()

    return serve


async def test_the_handshake_carries_the_entry_and_closing_is_orderly(nursery):
    server, entry = SocketServer(), {"headers": {"X-Key": "value"}}
    async with hosted(nursery, server.serve, "ws://me:pw@127.0.0.1:{}/a b?c=é", entry):
        (request,) = server.requests
    assert (request.path, request.proposed_subprotocols) == ("/a%20b?c=%C3%A9", ("mcp",))
    assert {(b"x-key", b"value"), (b"authorization", b"Basic bWU6cHc=")} <= set(request.headers)
    assert await until(lambda: server.closings) == [1000]


@pytest.mark.parametrize(
    ("answer", "then_close", "reason"),
    [
        (b"HTTP/1.1 401 Unauthorized\r\n\r\n", True, "HTTP 401"),
        (b"HTTP/1.1 403 Forbidden\r\n\r\nnot you", False, "not you"),
        (b"HTTP/1.1 404 -\r\ncontent-length: 4\r\n\r\ngone", False, "HTTP 404: gone"),
        (b"HTTP/1.1 503 -\r\ncontent-length: 0\r\n\r\n", True, "HTTP 503 (tried 4 times)"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 99_000, False, 'is its type "http"?'),
        (b"HTTP/1.1 301 -\r\nlocation: /x\r\ncontent-length: 0\r\n\r\n", True, "a redirect"),
        (b"HTTP/1.1 101 -\r\nupgrade: websocket\r\nconnection: upgrade\r\n\r\n", False, "Bad accept token"),
        (
            b"HTTP/1.1 101 -\r\nupgrade: h2c\r\nconnection: upgrade\r\n\r\n",
            False,
            "Upgrade: websocket",
        ),
        (b"HTTP/1.1 101", True, "no HTTP answer"),
        (b"", True, "no HTTP answer"),
        (b"SSH-2.0-other\r\n\r\n", False, "no HTTP answer"),
        (b"HTTP/1.1 101 -\r\nx: " + b"x" * 200_000, False, "no HTTP answer"),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_a_handshake_that_fails_names_the_cause_without_a_wait(nursery, answer, then_close, reason):
    async with hosted(nursery, saying(answer, then_close=then_close)) as host:
        assert host.status()["s"].state == "failed"
        assert reason.lower() in host.status()["s"].reason.lower()  # Releases of wsproto differ in case.


async def test_an_interim_answer_does_not_end_the_handshake(nursery):
    async def hinting(stream):
        await stream.send_all(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        await SocketServer().serve(stream)

    async with hosted(nursery, hinting) as host:
        assert (await host.call("mcp__s__t")).text == "ok"


async def test_binary_frames_pings_and_noise_do_no_harm(nursery):
    async def mixed(socket, _stream, request):
        await socket.send_message("welcome")
        await socket.ping()
        await socket.send_message(json.dumps(answer_to(request, "binary"), indent=2).encode())

    async with hosted(nursery, SocketServer(mixed).serve) as host:
        assert (await host.call("mcp__s__t")).text == "binary"
        assert story(host) == ["pending", "connected"]


async def test_an_answer_just_before_the_close_still_counts(nursery):
    async def answer_and_leave(socket, _stream, request):
        await socket.send_message(json.dumps(answer_to(request, "last")))
        await socket.aclose(1001)

    async with hosted(nursery, SocketServer(answer_and_leave).serve) as host:
        assert (await host.call("mcp__s__t")).text == "last"


@pytest.mark.parametrize(
    ("misdeed", "reason"),
    [
        (lambda socket, _stream, _request: socket.aclose(1012, "restarting"), "code 1012: restarting"),
        (lambda _socket, stream, _request: stream.aclose(), "the connection broke"),
        (lambda _socket, stream, _request: stream.send_all(b"\x81\x02\xff\xfe"), "code 1007"),
        (lambda _socket, stream, _request: stream.send_all(b"\xff\xff\xff\xff"), "code 1002"),
        (lambda socket, _stream, _request: socket.send_message("x" * 5_000), "over the limit of 1000 bytes"),
    ],
)
async def test_a_socket_that_ends_mid_call_is_opened_again_with_a_handshake(nursery, misdeed, reason):
    server = SocketServer(misdeed)
    async with hosted(nursery, server.serve, message_bytes_max=1_000) as host:
        with pytest.raises(mcpledger.OutcomeUnknown, match=reason):
            await host.call("mcp__s__t")
        assert (await host.call("mcp__s__t")).text == "ok"
    assert server.methods == 2 * ["initialize", "notifications/initialized", "tools/list", "tools/call"]


async def test_a_server_that_stops_reading_holds_up_neither_a_call_nor_the_close(nursery):
    async def go_deaf(_socket, stream, _request):
        stream.receive_some = lambda _size: trio.sleep_forever()
        await trio.sleep_forever()

    async with hosted(nursery, SocketServer(go_deaf).serve) as host:
        for text in ("", "x" * 12_000_000):
            with pytest.raises(mcpledger.CallTimeout):
                await host.call("mcp__s__t", {"text": text}, timeout=0.1)
    assert story(host)[-1] == "closed"


async def test_an_unknown_certificate_is_refused_once(nursery, tmp_path):
    secured = over_tls(SocketServer().serve, make_certificate(tmp_path))
    async with hosted(nursery, secured, "wss://localhost:{}") as host:
        assert story(host) == ["pending", "failed"]
        assert "its certificate was refused" in host.status()["s"].reason


async def test_tls_runs_through_a_proxy_with_a_login(nursery, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path)
    proxy = Proxy(await listening(nursery, over_tls(SocketServer().serve, certificate)))
    proxy.mishaps = [lambda stream: stream.send_all(b"HTTP/1.1 502 -\r\n\r\n")]
    address = f"127.0.0.1:{await listening(nursery, proxy.serve)}"
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@{address}")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    async with hosted(nursery, None, f"wss://{FAR}/mcp") as host:
        assert (await host.call("mcp__s__t")).text == "ok"
        assert "the proxy answered HTTP 502" in events(host, "pending")[1].reason
        assert [event.route for event in events(host, "routed")] == [f"http://{address}"]
    assert proxy.asked == 2 * [(f"CONNECT {FAR}:443 HTTP/1.1", "Basic bWU6cHc=")]
