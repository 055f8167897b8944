import subprocess
from pathlib import Path

import pytest
import trio

import mcpledger
from mcpledger.replay.bundle import save_bundle
from mcpledger.testing import Recording
from tests.replay.lives import CRASH, EXPIRY, OUTAGE, life, told

LIFE = ("pending", "connected", "expired", "reconnecting", "needs-auth", "failed", "idle", "call-ended")


def story(recording):
    return [(event.type, event.data.get("outcome"), event.data["reason"]) for event in told(recording, *LIFE)]


@pytest.fixture(autouse=True)
def nothing_is_started(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *_args, **_options: pytest.fail("a process"))
    monkeypatch.setattr(trio, "open_tcp_stream", lambda *_args, **_options: pytest.fail("a connection"))


@pytest.mark.parametrize("path", [CRASH, EXPIRY, OUTAGE], ids=lambda path: path.stem)
async def test_the_real_host_lives_the_recording_again(autojump_clock, scratch, path):
    async with Recording(path).host(log="again.db") as host:
        await host.play()
    assert story(Recording("again.db")) == story(Recording(path))
    assert list(scratch.state.iterdir()) == []


@pytest.mark.provokes_bug
@pytest.mark.parametrize("seed", [2, 5, 7])
async def test_so_it_does_with_simulated_troubles(autojump_clock, seed):
    world, rows = life(seed)
    save_bundle(Path("life.jsonl"), rows, world.server.page)
    async with Recording("life.jsonl").host(log="again.db") as host:
        await host.play()
    assert [one[:2] for one in story(Recording("again.db"))] == [
        one[:2] for one in story(Recording("life.jsonl"))
    ]


async def test_an_embedder_meets_the_crash_with_its_own_calls(autojump_clock):
    async with Recording(CRASH).host() as host:
        for _ in range(3):
            assert "placeholder" in (await host.call("mcp__db__echo", {"text": "mine"})).text
        with pytest.raises(mcpledger.OutcomeUnknown, match="status 3; stderr: fatal: pool closed"):
            await host.call("mcp__db__count")
        assert host.status()["db"].state == "failed"
        await host.reconnect("db")
        assert len(host.tools()) == 2


async def test_the_gates_are_the_embedders_own(autojump_clock):
    async with Recording(EXPIRY).host(deny=["mcp__db__count"]) as host:
        assert (await host.call("mcp__db__echo")).text == "first"
        with pytest.raises(mcpledger.PermissionDenied):
            await host.call("mcp__db__count")
        await host.disable("db")
        assert host.status()["db"].state == "disabled"


async def test_an_outage_lasts_its_hours_however_often_one_tries(autojump_clock):
    began, worked = trio.current_time(), {}
    async with Recording(OUTAGE).host() as host:
        for minute in range(5, 240, 10):
            await trio.sleep_until(began + minute * 60)
            try:
                worked[minute] = bool(await host.call("mcp__db__echo"))
            except mcpledger.ServerUnavailable:
                worked[minute] = False
    assert worked == {minute: not 60 < minute < 181 for minute in worked}


def test_it_takes_no_servers_of_its_own():
    with pytest.raises(TypeError, match="takes no 'project'"):
        Recording(CRASH).host(project=".")
