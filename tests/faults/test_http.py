"""Faults of HTTP connections and streams."""

import time

import pytest
import trio

import mcpledger
from mcpledger.host.environment import Environment
from mcpledger.host.host import opened
from mcpledger.host.options import HostConfig
from mcpledger.store.clock import RunClock
from tests.support import (
    NO_STREAM,
    Fault,
    FaultyServer,
    events,
    reaches,
    remote,
    skip_time,
    story,
    until,
)

RESULT = '{"jsonrpc":"2.0","id":%s,"result":{"content":[{"type":"text","text":"resumed"}]}}'


async def test_after_sleep_a_half_open_connection_is_found_and_replaced(clock):
    slept = 0

    class Laptop(Environment):
        def clock(self):
            started, virtual = time.time(), trio.current_time()
            return RunClock(lambda: started + trio.current_time() - virtual + slept)

    with FaultyServer(transport="http") as server:
        async with opened(HostConfig.parse({"servers": {"s": server.entry}}), Laptop()) as host:
            await host.wait_ready()
            server.add(Fault("ping", silent=True), Fault("tools/list", silent=True))
            slept = 8 * 3600
            await until(lambda: server.received("ping"), skipping=0.5)
            await until(lambda: len(server.received("tools/list")) == 2, skipping=0.5)
            await reaches(host, "reconnecting", skipping=0.2)
            await reaches(host, "connected", skipping=0.02)
            assert events(host, "probed")[0].reason == "the clock jumped"


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_dropped_server_gets_five_attempts_then_one_more_when_next_needed(clock, era):
    async with remote(era=era) as (host, server):
        await until(lambda: server.received("GET") or server.received("subscriptions/listen"))
        server.stop()
        await reaches(host, "failed", skipping=0.5)
        waits = [event.delay_ms / 1000 for event in events(host, "reconnecting")]
        assert [0.75 * full <= wait <= full for wait, full in zip(waits, (1, 2, 4, 8, 16), strict=True)] == [
            True
        ] * 5
        server.start()
        with pytest.raises(mcpledger.ServerUnavailable, match="gave up after 5 attempts"):
            await host.call("mcp__s__count")
        skip_time(30)
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_call_that_could_not_leave_waits_for_the_reconnect():
    async with remote(NO_STREAM, host={"limits": {"backoff_ms": 50}}) as (host, server):
        server.stop()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(host.call, "mcp__s__count")
            await reaches(host, "reconnecting")
            server.start()
        assert [event.outcome for event in events(host, "call-deferred", "call-ended")] == [
            "not-sent",
            "answered",
        ]


@pytest.mark.parametrize("body", ["id: 1\n\n", 'retry: 1\ndata: {"jsonrpc":"2.0","method":"hello"}\n\n'])
async def test_a_stream_that_closes_at_once_is_reopened_ever_more_slowly(clock, body):
    closes = Fault("GET", times=0, status=200, headers={"content-type": "text/event-stream"}, body=body)
    async with remote(closes) as (host, server):
        started = trio.current_time()
        await until(lambda: trio.current_time() - started > 600, skipping=10)
        assert 5 < len(server.received("GET")) < 13
        assert story(host) == ["pending", "connected"]


@pytest.mark.parametrize(
    "refusal", [{"status": 405}, {"status": 404}, {"status": 200, "headers": {"content-type": "text/plain"}}]
)
async def test_a_server_without_a_stream_is_asked_once(clock, refusal):
    async with remote(Fault("GET", times=0, **refusal)) as (host, server):
        await until(lambda: server.received("GET"))
        for _ in range(5):
            skip_time(60)
            await host.call("mcp__s__echo")
        assert (len(server.received("GET")), story(host)) == (1, ["pending", "connected"])


def ends_early(on, body, **more):
    return Fault(on, status=200, headers={"content-type": "text/event-stream"}, body=body, **more)


async def test_resumed_streams_that_carry_nothing_are_given_up(clock):
    async with remote(Fault("GET", status=405), ends_early("tools/call", "id: a\n\n")) as (host, server):
        await until(lambda: server.received("GET"))
        server.add(ends_early("GET", "id: b\n\n", times=0))

        async def call():
            with pytest.raises(mcpledger.OutcomeUnknown):
                await host.call("mcp__s__echo")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            await until(lambda: events(host, "call-ended"), skipping=0.5)
        assert len(events(host, "call-resumed")) == 8


