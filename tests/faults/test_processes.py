"""Faults of stdio servers and their processes."""

import json
import os
import shlex
import signal
import sys

import pytest
import trio

import mcpledger
from tests.support import Fault, FaultyServer, events, hosting, is_running, reaches, skip_time, story, until

RESULT = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"%s"}]}}'
QUICK_STOP = {"limits": {"stop_grace_ms": 100}}


def launched_beside(server, companion):
    """An entry whose shell starts another program and then becomes the server."""
    command = shlex.join([server.entry["command"], *server.entry["args"]])
    return {"s": {"command": "sh", "args": ["-c", f"{companion} & exec {command}"]}}


async def test_noise_on_stdout_is_sampled_and_skipped():
    noise = ["Server v1 listening", "[1, 2]", '{"level":"info"}', "42", ""]
    async with hosting(Fault("start", send=noise, repeat=2_000)) as (host, _):
        assert (await host.call("mcp__s__count")).text == "1"
    sampled = events(host, "noise")
    assert sampled[0].text.startswith("Server v1 listening")
    assert sum(len(event.text) for event in sampled) < 64 * 1024


async def test_a_grandchild_that_ignores_everything_is_killed(scratch):
    stubborn = f"trap '' TERM; echo $$ > {scratch.home}/pid; while :; do sleep 0.05; done"
    with FaultyServer() as server:
        servers = launched_beside(server, f"sh -c {shlex.quote(stubborn)}")
        async with mcpledger.open_host(servers=servers, **QUICK_STOP) as host:
            await host.wait_ready()
            pid = int(
                await until(lambda: (scratch.home / "pid").exists() and (scratch.home / "pid").read_text())
            )
    assert not is_running(pid)
    assert events(host, "process-ended")[0].step == "kill"


@pytest.mark.parametrize(("fault", "step"), [((), "stdin"), ((Fault("start", delay=60),), "term")])
async def test_the_log_says_which_step_ended_the_process(fault, step):
    async with hosting(*fault, ready=not fault, host=QUICK_STOP if fault else {}) as (host, server):
        [pid] = await until(lambda: server.pids)
    assert not is_running(pid)
    assert events(host, "process-ended")[0].step == step


@pytest.mark.parametrize("line", ["x" * 1023 + "\n", "x" * 1024])
async def test_stderr_is_drained_and_rate_limited(line):
    async with hosting(Fault("tools/call", stderr=line, repeat=4_096)) as (host, _):
        assert (await host.call("mcp__s__count", timeout=30)).text == "1"
    assert 0 < sum(len(event.text) for event in events(host, "stderr")) < 64 * 1024


async def test_a_crash_on_start_is_explained():
    crash = Fault("start", times=0, stderr="Traceback\nKeyError: 'sk-live-0123456789'\n", exit=1)
    async with hosting(crash, entry={"env": {"API_KEY": "sk-live-0123456789"}}) as (host, _):
        status = host.status()["s"]
    [failed] = events(host, "failed")
    assert (status.state, failed.exit_code, failed.gate) == ("failed", 1, "negotiation")
    assert "exited with status 1" in status.reason
    assert "KeyError: '[secret:" in status.reason
    assert b"sk-live" not in host.log_path.read_bytes()


async def test_a_missing_command_names_the_path_and_is_not_retried(scratch):
    entry = {"command": "no-such-npx", "env": {"PATH": "/no/bin"}, "restart": True}
    async with mcpledger.open_host(servers={"s": entry}) as host:
        await host.wait_ready()
        assert host.status()["s"].reason == "command not found: no-such-npx (searched PATH /no/bin)"
    assert story(host) == ["pending", "failed"]


