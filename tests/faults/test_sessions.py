"""Faults of HTTP sessions."""

import pytest
import trio

import mcpledger
from tests.support import NO_STREAM, Fault, events, remote, story


async def test_an_expired_session_is_renewed_once_for_all_waiters():
    async with remote(Fault("tools/call:echo", expire=True), NO_STREAM) as (host, server):
        await host.call("mcp__s__echo")  # Meets the first expiry.
        server.add(Fault("tools/call", expire=True, delay=0.05))
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(host.call, "mcp__s__count")
        server.add(Fault("tools/call", expire=True))
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(host.call, "mcp__s__count")
        assert server.runs("count") == 20
        assert len(server.received("initialize")) == len(server.received("tools/list")) == 4
        assert story(host) == ["pending", "connected", *["expired", "reconnecting", "connected"] * 3]


async def test_a_404_without_a_session_is_a_wrong_url():
    lost = [
        Fault(method, times=0, status=404, body="Cannot POST /mcp")
        for method in ("server/discover", "initialize", "GET")
    ]
    async with remote(*lost) as (host, _):
        assert "no MCP endpoint at this URL" in host.status()["s"].reason
        assert story(host) == ["pending", "failed"]


@pytest.mark.parametrize(
    "refusal",
    [
        {"status": 400, "error": {"code": -32000, "message": "Bad Request: No valid session ID provided"}},
        {"status": 400, "body": "Invalid or missing session ID"},
        {"status": 400, "error": {"code": -32000, "message": "Bad Request: Server not initialized"}},
        {"status": 410},
    ],
)
async def test_expiry_as_400_or_410(refusal):
    async with remote(Fault("tools/call", **refusal)) as (host, _):
        assert (await host.call("mcp__s__count")).text == "1"
        assert [(event.outcome) for event in events(host, "call-deferred", "call-ended")] == [
            "refused",
            "answered",
        ]


async def test_another_400_fails_only_its_call():
    async with remote(Fault("tools/call", status=400, body="Bad Request: too many keys")) as (host, server):
        with pytest.raises(mcpledger.ServerUnavailable, match="HTTP 400: Bad Request: too many keys"):
            await host.call("mcp__s__count")
        assert (len(server.received("tools/call")), story(host)) == (1, ["pending", "connected"])


@pytest.mark.parametrize("status", [0, 500])
@pytest.mark.parametrize("code", [-32600, -32005])
async def test_expiry_as_an_error_reconnects_but_resends_nothing_unsafe(code, status):
    dead = Fault("tools/call", run=True, status=status, error={"code": code, "message": "Session not found"})
    async with remote(dead) as (host, _):
        with pytest.raises(mcpledger.ServerError, match="Session not found"):
            await host.call("mcp__s__count")
        assert (await host.call("mcp__s__count")).text == "2"
        assert story(host)[2:] == ["expired", "reconnecting", "connected"]


async def test_a_session_that_always_expires_costs_a_call_one_resend():
    async with remote(Fault("tools/call", times=0, status=404)) as (host, server):
        with pytest.raises(mcpledger.ServerUnavailable, match="HTTP 404"):
            await host.call("mcp__s__count")
        assert len(server.received("tools/call")) == 2
        assert events(host, "call-ended")[0].outcome == "refused"


@pytest.mark.parametrize(
    ("status", "code", "text"), [(400, -32602, "session_name is too long"), (404, -32002, "No file")]
)
async def test_a_handlers_error_under_a_4xx_is_no_expiry(status, code, text):
    failure = Fault("tools/call", run=True, status=status, error={"code": code, "message": text})
    async with remote(failure) as (host, server):
        with pytest.raises(mcpledger.ServerError, match=text):
            await host.call("mcp__s__count")
        assert (server.runs("count"), story(host)) == (1, ["pending", "connected"])


async def test_a_backend_whose_own_session_expired_does_not_fail_the_server():
    backend = Fault("tools/call:echo", times=0, error={"code": -32000, "message": "CRM session expired"})
    async with remote(backend) as (host, _):
        for _ in range(7):
            with pytest.raises(mcpledger.ServerError):
                await host.call("mcp__s__echo")
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_load_balancers_cookie_comes_back():
    sticky = Fault("server/discover", status=400, headers={"set-cookie": "node=b; Path=/"})
    async with remote(sticky, Fault("GET", status=405, headers={"set-cookie": "odd=café"})) as (host, server):
        await host.call("mcp__s__echo")
        assert server.received("tools/call")[0]["headers"]["cookie"] == "node=b"
