"""Faults of negotiation and of JSON-RPC."""

import pytest
import trio

import mcpledger
from tests.support import Fault, FaultyServer, events, hosting, reaches, skip_time, story, until

IMPATIENT = {"limits": {"probe_ms": 20}}


async def test_a_server_that_dies_of_the_probe_is_started_again_and_remembered():
    with FaultyServer(Fault("server/discover", times=0, exit=1)) as server:
        for _ in range(2):
            async with mcpledger.open_host(servers={"s": server.entry}) as host:
                await host.wait_ready()
                assert story(host) == ["pending", "connected"]
        assert (len(server.pids), len(server.received("server/discover"))) == (3, 1)


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_silent_probe_costs_two_seconds_and_is_not_remembered(clock, transport):
    ignores = Fault("server/discover", stderr="validation error\n" * 400, silent=True)
    async with hosting(ignores, transport=transport, ready=False) as (host, server):
        await until(lambda: server.received("server/discover"))
        skip_time(2)
        await host.wait_ready(10)
        assert (host.status()["s"].state, events(host, "revision-learned")) == ("connected", [])


async def test_a_late_refusal_of_the_probe_does_no_harm():
    async with hosting(Fault("server/discover", delay=0.1), host=IMPATIENT) as (host, _):
        assert (host.status()["s"].revision, len(events(host, "fell-back"))) == ("2025-11-25", 1)


async def test_a_slow_modern_server_is_still_recognised():
    async with hosting(Fault("start", delay=0.2), era="modern", host={"limits": {"probe_ms": 150}}) as (
        host,
        server,
    ):
        assert (len(server.received("initialize")), host.status()["s"].revision) == (1, "2026-07-28")
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_slow_server_of_both_protocol_versions_is_given_more_time_from_then_on():
    async with hosting(
        Fault("start", times=0, delay=0.4), era="both", host={"limits": {"probe_ms": 300}}
    ) as (host, _):
        await host.reconnect("s")
        assert [event.revision for event in events(host, "connected")] == ["2025-11-25", "2026-07-28"]


async def test_a_remembered_revision_is_dropped_when_it_fails():
    async with hosting(Fault("server/discover", error={"code": -32601, "message": "no"}), era="both") as (
        host,
        server,
    ):
        server.add(Fault("initialize", times=0, error={"code": -32601, "message": "no"}))
        await host.reconnect("s")
        assert [event.revision for event in events(host, "revision-learned")] == [
            "2025-11-25",
            "",
            "2026-07-28",
        ]


@pytest.mark.parametrize(
    ("refusal", "revision"),
    [
        (
            {
                "status": 400,
                "error": {
                    "code": -32000,
                    "message": "Unsupported version: 2026-07-28 (supported: 2025-06-18, 2025-03-26)",
                },
            },
            "2025-06-18",
        ),
        ({"status": 400, "body": "unsupported"}, "2025-11-25"),
        ({"status": 500, "body": "NullPointerException"}, "2025-11-25"),
        ({"error": {"code": -32022, "message": "no", "data": {"supported": ["2024-11-05"]}}}, "2024-11-05"),
        ({"result": {}}, "2025-11-25"),
    ],
)
async def test_any_refusal_of_the_probe_leads_to_the_handshake(refusal, revision):
    async with hosting(Fault("server/discover", **refusal), transport="http") as (host, server):
        await host.call("mcp__s__echo")
        assert server.received("tools/call")[0]["headers"]["mcp-protocol-version"] == revision


@pytest.mark.parametrize(("refusals", "state"), [(3, "connected"), (0, "failed")])
async def test_the_downgrade_is_bounded(refusals, state):
    refuse = Fault(
        "initialize", times=refusals, error={"code": -32602, "message": "Unsupported protocol version"}
    )
    async with hosting(refuse) as (host, server):
        asked = [sent["params"]["protocolVersion"] for sent in server.received("initialize")]
        assert (asked, host.status()["s"].state) == (
            ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"],
            state,
        )


