"""The contract of a state store, and what the SQLite one does about changes from outside."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mcpledger.events.errors import LogUnavailable
from mcpledger.store.state import Group, Snapshot, SqliteState

ADA, BOB = Group("shop", "ada"), Group("shop", "bob")


@pytest.fixture
def store(scratch):
    return SqliteState(scratch.state)


def put(store, group, **values):
    return store.update(group, lambda old: {**old.values, **values})


def edit(store, statement):
    with closing(sqlite3.connect(store.path)) as db, db:
        assert db.execute(statement).rowcount


def test_values_belong_to_one_account_and_project(store):
    assert (store.read(ADA), store.accounts("shop"), store.path.exists()) == (Snapshot(), [], False)
    written = put(store, ADA, a="1", b="é\x00")
    put(store, BOB, a="2")
    assert store.read(ADA) == written and written.values == {"a": "1", "b": "é\x00"}
    assert store.read(Group("other", "ada")).values == {}
    assert store.accounts("shop") == ["ada", "bob"]
    store.update(ADA, lambda _old: {"b": "3"})
    assert (store.read(ADA).values, store.read(BOB).values) == ({"b": "3"}, {"a": "2"})


def test_a_change_that_fails_or_declines_writes_nothing(store):
    before = put(store, ADA, a="1")
    with pytest.raises(ZeroDivisionError):
        store.update(ADA, lambda _old: {"a": str(1 / 0)})
    assert store.update(ADA, lambda _old: None) == store.read(ADA) == before


def test_concurrent_changes_are_all_kept(store):
    def count(_):
        store.update(ADA, lambda old: {"n": str(int(old.values.get("n", 0)) + 1)})
        assert not store.read(ADA).is_outdated

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(20)))
    assert (store.read(ADA).values, store.read(ADA).version) == ({"n": "20"}, 20)


def test_every_change_moves_the_token(store):
    tokens = {store.change_token(ADA)}
    for number in range(5):
        put(store, ADA, a=str(number))
        tokens.add(store.change_token(ADA))
    assert len(tokens) == 6


@pytest.mark.parametrize(
    ("statement", "altered", "kept"),
    [
        ("UPDATE items SET value = '9' WHERE name = 'a'", ("a",), ["b"]),
        ("UPDATE items SET value = x'ff' WHERE name = 'a'", ("a",), ["b"]),
        ("DELETE FROM items WHERE name = 'b'", ("b",), ["a"]),
        ("INSERT INTO items VALUES ('shop', 'ada', 'c', '1')", ("c",), ["a", "b"]),
        ("UPDATE items SET name = 'c' WHERE name = 'a'", ("a", "c"), ["b"]),
        ("UPDATE seals SET seal = replace(seal, '\"b\"', '\"c\"')", ("seal", "a", "b"), []),
        ("DELETE FROM seals", ("a", "b"), []),
    ],
)
def test_a_row_changed_from_outside_is_named_and_withheld(store, statement, altered, kept):
    put(store, ADA, a="1", b="2")
    edit(store, statement)
    assert (store.read(ADA).altered, list(store.read(ADA).values)) == (altered, kept)
    put(store, ADA)
    assert (store.read(ADA).altered, list(store.read(ADA).values)) == ((), kept)


def test_one_accounts_rows_are_not_valid_for_another(store):
    put(store, ADA, a="1")
    edit(store, "UPDATE items SET account = 'bob'")
    edit(store, "UPDATE seals SET account = 'bob'")
    assert (store.read(BOB).values, store.read(BOB).altered) == ({}, ("seal", "a"))
    assert store.read(ADA).is_outdated


def test_an_older_or_missing_database_shows(store, tmp_path):
    put(store, ADA, a="1")
    shutil.copy(store.path, tmp_path / "copy")
    put(store, ADA, a="2")
    shutil.copy(tmp_path / "copy", store.path)
    assert store.read(ADA).is_outdated
    store.path.unlink()
    assert store.read(ADA).is_outdated


def test_the_file_is_private_and_an_unusable_one_is_refused(store):
    put(store, ADA, a="1")
    assert store.path.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(LogUnavailable, match="upgrade mcpledger"):
        store.read(ADA)
    store.path.write_text("no database " * 100)
    with pytest.raises(LogUnavailable, match="restore it from a backup"):
        put(store, ADA, a="2")
