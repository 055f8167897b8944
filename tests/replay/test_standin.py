import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client

import mcpledger
from mcpledger.testing import Fault, FaultyServer
from tests.replay.lives import CRASH, EXPIRY, OUTAGE, forged
from tests.support import events

pytestmark = pytest.mark.slow

STAND_IN = [sys.executable, "-m", "mcpledger", "stand-in"]


@contextmanager
def serving(*args):
    with subprocess.Popen(
        [*STAND_IN, *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=30)[1]


async def test_the_sdk_meets_the_recorded_crash(tmp_path):
    program = StdioServerParameters(command=STAND_IN[0], args=[*STAND_IN[1:], str(CRASH), "--server", "db"])
    with (tmp_path / "stderr").open("w") as stderr:
        async with Client(stdio_client(program, stderr)) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["echo", "count"]
            assert "placeholder" in (await client.call_tool("echo", {})).content[0].text
            with pytest.raises(MCPError, match="Connection closed"):
                await client.call_tool("count", {})
    assert "fatal: pool closed for [secret:" in (tmp_path / "stderr").read_text()


async def test_the_sdk_meets_the_recorded_expiry():
    """The session stays dead, and a new one gets the real result."""
    with serving(EXPIRY) as url:
        async with Client(url) as client:
            assert (await client.call_tool("echo", {})).content[0].text == "first"
            for _ in range(2):
                with pytest.raises(MCPError, match=r"Session (not found|terminated)"):
                    await client.call_tool("echo", {})
        async with Client(url) as client:
            assert (await client.call_tool("echo", {})).content[0].text == "second"


async def test_the_sdk_is_served_by_a_modern_recording_in_either_era():
    with serving(OUTAGE) as url:
        for mode in ("auto", "legacy"):
            async with Client(url, mode=mode) as client:
                assert client.protocol_version == ("2026-07-28" if mode == "auto" else "2025-11-25")
                assert len((await client.list_tools()).tools) == 2
        assert httpx.post(url, json={}, headers={"origin": "http://example.com"}).status_code == 403
        assert httpx.post(url, content=b"\xff").status_code == 400


@pytest.mark.parametrize("status", [3, -9])
def test_the_exit_status_is_the_recorded_one(status):
    path = forged(CRASH, b'"exit_code":3', b'"exit_code":%d' % status)
    call = {"jsonrpc": "2.0", "id": "x", "method": "tools/call", "params": {"name": "count"}}
    done = subprocess.run(
        [*STAND_IN, path], input=f"junk\n{json.dumps(call)}\n", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (status, "")


async def test_drops_silence_and_statuses_are_met_again():
    async def outcomes(entry, log):
        async with mcpledger.open_host(servers={"s": entry}, allow=["mcp__s"], log=log) as host:
            await host.wait_ready()
            for timeout in (30, 0.2, 30, 30):
                with pytest.raises(mcpledger.HostError):
                    await host.call("mcp__s__echo", {"text": "x"}, timeout=timeout)
            return [(end.outcome, end.reason[:24]) for end in events(host, "call-ended")]

    ways = (
        {"drop": True},
        {"silent": True},
        {"status": 500, "body": "oops"},
        {"error": {"code": 7, "message": "no"}},
    )
    with FaultyServer(*(Fault("tools/call", **way) for way in ways), transport="http") as server:
        recorded = await outcomes(server.entry, "first.db")
    with serving("first.db") as url:
        assert await outcomes({"type": "http", "url": url}, "second.db") == recorded


def test_a_wrong_server_or_attempt_is_refused(command):
    assert "has db" in command("stand-in", CRASH, "--server", "web", status=2).stderr
    assert "no attempt 9" in command("stand-in", CRASH, "--attempt", 9, status=2).stderr
    assert "exited with status 3" in command("stand-in", CRASH, "--cues").stdout
