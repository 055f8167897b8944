"""Proxies and certificate authorities."""

import os
from functools import partial
from urllib.parse import urlsplit

import pytest
from httpx import URL

import mcpledger
from mcpledger.actors.transports import network
from mcpledger.actors.transports.base import Unusable
from tests.certificates import FAR, make_certificate, over_tls
from tests.support import Fault, FaultyServer, events, hosting
from tests.transports.wires import listening, relay

NETWORK = network.Network(os.environ)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy"])
async def test_a_remote_server_goes_through_the_proxy_and_the_log_says_so(monkeypatch, variable):
    """The server stands in for the proxy, so the name is never looked up."""
    with FaultyServer(transport="http") as proxy:
        address = proxy.entry["url"].removesuffix("/mcp")
        monkeypatch.setenv(variable, address.replace("//", "//ann:password123@"))
        async with mcpledger.open_host(
            servers={"s": {"type": "http", "url": "http://mcp.invalid/x"}}
        ) as host:
            await host.wait_ready()
            assert host.status()["s"].state == "connected"
        assert proxy.received("initialize")[0]["headers"][":path"] == "http://mcp.invalid/x"
    assert events(host, "routed")[0].route == address


async def test_loopback_never_takes_the_proxy(monkeypatch):
    with FaultyServer(transport="http") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.entry["url"].removesuffix("/mcp"))
        async with hosting(transport="http") as (host, _):
            assert (host.status()["s"].state, proxy.received()) == ("connected", [])


@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
def test_no_proxy_is_honoured_in_both_spellings(monkeypatch, variable):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:9")
    monkeypatch.setenv(variable, "localhost, .corp.invalid")
    assert NETWORK.proxy_for(URL("https://mcp.corp.invalid:8443/x")) is None
    assert NETWORK.proxy_for(URL("https://mcp.other.invalid/x")) == "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_exempt"),
    [
        ("*.corp.invalid", "mcp.corp.invalid", True),
        ("*.corp.invalid", "notcorp.invalid", False),
        ("one.invalid two.invalid", "two.invalid", True),
        ("one.invalid,*", "two.invalid", True),
        ("one.invalid:8443", "one.invalid:9443", False),
        ("192.0.2.0/25", "192.0.2.7:8443", True),
        ("192.0.2.0/25", "192.0.2.200", False),
        ("192.0.2.0/25, 2001:db8::/32", "[2001:db8::7]:8443", True),
    ],
)
def test_no_proxy_is_read_as_people_write_it(monkeypatch, no_proxy, host, is_exempt):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (NETWORK.proxy_for(URL(f"https://{host}/x")) is None) == is_exempt


@pytest.mark.parametrize(
    "proxy", ["http://ann:12/hidden@127.0.0.1:9", "ann:hid#den@127.0.0.1:9", "http://[::1", "127.0.0.1:99999"]
)
def test_a_broken_proxy_variable_is_named_and_not_quoted(monkeypatch, proxy):
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    with pytest.raises(Unusable, match=r"^HTTPS_PROXY is not the URL of (?!.*(hid|127|::1))"):
        NETWORK.proxy_for(URL(f"https://{FAR}/"))


async def test_headers_pasted_from_another_request_do_not_break_the_framing():
    pasted = {"headers": {"Content-Length": "2", "Transfer-Encoding": "gzip", "X-Kept": "yes"}}
    async with hosting(transport="http", entry=pasted) as (host, server):
        assert (await host.call("mcp__s__echo", {"text": "hi"})).text == "hi"
        assert server.received("tools/call")[0]["headers"]["x-kept"] == "yes"


@pytest.fixture
def certificate(scratch):
    return make_certificate(scratch.home)


async def tls_port(nursery, server, certificate):
    """That of a relay in front of the server."""
    return await listening(
        nursery, over_tls(partial(relay, port=urlsplit(server.entry["url"]).port), certificate)
    )


async def behind_tls(nursery, server, certificate):
    return f"https://127.0.0.1:{await tls_port(nursery, server, certificate)}/mcp"


async def test_a_private_authority_is_added_to_the_public_ones(nursery, certificate, monkeypatch):
    with FaultyServer(transport="http") as server:
        servers = {"s": {"type": "http", "url": await behind_tls(nursery, server, certificate)}}
        async with mcpledger.open_host(servers=servers) as host:
            await host.wait_ready()
            assert "its certificate was refused: self-signed" in host.status()["s"].reason
            assert len(events(host, "pending")) == 1
            monkeypatch.setenv("SSL_CERT_FILE", certificate)
            monkeypatch.setenv("SSL_CERT_DIR", "")  # Empty is unset.
            await host.reload()
            await host.wait_ready()
            assert host.status()["s"].state == "connected"
    assert len(NETWORK.tls_context().get_ca_certs()) > 50


async def test_a_redirect_that_drops_encryption_is_refused(nursery, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with FaultyServer(transport="http") as server:
        url = await behind_tls(nursery, server, certificate)
        downgrade = {"location": url.replace("https", "http") + "/"}
        server.add(
            *(Fault(on, times=0, status=307, headers=downgrade) for on in ("server/discover", "initialize"))
        )
        async with mcpledger.open_host(servers={"s": {"type": "http", "url": url}}) as host:
            await host.wait_ready()
            assert host.status()["s"].reason.endswith(f"not followed; configure {url}/")
