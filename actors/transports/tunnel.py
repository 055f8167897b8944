"""A byte stream to a URL's host, with TLS and through a proxy where they apply."""

import base64
import ssl

import h11
import httpx
import trio

from mcpledger.actors.transports import network
from mcpledger.actors.transports.base import Unusable

_SECURE = ("https", "wss")


async def open_stream(url: httpx.URL, proxy: str | None) -> trio.abc.Stream:
    """Raises `Unusable`."""
    through = f" through {network.without_secrets(proxy)}" if proxy else ""
    try:
        with trio.fail_after(network.CONNECT_S):
            return await _open(url, _proxy_url(proxy) if proxy else None)
    except (OSError, ValueError, trio.BrokenResourceError, trio.TooSlowError, h11.ProtocolError) as error:
        cause = "timed out" if isinstance(error, trio.TooSlowError) else network.describe(error)
        message = f"cannot connect to {url.netloc.decode()}{through}: {cause}"
        raise Unusable(message, permanent="certificate was" in cause) from None


def _proxy_url(proxy: str) -> httpx.URL:
    try:
        if (url := httpx.URL(proxy)).scheme in ("http", "https"):
            return url
    except httpx.InvalidURL:
        pass
    raise Unusable(f"the proxy {network.without_secrets(proxy)} cannot be used", permanent=True)


async def _open(url: httpx.URL, proxy: httpx.URL | None) -> trio.abc.Stream:
    first = proxy or url
    tcp = await trio.open_tcp_stream(first.raw_host.decode(), _port(first))
    try:
        for option in network.KEEPALIVE:
            tcp.setsockopt(*option)
        stream = await _secured(tcp, first)
        if proxy is None:
            return stream
        await _ask_for_tunnel(stream, url, proxy)
        return await _secured(stream, url)
    except BaseException:
        await trio.aclose_forcefully(tcp)
        raise


async def _secured(stream: trio.abc.Stream, url: httpx.URL) -> trio.abc.Stream:
    if url.scheme not in _SECURE:
        return stream
    context: ssl.SSLContext = network.tls_context()
    secured = trio.SSLStream(stream, context, server_hostname=url.raw_host.decode(), https_compatible=True)
    await secured.do_handshake()
    return secured


async def _ask_for_tunnel(stream: trio.abc.Stream, url: httpx.URL, proxy: httpx.URL) -> None:
    target = b"%b:%d" % (b"[%b]" % url.raw_host if b":" in url.raw_host else url.raw_host, _port(url))
    headers = [(b"host", target)]
    if proxy.userinfo:
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
        headers.append((b"proxy-authorization", b"Basic " + login))
    http = h11.Connection(h11.CLIENT)
    await stream.send_all(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
    while not isinstance(answer := http.next_event(), h11.Response):
        if answer is h11.NEED_DATA:
            http.receive_data(bytes(await stream.receive_some()))
    if not 200 <= answer.status_code < 300:
        raise ConnectionError(f"the proxy answered HTTP {answer.status_code}")


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme in _SECURE else 80)