async def test_a_slow_start_is_visible_and_has_its_own_limit(clock):
    with FaultyServer(Fault("start", delay=600)) as slow:
        servers = {"patient": slow.entry | {"startupTimeout": 120_000}}
        async with mcpledger.open_host(servers=servers, **QUICK_STOP) as host:
            await until(lambda: events(host, "process-started"))
            skip_time(60)
            assert await host.wait_ready(timeout=0.05) == ["patient"]
            skip_time(60)
            assert await host.wait_ready() == []
            assert host.status()["patient"].reason == "no answer within the start-up limit of 120 s"


async def test_an_exit_in_mid_call_fails_the_call_at_once():
    async with hosting(Fault("tools/call", run=True, stderr="panic: index 3\n", exit=3)) as (host, _):
        with pytest.raises(mcpledger.OutcomeUnknown, match="exited with status 3; stderr: panic: index 3"):
            await host.call("mcp__s__count")
        assert (host.status()["s"].state, host.tools()) == ("failed", [])
        with pytest.raises(mcpledger.ServerUnavailable, match="failed"):
            await host.call("mcp__s__count")
        await host.reconnect("s")
        assert (await host.call("mcp__s__count")).text == "2"


async def test_restart_brings_it_back_within_a_budget(clock):
    async with hosting(Fault("tools/call:echo", times=0, exit=1), entry={"restart": True}) as (host, server):
        for _ in range(6):
            assert (await host.call("mcp__s__count")).is_error is False
            with pytest.raises(mcpledger.OutcomeUnknown):
                await host.call("mcp__s__echo")
        assert "gave up after 5 restarts" in host.status()["s"].reason
        assert (len(server.pids), server.runs("count")) == (6, 6)


async def test_invalid_utf8_costs_one_character():
    async with hosting(Fault("tools/call", send=["\udcff\udcfe", RESULT % "it\udc92s"], silent=True)) as (
        host,
        _,
    ):
        assert (await host.call("mcp__s__echo")).text == "it\ufffds"
        assert events(host, "noise")[0].text == "\ufffd\ufffd\n"


async def test_a_list_just_over_64_kib_is_read():
    async with hosting(tools=[{"name": "t", "description": "d" * 65_747, "inputSchema": {}}]) as (host, _):
        assert len(host.tools()[0].description) == 65_747


@pytest.mark.parametrize(
    "shape", [RESULT, '{"result":{"content":[{"type":"text","text":"%s"}]},"jsonrpc":"2.0","id":$ID}']
)
async def test_an_oversize_answer_fails_its_call_alone(shape):
    log = '{"jsonrpc":"2.0","method":"notifications/message","params":{"data":"before"}}\n'
    huge = Fault("tools/call", send=[log + shape % ("x" * 300_000)], silent=True)
    async with hosting(huge, host={"limits": {"message_bytes_max": 100_000}}) as (host, _):
        with pytest.raises(mcpledger.ServerError, match="over the limit of 100000 bytes"):
            await host.call("mcp__s__echo")
        assert events(host, "server-logged")[0].text == "before"
        assert (await host.call("mcp__s__count")).text == "1"


async def test_an_endless_line_ends_the_connection():
    endless = Fault("tools/call", send=["x" * 50_000 + "\\c"], repeat=100, silent=True)
    async with hosting(endless, host={"limits": {"message_bytes_max": 100_000}}) as (host, _):
        with pytest.raises(mcpledger.OutcomeUnknown, match="over the limit"):
            await host.call("mcp__s__echo")


async def test_a_stopped_process_is_noticed_after_a_timeout(clock):
    async with hosting(host=QUICK_STOP) as (host, server):
        os.kill(server.pids[0], signal.SIGSTOP)
        with pytest.raises(mcpledger.CallTimeout):
            await host.call("mcp__s__echo", timeout=0.01)
        await reaches(host, "failed", skipping=5)
        assert [probe.method for probe in events(host, "probed")] == ["ping", "tools/list"]
        assert "stopped answering" in host.status()["s"].reason


