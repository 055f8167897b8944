"""Calls and sign-ins over TLS, through a proxy on loopback that leads every tunnel to the test's server."""

import os
import socket
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest
import trio

import mcpledger
from tests.auth.authority import Authority
from tests.auth.people import browse, works
from tests.certificates import FAR, make_certificate, over_tls
from tests.support import Fault, FaultyServer, events
from tests.transports.wires import QUICK, Proxy, listening, relay

CLOSING = {"connection": "close"}


@pytest.fixture
def through_proxy(nursery, scratch, monkeypatch):
    """Opens a host whose server `s` is the one at this port, by the name `FAR`. Yields it and the proxy."""

    @asynccontextmanager
    async def opened(port, scheme="http"):
        certificate = make_certificate(scratch.home)
        proxy = Proxy(await listening(nursery, over_tls(partial(relay, port=port), certificate)))
        serve = over_tls(proxy.serve, certificate) if scheme == "https" else proxy.serve
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:p%2Fw@127.0.0.1:{await listening(nursery, serve)}")
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", certificate)
        servers = {"s": {"type": "http", "url": f"https://{FAR}/mcp"}}
        async with mcpledger.open_host(servers=servers, allow=["mcp__s"], limits=QUICK) as host:
            await host.wait_ready()
            yield host, proxy

    return opened


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_sign_in_takes_the_same_proxy_and_authorities_as_calls(through_proxy, scheme):
    with Authority() as authority:
        near, authority.url = authority.url, f"https://{FAR}"
        authority.issuer = authority.url
        async with through_proxy(authority.server_port, scheme) as (host, proxy):
            await host.login("s", sign_in=lambda request: browse(request.url.replace(authority.url, near, 1)))
            authority.access.clear()
            assert await works(host)
            assert await host.logout("s") == "revoked"
    assert set(proxy.asked) == {(f"CONNECT {FAR}:443 HTTP/1.1", "Basic bWU6cC93")}
    assert len(authority.grants("refresh_token")) == 1
    assert not any(
        "proxy-authorization" in item["headers"] for seen in authority.seen.values() for item in seen
    )


@pytest.fixture
def one_call_a_tunnel():
    """A server that closes each connection after a call, so that the next needs a new tunnel."""
    answer = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[]}}'
    with FaultyServer(
        Fault("tools/call", times=0, status=200, headers=CLOSING, body=answer),
        transport="http",
        era="modern",
        capabilities={"tools": {}},
    ) as server:
        yield server


async def test_a_tunnel_that_never_opened_has_sent_nothing(through_proxy, one_call_a_tunnel):
    async with through_proxy(urlsplit(one_call_a_tunnel.entry["url"]).port) as (host, proxy):
        await host.call("mcp__s__echo")
        proxy.mishaps = [lambda stream: stream.aclose()]
        await host.call("mcp__s__echo")
        assert [event.outcome for event in events(host, "call-deferred")] == ["not-sent"]


async def test_a_call_given_up_in_mid_handshake_blocks_no_later_one(through_proxy, one_call_a_tunnel):
    async def stall(stream):
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        await stream.receive_some()
        waiting.cancel()
        await stream.receive_some()

    async with through_proxy(urlsplit(one_call_a_tunnel.entry["url"]).port) as (host, proxy):
        await host.call("mcp__s__echo")
        proxy.mishaps = [stall]
        with trio.CancelScope() as waiting:
            await host.call("mcp__s__echo")
        await trio.sleep(0.05)
        await host.call("mcp__s__echo", timeout=5)
        assert [event.outcome for event in events(host, "call-ended")] == ["answered", "unknown", "answered"]


async def test_the_kernel_watches_a_tunnel_too(through_proxy):
    with FaultyServer(transport="http") as server:
        async with through_proxy(urlsplit(server.entry["url"]).port):
            port = urlsplit(os.environ["HTTPS_PROXY"]).port
            tunnels = [item for item in psutil.Process().net_connections() if item.raddr[1:] == (port,)]
            assert tunnels
            for tunnel in tunnels:
                with socket.fromfd(tunnel.fd, tunnel.family, tunnel.type) as copy:
                    assert copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