async def test_a_stream_that_ends_early_fails_its_call_now():
    async with remote(ends_early("tools/call", ": thinking\n\n", run=True)) as (host, _):
        with pytest.raises(mcpledger.OutcomeUnknown, match="ended without an answer"):
            await host.call("mcp__s__count")
        assert (await host.call("mcp__s__count")).text == "2"


async def test_a_stream_with_an_event_id_is_resumed_after_its_retry():
    async with remote(Fault("GET", status=405)) as (host, server):
        await until(lambda: server.received("GET"))
        call_id = server.received("tools/list")[-1]["id"] + 1
        server.add(
            ends_early("tools/call", "id: e7\nretry: 120\ndata:\n\n"),
            ends_early("GET", f"data: {RESULT % call_id}\n\n"),
        )
        assert (await host.call("mcp__s__echo")).text == "resumed"
        [post], resumed = server.received("tools/call"), server.received("GET")[-1]
    assert resumed["headers"]["last-event-id"] == "e7"
    assert resumed["time"] - post["time"] >= 0.119


async def test_a_404_on_resuming_is_no_proof_that_the_call_did_not_run():
    async with remote(Fault("GET", status=405)) as (host, server):
        await until(lambda: server.received("GET"))
        server.add(ends_early("tools/call", "id: e7\nretry: 1\n\n", run=True, expire=True))
        with pytest.raises(mcpledger.OutcomeUnknown):
            await host.call("mcp__s__count")
        assert (await host.call("mcp__s__count")).text == "2"


@pytest.mark.parametrize(("listed", "runs"), [([], 1), (["count"], 2)])
@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_dropped_call_runs_again_only_by_opt_in(era, listed, runs):
    drop = Fault("tools/call", times=0, run=True, drop=True)
    async with remote(drop, era=era, entry={"idempotentTools": listed}) as (host, server):
        with pytest.raises(mcpledger.OutcomeUnknown):
            await host.call("mcp__s__count")
        assert server.runs("count") == runs


async def test_an_ordinary_error_is_never_retried():
    invalid = Fault("tools/call", run=True, error={"code": -32602, "message": "Invalid params"})
    async with remote(invalid, entry={"idempotentTools": ["count"]}) as (host, server):
        with pytest.raises(mcpledger.ServerError):
            await host.call("mcp__s__count")
        assert server.runs("count") == 1


async def test_a_307_within_the_origin_is_followed_with_its_body():
    async with remote(Fault("tools/call", status=307, headers={"location": "/mcp/"})) as (host, server):
        assert (await host.call("mcp__s__echo", {"text": "kept"})).text == "kept"
        assert [sent["headers"][":path"] for sent in server.received("tools/call")] == ["/mcp", "/mcp/"]


@pytest.mark.parametrize("status", [301, 307])
async def test_headers_never_follow_a_redirect_elsewhere(status):
    with FaultyServer(transport="http") as other:
        url = other.entry["url"]
        moved = [
            Fault(on, times=0, status=status, headers={"location": f"{url}?key=1"})
            for on in ("server/discover", "initialize")
        ]
        async with remote(*moved, entry={"headers": {"X-Key": "0123456789"}}) as (host, _):
            assert host.status()["s"].reason.endswith(f"configure {url}")
        assert other.received() == []


async def test_a_redirect_loop_ends():
    async with remote(Fault("tools/call", times=0, status=308, headers={"location": "/mcp"})) as (host, _):
        with pytest.raises(mcpledger.ServerUnavailable, match="limit of 5 redirects"):
            await host.call("mcp__s__echo")


async def test_one_503_fails_one_call():
    async with remote(Fault("tools/call", skip=2, status=503)) as (host, server):
        failures = []

        async def call():
            try:
                await host.call("mcp__s__count")
            except mcpledger.OutcomeUnknown as error:
                failures.append(str(error))

        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(call)
        assert (failures, server.runs("count")) == (["s: count: HTTP 503"], 5)
        assert story(host) == ["pending", "connected"]


