"""Loopback sockets that a test serves itself."""

from contextlib import suppress
from functools import partial

import trio

QUICK = {"first_backoff_ms": 1, "backoff_ms": 1, "stop_grace_ms": 100}


async def listening(nursery, serve):
    """Serve each connection with `serve(stream)`. Returns the port."""

    async def guarded(stream):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await serve(stream)

    (listener,) = await nursery.start(partial(trio.serve_tcp, guarded, 0, host="127.0.0.1"))
    return listener.socket.getsockname()[1]


async def relay(stream, port):
    """Copy between a stream and a loopback port until either ends."""

    async def copy(source, target):
        with suppress(trio.BrokenResourceError):
            async for chunk in source:
                await target.send_all(chunk)
        nursery.cancel_scope.cancel()

    async with await trio.open_tcp_stream("127.0.0.1", port) as other, trio.open_nursery() as nursery:
        nursery.start_soon(copy, stream, other)
        nursery.start_soon(copy, other, stream)


async def read_request(stream):
    """One HTTP request: its first line, its headers by lower-case name, and its body."""
    data = b""
    while b"\r\n\r\n" not in data:
        data += await _more(stream)
    head, _, body = data.partition(b"\r\n\r\n")
    first, *lines = head.decode().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    while len(body) < int(headers.get("content-length", 0)):
        body += await _more(stream)
    return first, headers, body


def answer_to(request, text="ok"):
    """What the smallest working server says to a request."""
    results = {
        "initialize": {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": text}]},
    }
    return {"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}


async def _more(stream):
    if not (chunk := await stream.receive_some()):
        raise trio.BrokenResourceError
    return chunk


class Proxy:
    """Leads every tunnel to one loopback port, whatever it is asked for."""

    def __init__(self, port):
        self.port, self.asked = port, []
        self.mishaps = []  # Each takes the place of one tunnel.

    async def serve(self, stream):
        first, headers, _ = await read_request(stream)
        self.asked.append((first, headers.get("proxy-authorization")))
        if self.mishaps:
            await self.mishaps.pop(0)(stream)
        else:
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            await relay(stream, self.port)
