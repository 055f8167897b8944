"""A pool of HTTP/1.1 connections that are opened by `Network`.

httpx's own transport does not do here. Its pool scans every connection for every request, and through a
proxy it reports a tunnel that never opened as a request that was sent.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, cast

import httpcore
import httpx
import trio

from mcpledger.actors.transports.network import Network, proxy_headers

_IDLE_CONNECTIONS_MAX = 64
# Under the 5 s of uvicorn and Node, because a POST that crosses their close has an unknown outcome.
_KEEP_ALIVE_S = 4
_STREAM_ERRORS = (trio.BrokenResourceError, trio.ClosedResourceError)


class ConnectionPool:
    """Sends each request to one origin, on the most recently used idle connection or on a new one."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._idle: list[httpcore.AsyncHTTP11Connection] = []

    async def send(self, request: httpx.Request) -> httpx.Response:
        """Raises `Unusable` if no connection opens, and httpcore's errors after that."""
        outgoing = self._convert(request)
        connection = await self._acquire(request.url, outgoing.url.origin)
        try:
            response = await connection.handle_async_request(outgoing)
        except BaseException:
            await connection.aclose()
            raise
        body = _Body(response, partial(self._release, connection))
        return httpx.Response(response.status, headers=response.headers, stream=body, request=request)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _convert(self, request: httpx.Request) -> httpcore.Request:
        url, headers, target = request.url, request.headers.raw, request.url.raw_path
        if url.scheme == "http" and (proxy := self._network.proxy_for(url)):
            headers, target = headers + proxy_headers(proxy), b"http://" + url.netloc + target
        return httpcore.Request(
            request.method,
            httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=target),
            headers=headers,
            content=request.stream,
        )

    async def _acquire(self, url: httpx.URL, origin: httpcore.Origin) -> httpcore.AsyncHTTP11Connection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.has_expired():
                return connection
            await connection.aclose()
        stream = _Stream(await self._network.connect(url))
        return httpcore.AsyncHTTP11Connection(origin, stream, _KEEP_ALIVE_S)

    async def _release(self, connection: httpcore.AsyncHTTP11Connection) -> None:
        if connection.is_idle() and len(self._idle) < _IDLE_CONNECTIONS_MAX:
            self._idle.append(connection)
        else:
            await connection.aclose()


class _Body(httpx.AsyncByteStream):
    """A response's body. Closing it gives the connection back to the pool."""

    def __init__(self, response: httpcore.Response, release: Callable[[], Awaitable[None]]) -> None:
        self._response, self._release = response, release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.aiter_stream()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._response.aclose()
            await self._release()


class _Stream(httpcore.AsyncNetworkStream):
    """A Trio stream with httpcore's interface. Deadlines belong to the machine, so no timeout is set."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return bytes(await self._stream.receive_some(max_bytes))
        except _STREAM_ERRORS as error:
            raise httpcore.ReadError from error

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not buffer:
            return
        try:
            await self._stream.send_all(buffer)
        except _STREAM_ERRORS as error:
            raise httpcore.WriteError from error

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await trio.aclose_forcefully(self._stream)

    def get_extra_info(self, info: str) -> Any:
        """Answer `is_readable`, by which httpcore notices that the server closed an idle connection."""
        stream = self._stream
        while isinstance(stream, trio.SSLStream):
            stream = stream.transport_stream
        return cast(trio.SocketStream, stream).socket.is_readable() if info == "is_readable" else None
