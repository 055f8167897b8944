"""Messages about old runs and old decisions say what is true."""

from pathlib import Path

from mcpledger.events.kinds.gates import EntryDecided
from mcpledger.store.history import Event

OLD_BUNDLE = Path(__file__).parents[1] / "promises" / "format-1" / "bundle.jsonl"


def test_export_does_not_promise_that_an_old_run_quotes_no_arguments(command):
    printed = command("export", "--log", OLD_BUNDLE, "-o", "old.jsonl").err
    assert "may quote arguments" in printed and "no arguments or results" not in printed


def test_a_decision_that_a_run_restates_says_when_it_was_made():
    decision = EntryDecided(who="ada", at=86_400_000, approved=True)
    new, restated = (Event(1, 0, time, "a", "db", "entry-decided", decision) for time in (86_400, 90_000))
    assert new.summary == "approved by ada"
    assert restated.summary == "approved by ada (since 1970-01-02T00:00:00.000Z)"