@pytest.mark.parametrize(
    "answer",
    [
        Fault("initialize", result={"protocolVersion": "2031-01-01", "capabilities": {}}),
        Fault(
            "server/discover", error={"code": -32022, "message": "no", "data": {"supported": ["2031-01-01"]}}
        ),
    ],
)
async def test_a_server_from_the_future_is_refused_by_name(answer):
    async with hosting(answer) as (host, _):
        assert "no protocol revision in common: it speaks 2031-01-01" in host.status()["s"].reason
        assert events(host, "failed")[0].gate == "negotiation"


async def test_ids_are_small_and_never_reused():
    async with hosting(transport="http") as (host, server):
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(host.call, "mcp__s__echo")
        ids = [sent["id"] for sent in server.received() if "id" in sent]
    assert len(set(ids)) == len(ids) == 23
    assert all(type(number) is int and 0 < number < 30 for number in ids)


async def test_late_replies_and_progress_are_logged_and_ignored():
    late = [
        '{"id":$ID,"error":{"code":0,"message":"Request cancelled"}}',
        '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":$ID,"progress":1}}',
        '{"jsonrpc":"2.0","id":9999,"result":{}}',
    ]
    async with hosting(Fault("tools/call", delay=0.2, send=late, silent=True)) as (host, _):
        with trio.move_on_after(0.05):
            await host.call("mcp__s__echo")
        await until(lambda: len(events(host, "ignored")) == 3)
        assert events(host, "ignored")[0].reason == "a late reply to request 5: Request cancelled (error 0)"
        assert story(host) == ["pending", "connected"]


@pytest.mark.parametrize("code", [-32601, -32600, -32603, None])
async def test_a_server_that_cannot_ping_is_not_restarted(clock, code):
    ping = Fault(
        "ping", times=0, **({"error": {"code": code, "message": "no"}} if code else {"silent": True})
    )
    async with hosting(ping, Fault("tools/call", silent=True)) as (host, _):
        with pytest.raises(mcpledger.CallTimeout):
            await host.call("mcp__s__echo", timeout=0.02)
        for _ in range(3):
            await host.call("mcp__s__echo") if code else await trio.sleep(0.2)
            skip_time(15)
        assert len(events(host, "probed")) == (1 if code else 2)
        assert story(host) == ["pending", "connected"]


async def test_only_what_is_declared_is_listed():
    async with hosting(capabilities={"resources": {}, "tools": None}) as (host, server):
        assert (host.status()["s"].state, host.status()["s"].reason) == ("connected", "")
        assert {sent["method"] for sent in server.received()[3:]} == {
            "resources/list",
            "resources/templates/list",
        }
        assert [
            (event.kind, event.listing["pages"] if event.listing else [])
            for event in events(host, "listed", "list-failed")
        ] == [("resources", []), ("templates", [])]


async def test_progress_extends_the_idle_limit_but_not_the_total(clock):
    async with hosting(entry={"idleTimeout": 5_000, "timeout": 3_000_000}) as (host, server):
        steady = {"seconds": 1.5, "step": 0.05}
        await host.call("mcp__s__sleep", steady, progress=lambda _: skip_time(0.5))
        assert events(host, "call-ended")[0].duration_ms > 15_000
        with pytest.raises(mcpledger.CallTimeout, match="no answer within 3 s"):
            await host.call("mcp__s__sleep", steady, timeout=3, progress=lambda _: skip_time(0.5))
        await until(lambda: server.received("notifications/cancelled"))


async def test_silence_ends_a_call_at_the_idle_limit(clock):
    async def call():
        with pytest.raises(mcpledger.CallTimeout, match="no progress for 1800 s"):
            await host.call("mcp__s__echo")

    async with hosting(Fault("tools/call", silent=True)) as (host, server), trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await until(lambda: server.received("tools/call"))
        skip_time(1_800)


async def test_deadlines_stand_still_while_a_person_answers(clock):
    form = '{"jsonrpc":"2.0","id":"q","method":"elicitation/create","params":{"message":"Sure?"}}'

    async def ponder(_request):
        skip_time(3_600)
        await trio.sleep(0.05)
        return {}

    async with hosting(
        Fault(
            "tools/call",
            send=[
                form,
            ],
            skip=0,
            silent=True,
        ),
        host={"elicit": ponder},
    ) as (host, server):
        server.add(Fault("response", send=['{"jsonrpc":"2.0","id":5,"result":{"content":[]}}']))
        await host.call("mcp__s__echo", timeout=20)
        assert server.received("response")[0]["result"]["action"] == "accept"


