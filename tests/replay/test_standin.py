import json
import subprocess

import httpx
import pytest
from mcp import Client, MCPError

import mcpledger
from mcpledger.testing import Fault, FaultyServer, Recording
from tests.replay.recordings import CRASH, EXPIRY, OUTAGE, forged
from tests.replay.standins import STAND_IN, over_stdio, serving
from tests.support import events

pytestmark = pytest.mark.slow


async def test_the_sdk_meets_the_recorded_crash(tmp_path):
    with (tmp_path / "stderr").open("w") as stderr:
        async with Client(over_stdio(CRASH, "--server", "db", stderr=stderr)) as client:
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


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_the_sdk_is_served_by_a_modern_recording_in_either_protocol_version(mode, revision):
    with serving(OUTAGE) as url:
        async with Client(url, mode=mode) as client:
            assert client.protocol_version == revision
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


async def test_drops_silence_statuses_and_broken_answers_are_met_again():
    async def outcomes(entry, log):
        async with mcpledger.open_host(servers={"s": entry}, allow=["mcp__s"], log=log) as host:
            await host.wait_ready()
            for way in ways:
                with pytest.raises(mcpledger.HostError):
                    await host.call("mcp__s__echo", {"text": "x"}, timeout=0.2 if "silent" in way else 30)
            return [(end.outcome, end.reason[:40]) for end in events(host, "call-ended")]

    ways = (
        {"drop": True},
        {"silent": True},
        {"status": 500, "body": "oops"},
        {"error": {"code": 7, "message": "no"}},
        {"result": {"content": 7}},
        {"result": {"resultType": "new"}},
        {"result": {"deep": json.loads("[" * 300 + "]" * 300)}},
        {"status": 200, "body": '{"jsonrpc":"2.0","id":999,"result":{}}'},
    )
    with FaultyServer(*(Fault("tools/call", **way) for way in ways), transport="http") as server:
        recorded = await outcomes(server.entry, "first.db")
    with serving("first.db") as url:
        assert await outcomes({"type": "http", "url": url}, "second.db") == recorded


async def test_with_payloads_a_refusal_is_played_as_it_came():
    """Without an id, which makes the SDK overlook its wording."""
    body = '{"jsonrpc":"2.0","error":{"code":-32000,"message":"Too soon"}}'
    with FaultyServer(Fault("tools/call", status=400, body=body), transport="http") as server:
        options = {"servers": {"s": server.entry}, "allow": ["mcp__s"], "log": "log.db", "capture": "full"}
        async with mcpledger.open_host(**options) as host:
            with pytest.raises(mcpledger.ServerError):
                await host.call("mcp__s__count")
    with serving("log.db") as url:
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "count"}}
        assert httpx.post(url, json=call).text == body


def test_an_expiry_that_the_stream_met_holds_for_calls_too():
    hello = {"revisions": ["2025-11-25"], "session": [1, "s"]}
    inputs = [
        {"type": "configure", "spec": {"transport": "http", "probe": False}},
        {"type": "begin"},
        {"type": "opened"},
        {"type": "reply", "to": "initialize", "hello": hello},
        {"type": "accepted", "to": "initialized"},
        {"type": "accepted", "to": "listen"},
        {"type": "broken", "to": "listen", "cause": "the stream ended", "clean": True},
        {"at": 100, "type": "tick"},
        {"type": "rejected", "to": "listen", "status": 404},
    ]
    Recording.from_inputs("db", inputs).save("bug.jsonl")
    call, output = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "q"}}, []
    with serving("bug.jsonl", printed=output) as url, httpx.Client(headers={"mcp-session-id": "a"}) as client:
        answers = [client.get(url), client.post(url, json=call), client.get(url), client.post(url, json=call)]
    assert [answer.status_code for answer in answers] == [200, 200, 404, 404]
    assert "no outcome left for 'tools/call q'" in output[0]


def test_a_wrong_server_or_attempt_is_refused(command):
    assert "has db" in command("stand-in", CRASH, "--server", "web", status=2).err
    assert "no attempt 9" in command("stand-in", CRASH, "--attempt", 9, status=2).err
    assert "exited with status 3" in command("stand-in", CRASH, "--cues").out
