"""Proxies and certificate authorities."""

import datetime
import ipaddress
import ssl
from functools import partial

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import mcpledger
from mcpledger.actors.transports import network
from tests.support import Fault, FaultyServer, events, hosting


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy"])
async def test_fault_19_a_remote_server_goes_through_the_proxy_and_the_log_says_so(monkeypatch, variable):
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


async def test_fault_19_loopback_never_takes_the_proxy(monkeypatch):
    with FaultyServer(transport="http") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.entry["url"].removesuffix("/mcp"))
        async with hosting(transport="http") as (host, _):
            assert (host.status()["s"].state, proxy.received()) == ("connected", [])


@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
def test_fault_19_no_proxy_is_honoured_in_both_spellings(monkeypatch, variable):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:9")
    monkeypatch.setenv(variable, "localhost, .corp.invalid")
    assert network.proxy_for("https://mcp.corp.invalid:8443/x") is None
    assert network.proxy_for("https://mcp.other.invalid/x") == "http://127.0.0.1:9"


@pytest.fixture
def certificate(scratch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=private"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (scratch.home / "ca.pem").write_bytes(signed.public_bytes(pem) + private)
    return scratch.home / "ca.pem"


async def behind_tls(nursery, server, certificate):
    """Returns the https URL of a relay in front of the server."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    async def pump(source, sink):
        async for chunk in source:
            await sink.send_all(chunk)

    async def relay(outer):
        async with await trio.open_tcp_stream(
            "127.0.0.1", int(server.entry["url"].split(":")[2][:-4])
        ) as inner:
            try:
                async with trio.open_nursery() as pumps:
                    pumps.start_soon(pump, inner, outer)
                    await pump(outer, inner)
                    pumps.cancel_scope.cancel()
            except* trio.BrokenResourceError:
                pass

    serve = partial(trio.serve_ssl_over_tcp, host="127.0.0.1", https_compatible=True)
    [listener] = await nursery.start(serve, relay, 0, context)
    return f"https://127.0.0.1:{listener.transport_listener.socket.getsockname()[1]}/mcp"


async def test_fault_19_a_private_authority_is_added_to_the_public_ones(nursery, certificate, monkeypatch):
    with FaultyServer(transport="http") as server:
        servers = {"s": {"type": "http", "url": await behind_tls(nursery, server, certificate)}}
        async with mcpledger.open_host(servers=servers) as host:
            await host.wait_ready()
            assert "its certificate was refused: self-signed" in host.status()["s"].reason
            assert len(events(host, "pending")) == 1
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            await host.reconnect("s")
            assert host.status()["s"].state == "connected"
    assert len(network.tls_context().get_ca_certs()) > 50


async def test_fault_18_a_redirect_that_drops_encryption_is_refused(nursery, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with FaultyServer(transport="http") as server:
        url = await behind_tls(nursery, server, certificate)
        downgrade = {"location": url.replace("https", "http") + "/"}
        server.add(
            *(Fault(on, times=0, status=307, headers=downgrade) for on in ("server/discover", "initialize"))
        )
        async with mcpledger.open_host(servers={"s": {"type": "http", "url": url}}) as host:
            await host.wait_ready()
            assert host.status()["s"].reason.endswith(f"not followed; configure {url}/")
