"""Processes that a killed host leaves: found, reported, and ended without touching any other."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest

import mcpledger
from mcpledger.actors import processes
from mcpledger.host.leftovers import find_leftovers
from mcpledger.store.sqlite import SqliteLog
from tests.support import FaultyServer, events, is_running, until

HOST = """
import json, sys, trio, mcpledger
async def main():
    async with mcpledger.open_host(servers=json.loads(sys.argv[1]), log="log.db") as host:
        await host.wait_ready()
        print(host.run, flush=True)
        await trio.sleep(60)
trio.run(main)
"""
# Around a server that ends with its input.
SCRIPTS = {
    "tidy": 'exec "$@"',
    "orphan": 'sleep 60 & exec "$@"',
    "stubborn": 'trap "" TERM; "$@"; exec sleep 60',
}


@pytest.fixture
def victim(scratch):
    """A running host in another process, and a way to kill it together with its watchdogs."""
    with FaultyServer() as server:
        words = [server.entry["command"], *server.entry["args"]]
        servers = {
            name: {"command": "sh", "args": ["-c", text, "sh", *words]} for name, text in SCRIPTS.items()
        }
        command = [sys.executable, "-c", HOST, json.dumps(servers)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
            run = host.stdout.readline().strip()
            tree = psutil.Process(host.pid).children(recursive=True)

            async def kill():
                for process in tree:
                    if "mcpledger-watchdog" in process.cmdline():
                        process.kill()
                host.kill()
                host.wait()
                await until(lambda: not any(map(is_running, server.pids)))
                return sorted(process.pid for process in tree if is_running(process.pid))

            yield SimpleNamespace(run=run, kill=kill, log=scratch.project / "log.db")
            host.kill()
            for process in tree:
                with suppress(psutil.Error):
                    process.kill()


def markers(path):
    with closing(SqliteLog(path)) as log:
        return log.presence.announced()


async def test_the_next_run_reports_them_and_can_end_them(victim):
    assert find_leftovers(victim.log) == []
    pids = await victim.kill()
    async with mcpledger.open_host(servers={}, log=victim.log) as brief:
        pass
    found = events(brief, "leftover-found")
    assert sorted((event.server, event.left_by) for event in found) == [
        ("orphan", victim.run),
        ("stubborn", victim.run),
    ]
    assert sorted(pid for event in found for pid in event.pids) == pids
    async with mcpledger.open_host(servers={}, log=victim.log, limits={"stop_grace_ms": 300}) as host:
        listed = await host.components.leftovers.find()
        assert all(map(is_running, pids))
        assert await host.components.leftovers.end() == listed
        assert not any(map(is_running, pids))
        steps = {event.server: event.step for event in events(host, "leftover-ended")}
        assert steps == {"orphan": "term", "stubborn": "kill"}
    assert markers(victim.log) == []


async def test_commands_warn_of_them_list_them_and_end_them(victim, cli):
    # A running host is known by its process too, should its lock be lost.
    marker = victim.log.with_name("log.db-live") / f"{victim.run}.run"
    marker.unlink()
    marker.touch()
    assert find_leftovers(victim.log) == []
    pids = await victim.kill()
    assert "left orphan, stubborn running" in cli("list", "--log", "log.db").stderr
    assert cli("leftovers", "--log", "log.db", status=1).stdout.count(" running ") == 2
    ended = json.loads(cli("leftovers", "--end", "--json", "--log", "log.db").stdout)
    assert ended[0].keys() == {"server", "state", "pids", "started", "run", "command"}
    assert sorted(pid for item in ended if item["state"] == "ended" for pid in item["pids"]) == pids
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("has_leader", [True, False])
def test_a_pid_that_was_given_out_again_is_left_alone(has_leader):
    """Without a leader this is any daemon, which forks and lets its session's first process exit."""
    script = "echo $$; exec sleep 60" if has_leader else "sleep 60 & echo $!"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as leader:
        member, started = psutil.Process(int(leader.stdout.readline())), processes.start_time(leader.pid)
        try:
            if not has_leader:
                leader.wait()
            assert processes.survivors(leader.pid, started, started + 10) == [member.pid]
            assert processes.survivors(leader.pid, started - 100, started - 10) == []
            assert processes.survivors(leader.pid, 0.0, started + 10) == []
        finally:
            member.kill()


def test_this_processs_own_group_is_never_a_leftover():
    group = os.getpgid(0)
    assert processes.survivors(group, processes.start_time(group) or 1.0, 2**40) == []


async def test_a_marker_without_records_is_kept_while_its_host_may_be_opening():
    async with mcpledger.open_host(servers={}) as host:
        folder = host.log_path.with_name(f"{host.log_path.name}-live")
        for name in ("opening", "stale"):
            (folder / f"{name}.run").touch()
        os.utime(folder / "stale.run", (0, 0))
        assert await host.components.leftovers.find() == []
        assert markers(host.log_path) == sorted([host.run, "opening"])
