"""A WebSocket with the subprotocol `mcp`, one message a frame."""

import math
from contextlib import suppress

import httpx
import trio
from trio_websocket import ConnectionClosed, ConnectionRejected, WebSocketConnection, wrap_client_stream
from wsproto.utilities import ProtocolError

from mcpledger.actors.transports import network
from mcpledger.actors.transports.base import Outgoing, Transport, Unusable, Wiring
from mcpledger.actors.transports.channel import deliver
from mcpledger.actors.transports.tunnel import open_stream

_READ_BYTES = 64 * 1024
_HANDSHAKE_BYTES_MAX = 256 * 1024
_TOLERANCE = 4  # Times the size limit. Up to here a message fails only its own call, as on stdio.
_TOO_BIG = 1009


class _Watched(trio.abc.Stream):
    """trio-websocket waits for ever on a handshake that is cut short, and keeps a refusal of any size."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.is_upgraded = False
        self.has_ended = trio.Event()
        self._stream, self._received = stream, 0

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError:
            self.has_ended.set()
            raise

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        data: bytes | bytearray = b""
        if self.is_upgraded or self._received < _HANDSHAKE_BYTES_MAX:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                data = await self._stream.receive_some(max_bytes)
        self._received += len(data)
        if not data:
            self.has_ended.set()
        return data

    async def aclose(self) -> None:
        self.has_ended.set()
        await trio.aclose_forcefully(self._stream)


class WebSocketTransport(Transport):
    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self._queue, self._unsent = trio.open_memory_channel[bytes](math.inf)
        self._is_open = False

    async def run(self) -> None:
        try:
            url = httpx.URL(self.wiring.endpoint.url)
        except httpx.InvalidURL as error:
            raise Unusable(f"its URL cannot be used: {error}", permanent=True) from None
        proxy = network.proxy_for(self.wiring.endpoint.url)
        stream = _Watched(await open_stream(url, proxy))
        talking = trio.CancelScope(shield=True)  # Outlasts this task's cancellation, to close in good order.
        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(
                self._talk, talking, stream, url, network.without_secrets(proxy) if proxy else ""
            )
            try:
                await trio.sleep_forever()
            finally:
                self._queue.close()
                talking.relative_deadline = self.limits.stop_grace_ms / 1000 if self._is_open else 0

    def send(self, outgoing: Outgoing) -> None:
        self._queue.send_nowait(outgoing.body)

    async def _talk(self, scope: trio.CancelScope, stream: _Watched, url: httpx.URL, route: str) -> None:
        try:
            with scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._watch_handshake, stream)
                    socket = await self._upgrade(nursery, stream, url)
                    self._is_open = stream.is_upgraded = True
                    self.sink.opened(route=route)
                    nursery.start_soon(self._read, socket, scope)
                    with suppress(ConnectionClosed):
                        async for body in self._unsent:
                            await socket.send_message(body.decode())
                        await socket.aclose()
                        scope.cancel()
        except* ConnectionRejected as refusals:
            refusal = refusals.exceptions[0]
            assert isinstance(refusal, ConnectionRejected)
            self._report_refusal(refusal)
        except* ProtocolError as errors:
            self.sink.lost(f"it broke the WebSocket protocol: {network.describe(errors)}")

    async def _upgrade(self, nursery: trio.Nursery, stream: _Watched, url: httpx.URL) -> WebSocketConnection:
        headers = network.request_headers(self.wiring)
        return await wrap_client_stream(
            nursery,
            stream,  # type: ignore[arg-type]
            headers.pop("host", url.netloc.decode()),
            url.raw_path.decode(),
            subprotocols=["mcp"],
            extra_headers=[(name.encode(), value.strip().encode()) for name, value in headers.items()],
            max_message_size=_TOLERANCE * self.limits.message_bytes_max,
            receive_buffer_size=_READ_BYTES,
        )

    async def _watch_handshake(self, stream: _Watched) -> None:
        await stream.has_ended.wait()
        if not stream.is_upgraded:
            self.sink.lost("the WebSocket handshake was cut short or not understood")

    async def _read(self, socket: WebSocketConnection, scope: trio.CancelScope) -> None:
        try:
            while True:
                deliver(self.sink, await socket.get_message(), self.limits.message_bytes_max)
                await self.sink.room()
        except ConnectionClosed as closed:
            code, words = (closed.reason.code, closed.reason.reason) if closed.reason else (1006, None)
        if code == _TOO_BIG and (words or "").startswith("Exceeded maximum message size"):
            self.sink.oversize(b"", b"")
        elif code == 1006:
            self.sink.lost("the connection broke")
        else:
            self.sink.lost(f"the WebSocket was closed with code {code}" + (f": {words}" if words else ""))

    def _report_refusal(self, refusal: ConnectionRejected) -> None:
        headers, body = httpx.Headers(list(refusal.headers)), refusal.body or b""
        if "location" in headers:
            body = b"a redirect, which a WebSocket does not follow; configure its target"
        elif refusal.status_code < 300:
            body = b'no WebSocket, but an ordinary answer; is its type "http"?'
        self.sink.rejected(None, refusal.status_code, body, headers.get("www-authenticate", ""))
