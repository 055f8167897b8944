"""Servers end with their host's process, however that ends."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.loops.hosts import wait_until
from tests.support import hosting, is_running

# The server never answers, ignores SIGTERM and the end of its input, and has a child that does the same.
PROGRAM = """
import os, signal, time, mcpledger.sync
entry = {"command": "sh", "args": ["-c", 'trap "" TERM; sleep 100 & echo $$ $! > pids; wait']}
with mcpledger.sync.open_host(servers={"s": entry}) as host:
    next(event for event in host.events() if event.type == "process-started")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if os.fork():
        print("ready", flush=True)
    time.sleep(100)
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_busy_server_ends_with_its_host_even_if_a_forked_worker_lives_on(scratch, ending):
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "ready\n"
        file = scratch.project / "pids"
        pids = [int(pid) for pid in wait_until(lambda: file.exists() and file.read_text().split())]
        descendants = psutil.Process(program.pid).children(recursive=True)
        try:
            assert all(map(is_running, pids))
            program.send_signal(ending)
            wait_until(lambda: not any(map(is_running, pids)))
        finally:
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()


async def test_a_host_that_closes_leaves_no_watchdog():
    before = set(psutil.Process().children())
    async with hosting():
        started = set(psutil.Process().children()) - before
        assert any("mcpledger-watchdog" in process.cmdline() for process in started)
    assert not any(process.is_running() for process in started)
