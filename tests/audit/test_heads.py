"""What a chain alone cannot show, heads that were kept elsewhere can."""

import json
import shutil
from pathlib import Path

import pytest

from mcpledger.store import retention
from tests.store.logs import TUESDAY, Scribe, sql


def write(path, tool="query"):
    Scribe(path, "a", TUESDAY).connect("db").call("db", tool).close()
    Scribe(path, "b").connect("db").call("db").close()


def _cut_the_tail(path):
    sql(path, "DELETE FROM records WHERE seq > 12")


def _drop_the_last_run(path):
    sql(path, "DELETE FROM records WHERE seq > 7")


def _rewrite(path):
    path.unlink()
    write(path, "innocent")


@pytest.mark.parametrize(
    ("kept_as", "harm", "words"),
    [
        ("text", _cut_the_tail, "run b was cut short"),
        ("json", _drop_the_last_run, "run b is not in this file"),
        ("copy", _rewrite, "run a was rewritten"),
    ],
)
def test_only_saved_heads_show_it(path, command, kept_as, harm, words):
    write(path)
    if kept_as == "copy":
        shutil.copy(path, "saved")
    else:  # As PowerShell redirects text.
        printed = command("verify", "--log", path, *["--json"] * (kept_as == "json")).out
        Path("saved").write_text(printed, encoding="utf-16" if kept_as == "text" else "utf-8", newline="\r\n")
    assert "2 saved heads found" in command("verify", "--log", path, "--against", "saved").out
    harm(path)
    command("verify", "--log", path)
    assert words in command("verify", "--log", path, "--against", "saved", status=1).out


def test_a_later_head_in_the_file_does_not_excuse_an_earlier(path, command):
    write(path)
    first = command("verify", "--log", path).out
    _rewrite(path)
    Path("saved").write_text(first + command("verify", "--log", path).out)
    command("verify", "--log", path, "--against", "saved", status=1)


def test_a_log_may_grow_and_be_pruned_after_its_heads_were_saved(path, command):
    Scribe(path, "old", TUESDAY).close()
    live = Scribe(path, "live").connect("db")
    Path("saved").write_text(command("verify", "--log", path).out)
    live.call("db").close()
    assert list(retention.prune(path, "ada", max_age=86_400))
    against = ("verify", "--log", path, "--against", "saved")
    refusal = command(*against, status=1)  # A forged `pruned` record would look the same.
    assert "1 saved head could not be checked" in refusal.err
    assert "--allow-pruned" in refusal.err
    assert json.loads(command(*against, "--json", status=1).out)["ok"] is False
    result = json.loads(command(*against, "--json", "--allow-pruned").out)
    assert (result["ok"], result["confirmed"], result["retired"], result["removed"]) == (True, 1, 1, 2)


def test_a_file_without_heads_proves_nothing(path, command):
    write(path)
    Path("empty").touch()
    assert "holds no heads" in command("verify", "--log", path, "--against", "empty", status=2).err
    assert "no such file" in command("verify", "--log", path, "--against", "gone", status=2).err