async def test_a_lone_surrogate_or_nan_does_not_cost_the_result():
    strange = (RESULT % "a\\ud83d").replace("]}", '],"structuredContent":{"x":NaN}}')
    async with hosting(Fault("tools/call", send=[strange], silent=True), host={"capture": "full"}) as (
        host,
        _,
    ):
        result = await host.call("mcp__s__echo")
    assert (result.text, json.dumps(result.structured_content)) == ("a\ufffd", '{"x": NaN}')


@pytest.mark.parametrize(
    "line",
    [
        "Loading model... " + RESULT % "ok",
        RESULT % "ok" + "\r",
        "\ufeff" + RESULT % "ok",
        "[" + RESULT % "ok" + "]",
        RESULT.replace("$ID", '"$ID"') % "ok",
        RESULT.replace("$ID", "$ID.0") % "ok",
        RESULT.replace('"jsonrpc":"2.0",', '"error":null,') % "ok",
    ],
    ids=["glued to a print", "CRLF", "BOM", "batch", "id as text", "id as float", "no version"],
)
async def test_a_loosely_written_answer_is_still_an_answer(line):
    async with hosting(Fault("tools/call", send=[line], silent=True)) as (host, _):
        assert (await host.call("mcp__s__echo", timeout=20)).text == "ok"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"te', "not valid JSON"),
        ('{"jsonrpc":"2.0","id":$ID}', "not an object"),
        ('{"jsonrpc":"2.0","id":$ID,"result":"done"}', "not an object"),
        ('{"jsonrpc":"2.0","id":$ID,"result":{"content":"text"}}', "not a list"),
        ('{"jsonrpc":"2.0","id":$ID,"error":"plain words"}', "plain words"),
        ('{"jsonrpc":"2.0","id":$ID,"result":{"resultType":"task"}}', "does not know"),
        ('{"jsonrpc":"2.0","id":$ID,"result":{"x":' + "[" * 300 + "]" * 300 + "}}", "limit of 200"),
        ('{"jsonrpc":"2.0","id":$ID,"result":{"x":' + "[" * 99_000 + "]" * 99_000 + "}}", "limit of 200"),
    ],
    ids=["cut", "empty", "text", "content", "error", "type", "deep", "deeper"],
)
async def test_a_malformed_answer_fails_its_call_at_once_and_alone(line, cause):
    async with hosting(Fault("tools/call", send=[line], silent=True)) as (host, _):
        with pytest.raises(mcpledger.ServerError, match=cause):
            await host.call("mcp__s__echo", timeout=20)
        assert (await host.call("mcp__s__count")).text == "1"


async def test_an_answer_just_before_the_exit_arrives_even_without_its_newline():
    async with hosting(Fault("tools/call", send=[RESULT % "last" + "\\c"], exit=0)) as (host, _):
        assert (await host.call("mcp__s__echo")).text == "last"
        await reaches(host, "failed")


async def test_a_process_that_closes_its_output_but_lives_on_is_ended():
    async with hosting(Fault("tools/call", drop=True), host=QUICK_STOP) as (host, server):
        with pytest.raises(mcpledger.OutcomeUnknown, match="closed its pipes"):
            await host.call("mcp__s__echo")
        await until(lambda: not is_running(server.pids[0]))


async def test_an_exit_is_noticed_though_a_grandchild_holds_the_pipes():
    with FaultyServer(Fault("tools/call", exit=9)) as server:
        servers = launched_beside(server, "sleep 600")
        async with mcpledger.open_host(servers=servers, allow=["mcp__s"]) as host:
            with pytest.raises(mcpledger.OutcomeUnknown, match="status 9"):
                await host.call("mcp__s__echo", timeout=20)
    assert events(host, "process-ended")[0].step == "term"


async def test_a_killed_process_is_reported_with_its_signal():
    async with hosting() as (host, server):
        os.kill(server.pids[0], signal.SIGKILL)
        await reaches(host, "failed")
        assert host.status()["s"].reason == "the process was killed by SIGKILL"


