"""One HTTP exchange at a time for each lane, as both HTTP transports need it."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx
import trio

from mcpledger.actors.transports import network
from mcpledger.actors.transports.base import Unusable, Wiring
from mcpledger.actors.transports.proxied import ProxiedTransport

_IDLE_LANES_MAX = 64
_KEEP_ALIVE_S = 4  # Under the 5 s of uvicorn and Node: a POST that meets their close has an unknown outcome.
_ERROR_BYTES_MAX = 64 * 1024
_ERROR_BODY_S = 2
_WIDE_BYTES = 1024 * 1024
_EXTENSIONS = {"timeout": {"connect": network.CONNECT_S}}
_PLAIN = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every certificate for an http URL too.
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)


class HttpFailure(Exception):
    """An exchange ended below HTTP."""

    def __init__(self, cause: str, *, sent: bool, permanent: bool = False) -> None:
        super().__init__(cause)
        self.sent, self.permanent = sent, permanent


class HttpClient:
    """A stack of one-connection transports. httpx's own pool scans every connection for every request."""

    def __init__(self, wiring: Wiring) -> None:
        try:
            self.url = httpx.URL(wiring.endpoint.url)
        except httpx.InvalidURL as error:
            raise Unusable(f"its URL cannot be used: {error}", permanent=True) from None
        self._wiring = wiring
        self._proxy = network.proxy_for(wiring.endpoint.url)
        self._tls = network.tls_context() if self.url.scheme == "https" else _PLAIN
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._cookies = httpx.Cookies()  # A load balancer may keep a session on its node by one.
        self._has_cookies = False
        self.route = network.without_secrets(self._proxy) if self._proxy else ""
        self._idle.append(self._new_lane())

    @asynccontextmanager
    async def exchange(
        self, method: str, headers: Mapping[str, str], body: bytes = b"", url: httpx.URL | None = None
    ) -> AsyncIterator[httpx.Response]:
        """Follows a 307 or 308 within the origin. Raises `HttpFailure`, also while the body is read."""
        lane = self._idle.pop() if self._idle else self._new_lane()
        response = None
        try:
            response = await self._send(lane, method, url or self.url, headers, body)
            yield response
        except (httpx.HTTPError, ssl.SSLError, trio.BrokenResourceError) as error:
            raise self._failure(error) from None
        finally:
            with trio.CancelScope(shield=True):
                if response is not None and not response.is_closed:
                    await response.aclose()
                if len(self._idle) < _IDLE_LANES_MAX:
                    self._idle.append(lane)
                else:
                    await lane.aclose()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            while self._idle:
                await self._idle.pop().aclose()

    async def read(self, response: httpx.Response, take: Callable[[bytes], bool]) -> None:
        """Give `take` each chunk until it returns False. A `break` would leave httpx's generators open."""
        # httpx inflates a chunk whole. Once is bounded; twice over, a few bytes would fill the memory.
        if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip", "deflate"):
            raise httpx.DecodingError("its answer is compressed in a way that was not asked for")
        with trio.CancelScope() as scope, _wide_reads(response):
            async for chunk in response.aiter_bytes():
                if not scope.cancel_called and not take(chunk):
                    scope.cancel()
                await self._wiring.sink.room()

    async def report_refusal(self, exchange: int | None, response: httpx.Response) -> None:
        """Tell the sink of an answer that holds no MCP message."""
        body = bytearray()

        def take(chunk: bytes) -> bool:
            body.extend(chunk)
            return len(body) < _ERROR_BYTES_MAX

        # The status alone says that the request was refused, even if the body never ends.
        with trio.move_on_after(_ERROR_BODY_S), suppress(httpx.HTTPError):
            await self.read(response, take)
        if response.has_redirect_location:
            body[:] = self._explain_redirect(response).encode()
        elif response.is_success:
            body[:0] = f"no MCP message, but {media_type(response) or 'an untyped body'}: ".encode()
        challenge = response.headers.get("www-authenticate", "")
        self._wiring.sink.rejected(exchange, response.status_code, bytes(body), challenge)

    def is_same_origin(self, url: httpx.URL) -> bool:
        return (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)

    async def _send(
        self,
        lane: httpx.AsyncHTTPTransport,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        body: bytes,
    ) -> httpx.Response:
        merged = {"accept-encoding": "identity"} | network.request_headers(self._wiring)
        merged.update((name.lower(), value) for name, value in headers.items())
        encoded = [(name.encode(), value.strip().encode()) for name, value in merged.items()]
        for redirects_left in range(self._wiring.limits.redirects_max, -1, -1):
            request = httpx.Request(method, url, headers=encoded, content=body, extensions=_EXTENSIONS)
            if self._has_cookies:
                self._cookies.set_cookie_header(request)
            response = await lane.handle_async_request(request)
            response.request = request
            if "set-cookie" in response.headers and response.headers["set-cookie"].isascii():
                self._cookies.extract_cookies(response)
                self._has_cookies = True
            target = _redirect_target(response) if response.status_code in (307, 308) else None
            if target is None or not self.is_same_origin(target) or not redirects_left:
                break
            await response.aclose()
            url = target
        return response

    def _explain_redirect(self, response: httpx.Response) -> str:
        target = _redirect_target(response)
        if target is None:
            return "a redirect to something that is no URL"
        named = network.without_secrets(str(target))
        if (self.url.scheme, target.scheme) == ("https", "http"):
            secure = network.without_secrets(str(target.copy_with(scheme="https")))
            return f"a redirect to the unencrypted {named}, which is not followed; configure {secure}"
        if self.is_same_origin(target) and response.status_code in (307, 308):
            return f"more than the limit of {self._wiring.limits.redirects_max} redirects"
        return f"a redirect that is not followed; if you trust it, configure {named}"

    def _failure(self, error: Exception) -> HttpFailure:
        if isinstance(error, httpx.LocalProtocolError):
            return HttpFailure("a header holds a character that HTTP forbids", sent=False, permanent=True)
        if not isinstance(error, _UNSENT):
            return HttpFailure(f"the connection broke: {network.describe(error)}", sent=True)
        cause = "timed out" if isinstance(error, httpx.ConnectTimeout) else network.describe(error)
        place = self.url.netloc.decode() + (f" through {self.route}" if self.route else "")
        return HttpFailure(
            f"cannot connect to {place}: {cause}", sent=False, permanent="certificate was" in cause
        )

    def _new_lane(self) -> httpx.AsyncHTTPTransport:
        limits = httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE_S)
        if self._proxy is None:
            return httpx.AsyncHTTPTransport(verify=self._tls, limits=limits, socket_options=network.KEEPALIVE)
        try:
            return ProxiedTransport(self._proxy, self._tls, limits)
        except (ValueError, ImportError, httpx.InvalidURL):
            raise Unusable(f"the proxy {self.route} cannot be used", permanent=True) from None


def media_type(response: httpx.Response) -> str:
    content_type: str = response.headers.get("content-type", "")
    return content_type.partition(";")[0].strip().lower()


@contextmanager
def _wide_reads(response: httpx.Response) -> Iterator[None]:
    """httpcore reads 64 KiB at a time, with no setting for it, and each read costs more than its bytes."""
    stream, length = response.extensions["network_stream"], response.headers.get("content-length", "")
    is_compressed = "content-encoding" in response.headers  # Each read is inflated whole.
    if is_compressed or not (length.isdecimal() and int(length) > _WIDE_BYTES):
        yield
        return
    read = stream.read
    stream.read = lambda _size, timeout=None: read(_WIDE_BYTES, timeout)
    try:
        yield
    finally:
        del stream.read


def _redirect_target(response: httpx.Response) -> httpx.URL | None:
    try:
        return response.request.url.join(response.headers["location"])
    except (KeyError, ValueError, httpx.InvalidURL):
        return None
