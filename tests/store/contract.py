"""What holds for every store. The `store` fixture has `publish(path)`, `address`, `open` and `execute`."""

import json

import pytest

from mcpledger.audit.verifier import verify
from mcpledger.events.errors import LogUnavailable
from mcpledger.store import retention
from mcpledger.store.base import Store
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.views import fold_run, offered_items
from tests.store.logs import Scribe

pytestmark = pytest.mark.unreplayable


@pytest.fixture
def two_runs(path, store):
    """Records 1-4 and 9-15 are of run `a`, with checkpoints at 1 and 12; 5-8 are of `b`, which is live."""
    a = Scribe(path, "a").connect("db", "query", "drop")
    b = Scribe(path, "b").connect("files", "read")
    a.call("db").fill(1, records=1).call("db").close()
    store.publish(path)
    yield a
    b.die()


def test_rows_come_in_order_by_run_and_position(store, two_runs, path):
    log = store.open()
    assert isinstance(log, Store)
    assert (log.runs(), log.last_run(), log.live_runs()) == (["a", "b"], "b", ["b"])
    assert [row.seq for row in log.rows()] == list(range(1, 16))
    assert [row.seq for row in log.rows("b")] == [5, 6, 7, 8]
    assert [row.seq for row in log.rows("a", after=12)] == [13, 14, 15]
    assert list(log.rows("nobody")) == list(log.rows(after=15)) == []
    assert list(log.rows()) == list(SqliteLog(path).rows())


def test_a_long_log_is_read_whole(store, path):
    Scribe(path, "a").fill(1, records=4_200, size=1).close()
    store.publish(path)
    assert [row.seq for row in store.open().rows()] == list(range(1, 4_204))


def test_folds_start_at_a_checkpoint(store, two_runs):
    log = store.open()
    assert [log.segment_start("a", at) for at in (None, 12, 11, 0)] == [12, 12, 1, 0]
    assert log.segment_start("nobody") == 0
    assert fold_run(log, "a", until=2).servers["db"].state == "pending"
    state = fold_run(log, "a", until=13).servers["db"]
    assert list(offered_items(state, "tools", log.page)) == ["mcp__db__query", "mcp__db__drop"]


def test_a_missing_listing_is_named(store, two_runs):
    with pytest.raises(LogUnavailable, match="the listing feed is missing"):
        store.open().page("feed")


def test_a_snapshot_does_not_move(store, two_runs, path):
    log = store.open()
    with log.snapshot():
        before = list(log.rows())
        Scribe(path, "c").close()
        store.publish(path)
        assert list(log.rows()) == before
    assert len(list(log.rows())) == len(before) + 2


def test_a_sound_log_verifies(store, two_runs):
    findings = verify(store.open())
    assert (findings.damage, findings.records, findings.listings) == (None, 15, 2)
    assert {run: head.seq for run, head in findings.heads.items()} == {"a": 15, "b": 8}


@pytest.mark.parametrize(
    ("statements", "seq", "words"),
    [
        (
            ["UPDATE {records} SET body = (SELECT body FROM {records} WHERE seq = 14) WHERE seq = 10"],
            10,
            "edited",
        ),
        (["UPDATE {records} SET hash = body WHERE seq = 15"], 15, "edited"),
        (["DELETE FROM {records} WHERE seq = 10"], 10, "record 10 was removed"),
        (["DELETE FROM {records} WHERE seq = 1"], 1, "record 1 was removed"),
        (["DELETE FROM {records} WHERE seq BETWEEN 5 AND 8"], 5, "records 5 to 8 were removed"),
        (
            ["DELETE FROM {records} WHERE seq = 14", "UPDATE {records} SET seq = 14 WHERE seq = 15"],
            14,
            "removed",
        ),
        (
            ["INSERT INTO {records} SELECT 16, run, {origin} body, hash FROM {records} WHERE seq = 7"],
            16,
            "inserted",
        ),
        (
            [
                f"UPDATE {{records}} SET seq = {new} WHERE seq = {old}"
                for old, new in ((9, 0), (10, 9), (0, 10))
            ],
            9,
            "moved",
        ),
        (["UPDATE {runs} SET name = 'z' WHERE name = 'b'"], 5, "the start of run z"),
        (["UPDATE {pages} SET content = (SELECT hash FROM {records} WHERE seq = 1)"], 3, "names, was edited"),
        (["DELETE FROM {pages}"], 3, "names, was removed"),
        (["INSERT INTO {pages} SELECT 'feed', body FROM {records} WHERE seq = 1"], None, "listing feed"),
    ],
)
def test_verify_names_the_first_thing_changed(store, two_runs, statements, seq, words):
    for statement in statements:
        store.execute(statement)
    damage = verify(store.open()).damage
    assert damage.seq == seq
    assert words in damage.reason


def test_what_retention_left_verifies(store, two_runs, path):
    c = Scribe(path, "c").connect("db").fill(2)
    store.publish(path)
    c.fill(2).call("db")
    assert list(retention.prune(path, "ada", max_age=0))
    store.publish(path)
    findings = verify(store.open())
    assert (findings.damage, findings.resumed) == (None, 1)
    assert fold_run(store.open(), "c").servers["db"].state == "connected"
    c.close()


def test_the_commands_read_it(store, two_runs, command):
    def lines(*args):
        return command(*args, "--log", store.address, "--json").out.splitlines()

    assert [json.loads(line)["seq"] for line in lines("log", "--type", "connected")] == [4, 8]
    assert [json.loads(line)["name"] for line in lines("audit", "calls")] == ["mcp__db__query"] * 2
    assert [json.loads(line)["tool"] for line in lines("audit", "exposure")] == ["drop", "query", "read"]
    assert json.loads("".join(lines("status")))[0]["name"] == "files"
    assert json.loads("".join(lines("verify")))["records"] == 15
    assert json.loads("".join(lines("replay")))["diverged"] == 0
    command("export", "--log", store.address, "--run", "a", "-o", "a.jsonl")
    assert "ok: 11 records" in command("verify", "--log", "a.jsonl").out
