"""Proxy and certificate variables in a settings file apply to every connection."""

import json
from functools import partial
from urllib.parse import urlsplit

import pytest

import mcpledger
from tests.auth.authority import Authority
from tests.auth.people import browse, works
from tests.certificates import FAR, make_certificate, over_tls
from tests.support import FaultyServer
from tests.transports.test_websocket import SocketServer
from tests.transports.wires import QUICK, Proxy, listening, relay


@pytest.fixture
async def managed_proxy(nursery, scratch, monkeypatch):
    """Returns a function that puts a server behind a proxy that only the managed settings name.

    The process and the user's settings name another proxy, which must get no connection.
    """
    strays = []

    async def stray(stream):
        strays.append(stream)

    async def start(serve):
        certificate = make_certificate(scratch.home)
        proxy = Proxy(await listening(nursery, over_tls(serve, certificate)))
        env = {
            "HTTPS_PROXY": f"127.0.0.1:{await listening(nursery, proxy.serve)}",
            "SSL_CERT_FILE": certificate,
        }
        (scratch.managed / "managed-settings.json").write_text(json.dumps({"env": env}))
        return proxy

    other = f"http://127.0.0.1:{await listening(nursery, stray)}"
    monkeypatch.setenv("https_proxy", other)
    (scratch.claude / "settings.json").write_text(json.dumps({"env": {"https_proxy": other}}))
    yield start
    assert strays == []


def open_host(kind, url):
    servers = {"s": {"type": kind, "url": url}}
    return mcpledger.open_host(project=".", servers=servers, allow=["mcp__s"], limits=QUICK)


async def test_http_follows_the_managed_proxy_also_when_it_changes(managed_proxy):
    with FaultyServer(transport="http") as server:
        serve = partial(relay, port=urlsplit(server.entry["url"]).port)
        first = await managed_proxy(serve)
        async with open_host("http", f"https://{FAR}/mcp") as host:
            assert (await host.call("mcp__s__count")).text == "1"
            second = await managed_proxy(serve)
            await host.reload()
            await host.wait_ready()
            assert first.asked
            assert second.asked


async def test_a_websocket_takes_the_managed_proxy(managed_proxy):
    proxy = await managed_proxy(SocketServer().serve)
    async with open_host("ws", f"wss://{FAR}/mcp") as host:
        assert (await host.call("mcp__s__t")).text == "ok"
    assert proxy.asked == [(f"CONNECT {FAR}:443 HTTP/1.1", None)]


async def test_sign_in_refresh_and_revocation_take_the_managed_proxy(managed_proxy):
    with Authority() as authority:
        near, authority.url = authority.url, f"https://{FAR}"
        authority.issuer = authority.url
        await managed_proxy(partial(relay, port=authority.server_port))
        async with open_host("http", f"https://{FAR}/mcp") as host:
            await host.wait_ready()
            await host.login("s", sign_in=lambda request: browse(request.url.replace(authority.url, near, 1)))
            authority.access.clear()
            assert await works(host)
            assert await host.logout("s") == "revoked"
    assert len(authority.grants("refresh_token")) == 1
