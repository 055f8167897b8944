"""A host in plain code, and how a program with either wrapper ends."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import mcpledger
from mcpledger import sync
from tests.loops.hosts import our_threads, sync_host, wait_until
from tests.support import FaultyServer, events, is_running

PROLOGUE = """
import asyncio, json, os, sys
from mcpledger import aio, sync
options = dict(servers={"s": json.loads(sys.argv[1])}, allow=["mcp__s"], limits={"stop_grace_ms": 300})
"""
PROGRAMS = {
    "sync": """
with sync.open_host(**options) as host:
    host.call("mcp__s__sleep", {"seconds": 60})
""",
    "aio": """
async def main():
    async with aio.open_host(**options) as host:
        await host.call("mcp__s__sleep", {"seconds": 60})
asyncio.run(main())
""",
    "never closed": """
block = aio.open_host(**options)
loop = asyncio.new_event_loop()
host = loop.run_until_complete(block.__aenter__())
loop.run_until_complete(host.call("mcp__s__sleep", {"seconds": 60}))
""",
}
FORKS = """
with sync.open_host(**options) as host:
    host.wait_ready()
    if os.fork() == 0:
        try:
            host.status()
        except Exception as error:
            sys.exit(str(error))
    os.wait()
    print(host.call("mcp__s__count").text)
"""


def test_many_threads_get_their_own_answers():
    """One host serves any number of threads, and one of them can follow its events to the end."""
    with ThreadPoolExecutor(9) as pool:
        with sync_host() as (host, _):
            reader = pool.submit(list, host.events())
            texts = pool.map(lambda n: host.call("mcp__s__echo", {"text": n}).text, range(64))
            assert list(texts) == list(map(str, range(64)))
            with pytest.raises(mcpledger.CallTimeout):
                host.call("mcp__s__sleep", {"seconds": 60}, timeout=0.05)
            box = host.toolbox(search=False)
            assert "mcp__s__count" in [tool["name"] for tool in box.definitions()]
            assert box.call("mcp__s__count").text == "1"
        assert reader.result() == events(host)
    wait_until(lambda: not our_threads())


def test_a_host_that_cannot_open_says_why():
    """The error is the one that Trio's callers get."""
    with pytest.raises(mcpledger.ConfigError, match="capture must be"), sync.open_host(capture="all"):
        pass


def test_an_interrupted_call_is_cancelled():
    """Ctrl-C, here inside a callback, cancels the call at the server, and the host stays usable."""

    def interrupt(_progress):
        raise KeyboardInterrupt

    with sync_host() as (host, server):
        with pytest.raises(KeyboardInterrupt):
            host.call("mcp__s__sleep", {"seconds": 60, "step": 0.01}, progress=interrupt)
        wait_until(lambda: server.received("notifications/cancelled"))
        assert host.call("mcp__s__count").text == "1"


@pytest.mark.parametrize("name", PROGRAMS)
def test_ctrl_c_leaves_no_process(name):
    """Not even a process that outlives its pipes, and not even on a second Ctrl-C while the host closes."""
    with FaultyServer() as server:
        entry = server.entry
        script = '"$0" "$@"; echo $$ > stubborn; exec sleep 60'
        stubborn = {"command": "sh", "args": ["-c", script, entry["command"], *entry["args"]]}
        command = [sys.executable, "-c", PROLOGUE + PROGRAMS[name], json.dumps(stubborn)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as program:
            wait_until(lambda: server.received("tools/call"))
            program.send_signal(signal.SIGINT)
            pid = wait_until(stubborn_pid)
            program.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in program.communicate(timeout=30)[1]
        assert not is_running(pid)


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell starts background jobs with it ignored.


def stubborn_pid():
    try:
        with open("stubborn") as file:
            return int(file.read())
    except (OSError, ValueError):
        return None


def test_a_signal_handler_can_read_the_host_in_the_middle_of_a_read():
    def handler(*_):
        seen.append(host.status())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)

    seen = []
    with sync.open_host(servers={}) as host:
        before = signal.signal(signal.SIGVTALRM, handler)
        handler()
        try:
            while len(seen) < 150:
                assert host.status() == {}
        finally:
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)


def test_a_forked_child_is_told_and_does_no_harm():
    """It gets an error in place of a hang, and leaving the block does not touch its parent's servers."""
    with FaultyServer() as server:
        command = [sys.executable, "-c", PROLOGUE + FORKS, json.dumps(server.entry)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "a host does not survive a fork" in done.stderr
    assert done.stdout == "1\n"
