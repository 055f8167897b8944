"""A WebSocket with the subprotocol `mcp`. h11 makes the handshake, and wsproto the frames."""

import math
from contextlib import suppress

import h11
import httpx
import trio
from wsproto import events
from wsproto.connection import CLIENT, Connection
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import LocalProtocolError, generate_accept_token, generate_nonce

from mcpledger.actors.transports import network
from mcpledger.actors.transports.base import Outgoing, Transport, Wiring
from mcpledger.actors.transports.framers import MessageBuffer, Oversize

_REFUSAL_BYTES_MAX = 64 * 1024
_REFUSAL_S = 0.5  # How long to wait for a refusal's body. Its status is enough to go on.
_SIZE_LIMIT_FACTOR = 2  # Up to this multiple of the size limit, a message fails only its own call.


class WebSocketTransport(Transport):
    """Connects to a `ws` or `wss` URL."""

    _stream: trio.abc.Stream

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(wiring)
        self._url = network.parse_url(wiring)
        self._network = network.Network(wiring.endpoint.env)
        self._socket, self._writing = Connection(CLIENT), trio.Lock()
        self._queue, self._unsent = trio.open_memory_channel[bytes](math.inf)
        self._is_closing = False

    async def run(self) -> None:
        self._stream = await self._network.connect(self._url)
        socket_scope = trio.CancelScope(shield=True)  # Outlasts cancellation, for the closing handshake.
        try:
            async with trio.open_nursery() as nursery:
                if await self._upgrade():
                    self.sink.opened(route=self._network.describe_proxy(self._url))
                    nursery.start_soon(self._run_socket, socket_scope)
                try:
                    await trio.sleep_forever()
                finally:
                    self._is_closing = True
                    self._queue.close()
                    socket_scope.relative_deadline = self.limits.stop_grace_ms / 1000
        finally:
            await trio.aclose_forcefully(self._stream)

    def send(self, outgoing: Outgoing) -> None:
        self._queue.send_nowait(outgoing.body)

    async def _upgrade(self) -> bool:
        """Make the handshake. If it fails, report why and return False."""
        http, nonce = h11.Connection(h11.CLIENT), generate_nonce()
        headers = {"host": self._url.netloc.decode()} | network.request_headers(self.wiring)
        headers |= {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
        headers |= {"sec-websocket-key": nonce.decode(), "sec-websocket-protocol": "mcp"}
        try:
            request = h11.Request(method="GET", target=self._url.raw_path, headers=network.encoded(headers))
            response = await network.request_upgrade(self._stream, http, request)
        except h11.LocalProtocolError:
            self.sink.lost("a header holds a character that HTTP forbids", permanent=True)
            return False
        except (h11.RemoteProtocolError, trio.BrokenResourceError):
            self.sink.lost("the WebSocket handshake got no HTTP answer")
            return False
        status, answer = response.status_code, httpx.Headers(list(response.headers))
        if status != 101:
            refusal = await self._explain_refusal(http, status)
            self.sink.rejected(None, status, refusal, answer.get("www-authenticate", ""))
        elif problem := _upgrade_error(answer, nonce):
            self.sink.lost(f"it broke the WebSocket protocol: {problem}")
        else:
            self._socket.receive_data(http.trailing_data[0])
            return True
        return False

    async def _explain_refusal(self, http: h11.Connection, status: int) -> bytes:
        if status < 300:
            return b'no WebSocket, but a plain answer; is its type "http"?'
        if status < 400:
            return b"a redirect, which is not followed; configure its target"
        body = b""
        with trio.move_on_after(_REFUSAL_S), suppress(h11.RemoteProtocolError, trio.BrokenResourceError):
            while isinstance(part := await network.next_event(self._stream, http), h11.Data):
                body += part.data
                if len(body) >= _REFUSAL_BYTES_MAX:
                    break
        return body

    async def _run_socket(self, scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                closing = await self._read()
                if not self._is_closing:
                    self._report(closing)
                await self._transmit(closing)
                scope.cancel()

    async def _write(self) -> None:
        async for body in self._unsent:
            await self._transmit(events.TextMessage(body.decode()))
        await self._transmit(events.CloseConnection(CloseReason.NORMAL_CLOSURE))

    async def _transmit(self, event: events.Event) -> None:
        # If the socket has closed, the reader tells why, after the messages that came before.
        async with self._writing:
            with suppress(LocalProtocolError, trio.BrokenResourceError):
                await self._stream.send_all(self._socket.send(event))

    async def _read(self) -> events.CloseConnection:
        """Deliver messages until the socket closes, or has to be closed."""
        message = MessageBuffer(self.limits.message_bytes_max)
        while True:
            for event in self._socket.events():
                if isinstance(event, events.CloseConnection):
                    return event
                if isinstance(event, events.Ping):
                    await self._transmit(event.response())
                elif isinstance(event, events.Message):
                    message.add(event.data.encode() if isinstance(event.data, str) else event.data)
                    if message.size > _SIZE_LIMIT_FACTOR * self.limits.message_bytes_max:
                        self.sink.message(Oversize())
                        return events.CloseConnection(CloseReason.MESSAGE_TOO_BIG)
                    if event.message_finished:
                        self.sink.message(message.finish())
                        await self.sink.room()
                        await trio.lowlevel.checkpoint()  # One read can hold thousands.
            try:
                self._socket.receive_data(bytes(await self._stream.receive_some()) or None)
            except trio.BrokenResourceError:
                self._socket.receive_data(None)

    def _report(self, closing: events.CloseConnection) -> None:
        cause = f"the WebSocket was closed with code {int(closing.code)}: {closing.reason or ''}"
        is_broken = closing.code == CloseReason.ABNORMAL_CLOSURE
        self.sink.lost("the connection broke" if is_broken else cause.removesuffix(": "))


def _upgrade_error(answer: httpx.Headers, nonce: bytes) -> str:
    if (
        answer.get("upgrade", "").lower() != "websocket"
        or "upgrade" not in answer.get("connection", "").lower()
    ):
        return "its answer lacks `Upgrade: websocket` or `Connection: Upgrade`"
    if answer.get("sec-websocket-protocol", "mcp") != "mcp" or answer.get("sec-websocket-extensions"):
        return "it chose a subprotocol or an extension that was not offered"
    return (
        ""
        if answer.get("sec-websocket-accept") == generate_accept_token(nonce).decode()
        else "Bad accept token"
    )
