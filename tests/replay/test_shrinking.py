import json
import runpy
from pathlib import Path

import pytest

from mcpledger.replay.bundle import save_bundle
from mcpledger.replay.failures import failures_in, marks_of
from mcpledger.replay.memory import MemoryLog
from mcpledger.replay.script.from_log import script_of
from mcpledger.replay.simulation import bugs
from mcpledger.testing import Recording
from tests.replay.recordings import CRASH, EXPIRY, checkpoint_before, events_in, forged, simulated_server

HELLO = {"revisions": ["2025-11-25"], "capabilities": ["tools"]}
CONNECTING = [
    {"type": "begin"},
    {"type": "opened"},
    {"type": "reply", "to": "initialize", "hello": HELLO},
    {"type": "reply", "to": "list tools", "page": "f" * 32},
]


def long_failure(calls):
    """Calls and reconnects by turns, and then a crash in mid-call."""
    inputs = [{"type": "configure", "spec": {"transport": "stdio", "probe": False}}, *CONNECTING]
    for call in range(1, calls):
        inputs += [
            {"at": call, "type": "call", "call": call, "name": "q"},
            {"type": "reply", "to": f"call {call}"},
        ]
        inputs += [{"type": "reconnect"}, *CONNECTING] * (call % 97 == 0)
    inputs += [{"type": "call", "call": calls, "name": "q"}, {"type": "lost", "cause": "it exited"}]
    return Recording.from_inputs("db", inputs, listings={"f" * 32: [{"name": "q"}]})


def run_test_in(path):
    (test,) = (value for name, value in runpy.run_path(path).items() if name.startswith("test_"))
    test()


def test_ten_thousand_records_shrink_to_the_seven_that_matter():
    recording = long_failure(5_000)
    assert sum(1 for _ in recording.steps()) > 10_000
    small = recording.shrink()
    assert [step.type for step in small.steps()][1:] == [
        "configure",
        "begin",
        "opened",
        "reply",
        "reply",
        "call",
        "lost",
    ]
    small.check()


def test_shrinking_invents_no_silence():
    """Without its answer, the list of prompts would time out, and any timer would do for that."""
    hello = HELLO | {"capabilities": ["prompts", "tools"]}
    inputs = [
        {"type": "configure", "spec": {"transport": "stdio", "probe": False}},
        *(item | {"hello": hello} if "hello" in item else item for item in CONNECTING),
        {"type": "reply", "to": "list prompts", "page": "prompts"},
        {"at": 20_000, "type": "tick"},
        {"type": "call", "call": 1, "name": "q"},
        {"type": "lost", "cause": "it exited"},
    ]
    small = Recording.from_inputs("db", inputs, listings={"f" * 32: [{"name": "q"}], "prompts": []}).shrink()
    assert [step.type for step in small.steps()][-4:] == ["reply", "reply", "call", "lost"]
    small.save("small.jsonl")
    assert Recording("small.jsonl").tools(at=7) == ["q"]


def test_a_predicate_keeps_what_it_needs():
    def connects_twice(steps):
        return sum(event.type == "connected" for step in steps for event in step.events) == 2

    small = long_failure(100).shrink(connects_twice)
    assert len(list(small.steps())) == 1 + 10
    with pytest.raises(ValueError, match="do not lead to the predicate"):
        small.shrink(lambda steps: False)


def test_a_predicate_from_a_file(command):
    Path("mine.py").write_text(
        "def listed(steps):\n    return steps[-1].state == 'connected' or len(steps) > 9\n"
    )
    assert json.loads(command("shrink", CRASH, "--predicate", "mine.py:listed", "--json").out)["after"] <= 10
    assert "FILE:FUNCTION" in command("shrink", CRASH, "--predicate", "mine.py:nope", status=2).err


@pytest.mark.parametrize("seed", range(6))
def test_a_script_plays_as_its_recording_did(seed):
    """Naming requests by their purpose, and not their numbers, changes no decision."""
    world, rows = simulated_server(seed)
    script = script_of(MemoryLog(rows, world.server.page), rows[0].run, "model")
    played = [event for _, step in script.play() for event in step.events]
    assert played == [event for step in world.history for event in step.events]


def test_a_recording_that_begins_in_mid_call_shrinks():
    world, rows = simulated_server(2)
    failure = next(item for item in failures_in(rows) if getattr(item.events[-1], "outcome", "") == "unknown")
    row = rows[failure.seq - 1]
    save_bundle(Path("cut.jsonl"), [checkpoint_before(world, row), row], world.server.page)
    *_, last = Recording("cut.jsonl").shrink().steps()
    assert marks_of(failure.events) <= marks_of(event._stored for event in last.events)


@pytest.mark.parametrize(("path", "failure"), [(CRASH, "failed"), (EXPIRY, "expired")])
def test_the_written_bundle_and_test_hold_the_failure(command, path, failure):
    command("shrink", path, "-o", "small.jsonl", "--pytest", "test_bug.py")
    command("replay", "small.jsonl")
    assert events_in(Recording("small.jsonl"), failure)
    run_test_in("test_bug.py")
    assert "exists already" in command("shrink", path, "--pytest", "test_bug.py", status=2).err


def test_the_written_test_notices_another_decision(command):
    command("shrink", CRASH, "--pytest", "test_bug.py")
    with bugs.planted("calls-forgotten"), pytest.raises(AssertionError):
        run_test_in("test_bug.py")


def test_recorded_text_stays_text_in_the_written_test(command):
    attack = json.dumps("'''\"\"\"\r\nopen('ran', 'w')\n\\\u2028\0é#")[1:-1].encode()
    path = forged(forged(CRASH, b"the process", attack), b'"server":"db"', b'"server":"%b"' % attack)
    command("shrink", path, "--pytest", "test_bug.py")
    run_test_in("test_bug.py")
    assert Path("test_bug.py").read_text().isascii()
    assert not Path("ran").exists()


def test_nothing_to_shrink(command):
    assert "record 2 holds no failure" in command("shrink", CRASH, "--at", 2, status=2).err


def test_a_wrong_written_input_is_named():
    with pytest.raises(ValueError, match=r"input 2: .*`cause`"):
        Recording.from_inputs("db", [{"type": "tick"}, {"type": "lost"}])