async def test_a_first_connect_outlasts_a_few_5xx():
    busy = [Fault(on, times=2, status=503) for on in ("server/discover", "initialize")]
    async with remote(*busy, host={"limits": {"first_backoff_ms": 5}}) as (host, _):
        assert story(host) == ["pending"] * 3 + ["connected"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (
            {
                "status": 200,
                "headers": {"content-type": "text/html"},
                "body": "<h1>Sign in to the Wi-Fi</h1>",
            },
            "Wi-Fi",
        ),
        ({"status": 200, "body": ""}, "no answer"),
        ({"status": 200, "body": RESULT % 999}, "no answer"),
        ({"status": 202}, "no answer"),
        ({"status": 408}, "HTTP 408"),
        ({"status": 200, "headers": {"content-encoding": "gzip, gzip"}, "body": "x"}, "compressed"),
        ({"status": 502, "body": '{"error":{"code":502,"message":"upstream"}}'}, "HTTP 502"),
        ({"send": ['data: {"jsonrpc":"2.0","id":$ID,"res\\c'], "drop": True}, "broke"),
    ],
    ids=["captive portal", "empty", "another's id", "202", "408", "gzip twice", "gateway", "cut"],
)
async def test_an_http_answer_that_is_no_answer_is_an_unknown_outcome(answer, cause):
    async with remote(NO_STREAM, Fault("tools/call", **answer)) as (host, _):
        with pytest.raises(mcpledger.OutcomeUnknown, match=cause):
            await host.call("mcp__s__echo", timeout=20)
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_429_is_a_refusal_that_keeps_the_session():
    async with remote(Fault("tools/call", status=429, body="slow down")) as (host, _):
        with pytest.raises(mcpledger.ServerUnavailable, match="HTTP 429: slow down"):
            await host.call("mcp__s__count")
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_stream_that_stays_open_after_its_answer_does_not_hold_the_call():
    async with remote(Fault("tools/call", send=[RESULT % "$ID"], silent=True)) as (host, _):
        assert (await host.call("mcp__s__echo", timeout=20)).text == "resumed"


@pytest.mark.parametrize(
    "huge", [{"result": {"x": "x" * 200_000}}, {"send": ["x" * 50_000 + "\\c"], "repeat": 50, "silent": True}]
)
async def test_an_oversize_http_answer_fails_its_call_alone(huge):
    async with remote(Fault("tools/call", **huge), host={"limits": {"message_bytes_max": 100_000}}) as (
        host,
        _,
    ):
        with pytest.raises(mcpledger.ServerError, match="over the limit"):
            await host.call("mcp__s__echo")
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_large_answer_arrives_whole_and_leaves_its_connection_usable():
    text = "".join(f"{number} é\n" for number in range(300_000))
    async with remote() as (host, _):
        assert (await host.call("mcp__s__echo", {"text": text})).text == text
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_header_mismatch_lists_the_tools_again_and_resends_once():
    mismatch = Fault("tools/call", status=400, error={"code": -32020, "message": "Header mismatch"})
    async with remote(mismatch, era="modern") as (host, server):
        assert (await host.call("mcp__s__count")).text == "1"
        assert [sent["method"] for sent in server.received()][-3:] == [
            "tools/call",
            "tools/list",
            "tools/call",
        ]


async def test_a_server_redeployed_with_another_protocol_version_is_negotiated_again():
    async with remote(era="both") as (host, server):
        no_session = {"status": 400, "error": {"code": -32000, "message": "No valid session ID provided"}}
        server.add(Fault("tools/call", **no_session), Fault("server/discover", times=0, **no_session))
        assert (await host.call("mcp__s__count")).text == "1"
        assert [event.revision for event in events(host, "connected")] == ["2026-07-28", "2025-11-25"]


async def test_a_server_that_dies_in_a_resumable_stream_is_not_waited_for(clock):
    async def call():
        with pytest.raises(mcpledger.OutcomeUnknown, match="refused"):
            await host.call("mcp__s__echo", progress=lambda _: server.stop())

    working = '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":$ID}}'
    primed = Fault("tools/call", send=["id: 1\n\n\\c", working], silent=True)
    async with remote(NO_STREAM, primed) as (host, server), trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await until(lambda: events(host, "call-ended"), skipping=0.1)
    assert len(events(host, "call-resumed")) == 3


async def test_a_call_that_waits_behind_posts_max_is_logged_as_never_sent():
    limited = {"limits": {"posts_max": 1}}
    async with remote(Fault("tools/call", silent=True), host=limited) as (host, server):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(host.call, "mcp__s__echo")
            await until(lambda: server.received("tools/call"))
            with pytest.raises(mcpledger.ServerUnavailable, match="posts_max is 1"):
                await host.call("mcp__s__count", timeout=0.05)
            nursery.cancel_scope.cancel()
        await until(lambda: server.received("notifications/cancelled"))
        assert [event.outcome for event in events(host, "call-ended")] == ["not-sent", "unknown"]
        assert len(server.received("tools/call")) == 1
