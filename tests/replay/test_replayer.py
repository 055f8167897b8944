import gc
import json

import pytest

from mcpledger.actors.machine import RULES
from mcpledger.events.kinds import runs
from mcpledger.replay.bundle import Bundle
from mcpledger.replay.replayer import DIVERGENCES_KEPT, RunReplayer, replay_rows
from mcpledger.replay.simulation import bugs
from mcpledger.testing import Recording
from tests.replay.recordings import BUNDLES, CRASH, EXPIRY, checkpoint_before, forged, simulated_server


@pytest.mark.parametrize("seed", range(4))
def test_replay_begins_at_a_checkpoint_and_resumes_after_a_gap(seed):
    world, rows = simulated_server(seed)
    half = len(rows) // 2
    after_retention = [checkpoint_before(world, rows[half]), *rows[half:]]
    with_gap = [*rows[:20], checkpoint_before(world, rows[half], runs.Gap), *rows[half:]]
    for kept in (after_retention, with_gap):
        report = replay_rows(kept, world.server.page)
        assert (report.records, report.diverged, report.skipped) == (len(kept), 0, 0)
    assert replay_rows(rows[half:], world.server.page).skipped == len(rows) - half


def test_under_other_rules_replay_joins_at_an_attempt():
    """The checkpoint cannot be read, yet most of a run is compared, and none of it falsely."""
    records = skipped = 0
    for seed in (*range(8), 44, 111, 114):
        world, rows = simulated_server(seed)
        for cut in (len(rows) // 4, len(rows) // 2):
            first = checkpoint_before(world, rows[cut], rules=RULES + 1)
            report = replay_rows([first, *rows[cut:]], world.server.page)
            assert report.divergences == []
            records, skipped = records + report.records, skipped + report.skipped
    assert 0 < skipped < records / 2


def test_under_other_rules_only_events_are_compared(command):
    other = forged(CRASH, b'"rules":1', b'"rules":0')
    assert "only events are compared" in command("replay", forged(other, b'"do":', b'"act":')).err
    command("replay", forged(other, b'"outcome":"unknown"', b'"outcome":"refused"'), status=1)
    command("replay", forged(CRASH, b'"do":', b'"act":'), status=1)


def test_a_changed_machine_diverges():
    with bugs.planted("resend-after-drop"), pytest.raises(AssertionError, match="decided differently"):
        Recording(CRASH).check()
    Recording(CRASH).check()


def test_memory_does_not_grow_with_runs_or_divergences():
    bundle = Bundle(BUNDLES / "must-diverge.jsonl")
    rows = list(bundle.rows())

    def many_runs():
        yield from (row._replace(run=str(n)) for n in range(150) for row in rows)
        followed.append(sum(type(item) is RunReplayer for item in gc.get_objects()))

    gc.collect()
    followed = []
    report = replay_rows(many_runs(), bundle.page)
    assert (report.diverged, len(report.divergences), followed) == (150, DIVERGENCES_KEPT, [0])


def test_explain_tells_input_decision_and_reason(command):
    story = command("replay", EXPIRY, "--explain").out
    assert "db  call 2 gets HTTP 404: Session not found\n        expired: the session is no longer" in story
    assert "then send initialize as request 1" in story
    assert command("replay", EXPIRY, "--explain", "--server", "db").out == story
    command("replay", EXPIRY, "--server", "bd", status=2)
    lines = command("replay", EXPIRY, "--explain", "--json", "--until", 5).out.splitlines()
    assert [json.loads(line)["seq"] for line in lines] == [1, 2, 3, 4, 5]


def test_explain_does_not_present_a_recorded_crash_as_success(command):
    *steps, failures, verdict = command("replay", CRASH, "--explain").out.splitlines()
    assert any("call 3 (count): no answer after 14 ms; it may have run" in line for line in steps)
    assert failures.startswith("The recording holds 1 failure: record 15, db failed: the process exited")
    assert verdict == "The replay matches the recording (18 records)."


def test_steps_and_views_as_they_were(bundle):
    recording = bundle("../bundles/crash.jsonl")
    lost = next(step for step in recording.steps("db") if step.type == "lost")
    assert (lost.data["exit_code"], lost.state, lost.diverged) == (3, "failed", False)
    assert {"hello", "flaw"} < next(step for step in recording.steps() if step.type == "reply").data.keys()
    assert [event.type for event in lost.events] == ["call-ended", "failed"]
    assert list(recording.steps(until=lost.seq))[-1].seq == lost.seq
    assert recording.status(at=lost.seq - 1)["db"].state == "connected"
    assert recording.tools(at=lost.seq - 1) == ["mcp__db__count", "mcp__db__echo"]
    assert recording.tools(at=lost.seq) == []


def test_diff_shows_where_two_runs_part(command):
    (found,) = json.loads(command("diff", CRASH, EXPIRY, "--json", status=1).out)
    assert (found["a"]["outcome"], found["b"]["type"]) == ("unknown", "expired")
    assert found["differences"]["transport"] == ["stdio", "http"]


def test_diff_overlooks_what_differs_between_any_two_machines(command):
    elsewhere = forged(forged(CRASH, b"/app/", b"/home/bo/"), b"[secret:", b"[secret:0")
    assert (
        "db: the same in both (pending > connected > call-ended > failed)"
        in command("diff", CRASH, elsewhere).out
    )
    command("diff", CRASH, forged(CRASH, b"pool closed", b"disk full"), status=1)