async def test_a_server_that_stops_reading_blocks_nobody_else():
    with FaultyServer() as deaf, FaultyServer() as well:
        servers = {"deaf": deaf.entry, "well": well.entry}
        async with mcpledger.open_host(
            servers=servers, allow=["mcp__deaf", "mcp__well"], **QUICK_STOP
        ) as host:
            await host.wait_ready()
            os.kill(deaf.pids[0], signal.SIGSTOP)
            with pytest.raises(mcpledger.CallTimeout):
                await host.call("mcp__deaf__echo", {"text": "x" * 2_000_000}, timeout=0.1)
            assert len((await host.call("mcp__well__echo", {"text": "x" * 2_000_000})).text) == 2_000_000
        assert not is_running(deaf.pids[0])


async def test_servers_that_hang_on_start_do_not_keep_the_others_waiting(clock):
    hung = {"command": "sleep", "args": ["600"], "startupTimeout": 3_600_000}
    with FaultyServer() as well:
        options = {"limits": {"local_starts_max": 1, "stop_grace_ms": 10}}
        async with mcpledger.open_host(servers={"a": hung, "b": hung, "well": well.entry}, **options) as host:
            await until(lambda: events(host, "process-started"))
            assert well.pids == []
            await until(lambda: well.pids, skipping=0.2)
            await reaches(host, "connected", "well")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "./notes.txt"}, "not an executable file"),
        ({"command": "./script"}, "Exec format error"),
        ({"command": "npx -y server"}, "arguments belong in `args`"),
        ({"command": sys.executable, "cwd": "gone"}, "is not a folder"),
    ],
)
async def test_a_command_that_cannot_run_says_why(scratch, entry, cause):
    (scratch.project / "notes.txt").touch()
    (scratch.project / "script").write_text("no shebang\0")
    (scratch.project / "script").chmod(0o755)
    async with mcpledger.open_host(servers={"s": entry}) as host:
        await host.wait_ready()
        assert cause in host.status()["s"].reason


async def test_a_secret_split_between_two_writes_stays_out_of_the_log():
    halves = Fault("tools/call", stderr="token hunter2-hun"), Fault("tools/call", stderr="ter2-tail\n")
    async with hosting(*halves, entry={"env": {"TOKEN": "hunter2-hunter2-tail"}}) as (host, _):
        await host.call("mcp__s__echo")
        await until(lambda: events(host, "stderr"))
        await host.call("mcp__s__echo")
    assert "".join(event.text for event in events(host, "stderr")).startswith("token [secret:")
    assert b"hunter2" not in host.log_path.read_bytes()


async def test_calls_past_the_limit_are_refused_at_once():
    async with hosting(Fault("tools/call", times=2, silent=True), host={"limits": {"calls_max": 2}}) as (
        host,
        server,
    ):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(host.call, "mcp__s__echo")
            await until(lambda: len(server.received("tools/call")) == 2)
            with pytest.raises(mcpledger.ServerUnavailable, match="limit of 2 calls"):
                await host.call("mcp__s__echo")
            nursery.cancel_scope.cancel()
        assert (await host.call("mcp__s__count")).text == "1"


async def test_a_server_that_prints_what_it_receives_is_not_answered_by_its_own_echo():
    ping = '{"jsonrpc":"2.0","id":$ID,"method":"ping"}'
    echoes = [
        'received: {"jsonrpc":"2.0","id":$ID,"method":"tools/call","params":{"result":1}}',
        '{"jsonrpc":"2.0","id":$ID,"method":"tools/call"}',
        ping,
        'received: {"jsonrpc":"2.0","id":$ID,"result":{}}',
    ]
    async with hosting(Fault("tools/call", send=echoes)) as (host, server):
        assert (await host.call("mcp__s__count")).text == "1"
        assert [sent["result"] for sent in await until(lambda: server.received("response"))] == [{}]