async def test_a_servers_own_requests_are_answered_or_refused_whatever_their_ids():
    asks = [
        f'{{"jsonrpc":"2.0","id":{id_},"method":"{method}"}}'
        for id_, method in (("$ID", "ping"), ('"a"', "roots/list"), (0, "sampling/createMessage"))
    ]
    async with hosting(Fault("tools/call", send=asks), host={"roots": ["."]}) as (host, server):
        assert (await host.call("mcp__s__count")).text == "1"
        await until(lambda: len(server.received("response")) == 3)
        answers = {sent["id"]: sent.get("result", sent.get("error")) for sent in server.received("response")}
    assert (answers[5], answers[0]["code"]) == ({}, -32601)
    assert answers["a"]["roots"][0]["uri"].endswith("/project")


async def test_input_required_rounds_echo_the_state_and_are_bounded():
    again = {
        "resultType": "input_required",
        "requestState": "opaque",
        "inputRequests": {"r": {"method": "roots/list"}},
    }
    async with hosting(Fault("tools/call", result=again), era="modern", host={"roots": ["."]}) as (
        host,
        server,
    ):
        assert (await host.call("mcp__s__count")).text == "1"
        first, second = server.received("tools/call")
        assert (second["params"]["requestState"], list(second["params"]["inputResponses"])) == (
            "opaque",
            ["r"],
        )
        assert first["id"] != second["id"]
        server.add(Fault("tools/call", times=0, result=again))
        with pytest.raises(mcpledger.ServerError, match="limit of 32"):
            await host.call("mcp__s__count")
    assert b"opaque" not in host.log_path.read_bytes()


async def test_input_that_the_host_cannot_give_fails_the_call_by_name():
    asks = {"resultType": "input_required", "inputRequests": {"q": {"method": "elicitation/create"}}}
    async with hosting(Fault("tools/call", result=asks), era="modern") as (host, _):
        with pytest.raises(mcpledger.ServerError, match="asked for elicitation/create"):
            await host.call("mcp__s__count")
        await reaches(host, "connected")


@pytest.mark.parametrize("code", [-32020, -32022])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_tools_own_use_of_a_reserved_code_does_not_run_it_twice(transport, code):
    declined = Fault("tools/call", run=True, error={"code": code, "message": "card declined"})
    async with hosting(declined, transport=transport, era="both") as (host, server):
        with pytest.raises(mcpledger.ServerError, match="card declined"):
            await host.call("mcp__s__count")
        assert (server.runs("count"), story(host)) == (1, ["pending", "connected"])


async def test_a_value_in_the_entry_that_is_a_word_of_the_protocol_is_no_secret():
    entry = {"env": {"API_VERSION": "2025-11-25", "FOLDER": "resources"}}
    async with hosting(entry=entry, capabilities={"resources": {}}) as (host, _):
        [connected] = events(host, "connected")
        assert (connected.revision, connected.capabilities) == ("2025-11-25", ("resources",))


async def test_a_refused_handshake_is_reported_though_the_probe_is_still_unanswered():
    refusal = Fault("initialize", error={"code": -32603, "message": "DATABASE_URL is not set"})
    async with hosting(Fault("server/discover", silent=True), refusal, host=IMPATIENT) as (host, _):
        assert "DATABASE_URL is not set" in host.status()["s"].reason


async def test_a_flood_of_pings_and_stray_replies_is_rationed():
    unasked = ['{"jsonrpc":"2.0","id":"p","method":"ping"}', '{"jsonrpc":"2.0","id":9999,"result":{}}']
    async with hosting(Fault("tools/call", send=unasked, repeat=3_000)) as (host, _):
        assert (await host.call("mcp__s__count")).text == "1"
    assert events(host)[-1].seq < 600


async def test_a_parse_error_with_no_id_ends_the_only_call_in_flight():
    unread = '{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"Parse error"}}'
    async with hosting(Fault("tools/call", send=[unread], silent=True)) as (host, _):
        with pytest.raises(mcpledger.OutcomeUnknown, match="could not read a request: Parse error"):
            await host.call("mcp__s__echo", timeout=20)
