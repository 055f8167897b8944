"""Faults that a host brings into the program around it."""

import signal
import socket
import sys

import pytest
import trio

import mcpledger
from mcpledger.actors.machine import calls
from tests.support import Fault, FaultyServer, events, hosting, is_running, story, until


async def test_hosts_close_in_any_order_and_from_any_task():
    with FaultyServer() as server:
        first, second = (mcpledger.open_host(servers={"s": server.entry}, allow=["mcp__s"]) for _ in range(2))
        a, b = await first.__aenter__(), await second.__aenter__()
        await a.call("mcp__s__echo")
        await first.__aexit__(None, None, None)
        assert (await b.call("mcp__s__echo", {"text": "still here"})).text == "still here"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(second.__aexit__, None, None, None)
        assert [is_running(pid) for pid in server.pids] == [False, False]
        with pytest.raises(mcpledger.ServerUnavailable, match="the host is closed"):
            await b.call("mcp__s__echo")


async def test_an_exception_or_a_cancellation_leaves_the_block_as_it_is():
    with pytest.raises(KeyError):
        async with hosting() as (host, server):
            pids = server.pids
            raise KeyError("mine")
    with trio.CancelScope() as scope:
        async with hosting() as (host, server):
            pids += server.pids
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert ([is_running(pid) for pid in pids], story(host)[-1]) == ([False, False], "closed")


async def test_closing_ends_the_calls_of_other_tasks():
    async def call():
        with pytest.raises(mcpledger.OutcomeUnknown, match="the host closed"):
            await host.call("mcp__s__echo")

    async with trio.open_nursery() as nursery, hosting(Fault("tools/call", silent=True)) as (host, server):
        nursery.start_soon(call)
        await until(lambda: server.received("tools/call"))


async def test_the_real_error_reaches_the_caller():
    with (
        socket.socket() as unused,
        FaultyServer(Fault("server/discover", status=401), transport="http") as guarded,
    ):
        unused.bind(("127.0.0.1", 0))
        closed = {"type": "http", "url": f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"}
        servers = {
            "closed": closed,
            "guarded": guarded.entry | {"headers": {"Authorization": "Bearer stale"}},
        }
        async with mcpledger.open_host(servers=servers, limits={"first_backoff_ms": 1}) as host:
            with pytest.raises(mcpledger.ServerUnavailable, match=r"closed: .*connection refused") as raised:
                await host.call("mcp__closed__echo")
            assert raised.value.server == "closed"
            with pytest.raises(mcpledger.ServerUnavailable, match=r"guarded: .*HTTP 401"):
                await host.call("mcp__guarded__echo")


@pytest.mark.parametrize("required", [False, True])
async def test_one_servers_failure_is_its_own_unless_it_is_required(required):
    with FaultyServer() as good:
        servers = {"bad": {"command": "no-such-program", "required": required}, "good": good.entry, "junk": 7}
        async with mcpledger.open_host(servers=servers, allow=["mcp__good"]) as host:
            if required:
                with pytest.raises(mcpledger.ServerUnavailable, match="bad: it is required, but failed"):
                    await host.wait_ready()
            else:
                await host.wait_ready()
            assert (await host.call("mcp__good__count")).text == "1"
            assert [status.state for status in host.status().values()] == ["failed", "connected", "invalid"]


@pytest.mark.provokes_bug
@pytest.mark.unreplayable
async def test_a_bug_in_the_machine_fails_one_server_and_is_logged(monkeypatch):
    real = calls.replied
    monkeypatch.setattr(
        calls, "replied", lambda m, *rest: 1 / 0 if m.spec.prefix == "mcp__a__" else real(m, *rest)
    )
    with FaultyServer() as server:
        async with mcpledger.open_host(servers=dict.fromkeys("ab", server.entry), ask=lambda _: True) as host:
            with pytest.raises(mcpledger.OutcomeUnknown, match="ZeroDivisionError"):
                await host.call("mcp__a__echo")
            assert (await host.call("mcp__b__echo")).text == "echo"
            assert (events(host, "faulted")[0].server, host.status()["a"].state) == ("a", "failed")
            monkeypatch.setattr(calls, "replied", real)
            await host.reconnect("a")
            assert (await host.call("mcp__a__echo")).text == "echo"


@pytest.mark.parametrize("callback", [lambda _: 1 / 0, sys.exit])
async def test_a_progress_callback_that_raises_does_not_cost_the_call(callback):
    async with hosting() as (host, _):
        result = await host.call("mcp__s__sleep", {"seconds": 0.01, "step": 0.01}, progress=callback)
        assert result.text == "sleep"


async def test_half_a_character_in_the_arguments_is_refused():
    async with hosting() as (host, _):
        with pytest.raises(mcpledger.ConfigError, match="text is not valid Unicode"):
            await host.call("mcp__s__echo", {"text": "a\ud83d"})


def test_ctrl_c_in_one_of_the_hosts_own_tasks_reaches_the_embedder():
    async def main():
        async with hosting() as (host, server):
            pids.extend(server.pids)
            interrupt = lambda _: signal.raise_signal(signal.SIGINT)  # noqa: E731
            await host.call("mcp__s__sleep", {"seconds": 20, "step": 0.5}, progress=interrupt)

    pids = []
    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert not is_running(pids[0])
