"""HTTP through a proxy, with the guarantees of a direct connection."""

import math
import ssl
from typing import Any

import httpx
import trio

from mcpledger.actors.transports import network


class ProxiedTransport(httpx.AsyncHTTPTransport):
    """For one request at a time.

    By itself httpx waits for ever for a tunnel, reports its failure as that of a request which was sent,
    drops the socket's options, and keeps a tunnel whose TLS handshake was cut short in its pool for good.
    """

    def __init__(self, proxy: str, tls: ssl.SSLContext, limits: httpx.Limits) -> None:
        route = httpx.Proxy(proxy, ssl_context=network.tls_to_proxy(proxy))
        super().__init__(verify=tls, limits=limits, proxy=route)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        has_left, connecting = False, trio.move_on_after(network.CONNECT_S)

        async def trace(event: str, details: dict[str, Any]) -> None:
            nonlocal has_left
            if event.endswith(".connect_tcp.complete"):
                for option in network.KEEPALIVE:
                    details["return_value"].get_extra_info("socket").setsockopt(*option)
            elif event.endswith(".send_request_headers.started") and details["request"].method != b"CONNECT":
                has_left, connecting.deadline = True, math.inf

        request.extensions = {**request.extensions, "trace": trace}
        try:
            with connecting:
                return await super().handle_async_request(request)
            raise httpx.ReadTimeout("timed out")
        except (httpx.TransportError, OSError) as error:
            if has_left:
                raise
            raise httpx.ProxyError(str(error)) from error
        finally:
            if not has_left:
                with trio.CancelScope(shield=True):
                    await self.aclose()  # This only empties the pool.
