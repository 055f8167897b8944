"""`Recording.play`: the real actors, log and host play a recording back."""

from itertools import pairwise
from pathlib import Path

import pytest
import trio

import mcpledger
from mcpledger.events.kinds import runs
from mcpledger.replay.bundle import save_bundle
from mcpledger.testing import Recording
from tests.replay.recordings import (
    BUNDLES,
    CRASH,
    EXPIRY,
    OUTAGE,
    checkpoint_before,
    events_in,
    host_recording,
    nothing_is_started,  # noqa: F401
    played_again,
    simulated_server,
    story,
)

pytestmark = pytest.mark.provokes_bug  # The simulations hold faults of the actor.


def saved(rows, world):
    save_bundle(Path("simulated.jsonl"), rows, world.server.page)
    return Recording("simulated.jsonl")


@pytest.mark.parametrize("path", [CRASH, EXPIRY, OUTAGE], ids=lambda path: path.stem)
def test_a_real_recording_is_lived_again(scratch, path):
    """Its processes are not claimed, since their ids are by now those of others."""
    again = played_again(Recording(path))
    assert story(again) == story(Recording(path))
    assert events_in(again, "process-started") == []
    assert list(scratch.state.iterdir()) == []


@pytest.mark.parametrize("seed", range(3))
def test_inputs_of_one_millisecond_keep_their_order(seed):
    world, rows = simulated_server(seed)
    assert any(a.mono == b.mono for a, b in pairwise(world.history))
    recording = saved(rows, world)
    assert story(played_again(recording)) == story(recording)


def test_a_gap_is_told_and_play_goes_on_after_it(command):
    recording = host_recording(1)
    again = played_again(recording)
    assert events_in(again, "gap")
    assert story(again) == story(recording)
    command("verify", "--log", "again.db")


def test_a_recording_may_begin_in_mid_call():
    world, rows = simulated_server(2)
    start = next(row for row in rows if b'"outcome":"unknown"' in row.body)
    recording = saved([checkpoint_before(world, start), *rows[start.seq - 1 :]], world)
    assert story(played_again(recording)) == story(recording)


def test_a_checkpoint_of_other_rules_cannot_be_begun_at():
    world, rows = simulated_server(2)
    recording = saved([checkpoint_before(world, rows[50], runs.Checkpointed, rules=0), *rows[50:]], world)
    with pytest.raises(mcpledger.LogUnavailable, match="record 50 is a checkpoint of another release"):
        played_again(recording)


def test_another_decision_is_named():
    with pytest.raises(
        AssertionError, match=r"record \d+ of 'db' \(the connection is lost.*'not-sent'.*'unknown'"
    ):
        played_again(Recording(BUNDLES / "must-diverge.jsonl"))


async def test_a_watcher_sees_every_state_at_its_time(autojump_clock):
    began, seen = trio.current_time(), {}
    async with Recording(OUTAGE).play() as host:
        assert host.status()["db"].state == "pending"
        async for event in host.events():
            if event.server:
                seen[host.status()["db"].state, len(host.tools())] = (trio.current_time() - began) // 3600
    assert {("connected", 2): 3, ("reconnecting", 0): 1, ("failed", 0): 3}.items() <= seen.items()


async def test_own_calls_are_pointed_to_the_other_host():
    """And an error leaves the block at once and as itself, though on this clock hours are left to play."""
    with pytest.raises(RuntimeError, match=r"use `Recording\.host`"):
        async with Recording(OUTAGE).play() as host:
            await host.wait_ready()
            await host.call("mcp__db__echo")
