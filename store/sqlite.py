"""The log in a SQLite file, which several processes may write."""

import functools
import itertools
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.runs import Pruned
from mcpledger.events.pages import Page, decode_page
from mcpledger.events.specs import ServerCache
from mcpledger.store import database
from mcpledger.store.base import (
    RETENTION,
    LogDamaged,
    Removals,
    Row,
    batch_sizes,
    pages_named,
)
from mcpledger.store.database import LOCK_WAIT_S, translated
from mcpledger.store.presence import Presence
from mcpledger.store.salvage import salvage

_RUN_ID = "(SELECT id FROM runs WHERE name = ?)"
_ROWS = (
    "SELECT seq, coalesce(name, ''), CAST(body AS BLOB), CAST(hash AS BLOB)"
    " FROM records LEFT JOIN runs ON runs.id = run"
)
_HOST_RUNS = (
    f"SELECT name FROM runs WHERE name NOT GLOB '{RETENTION}*'"
    " AND EXISTS (SELECT 1 FROM segments WHERE run = id)"
)
_INSERT = "INSERT INTO records (run, body, hash) VALUES (?, ?, ?)"
_USE = "INSERT OR IGNORE INTO uses SELECT ?, digest FROM pages WHERE digest = ?"
_ROWS_AT_ONCE = 300  # More would set off the garbage collector.
_WAL_BYTES_PER_COMMIT = 3 * database.PAGE_BYTES
_WAL_LOOK_BYTES = 256 * 1024


class SqliteLog:
    """Reads a log. It never writes, and in WAL mode it never waits for a writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._turn = threading.Lock()  # Held by the thread that reads ahead.
        self.page = functools.lru_cache(maxsize=256)(self._read_page)
        with translated(path, "read"):
            self.presence = Presence(path.resolve())
            self._db = database.connect_to_read(path)

    def runs(self) -> list[str]:
        with translated(self.path, "read"):
            return [name for (name,) in self._db.execute(f"{_HOST_RUNS} ORDER BY id")]

    def last_run(self) -> str | None:
        with translated(self.path, "read"):
            found = self._db.execute(f"{_HOST_RUNS} ORDER BY id DESC LIMIT 1").fetchone()
            return found[0] if found else None

    def live_runs(self) -> list[str]:
        live = [run for run in self.presence.announced() if self.presence.is_live(run)]
        with translated(self.path, "read"):
            query = f"{_HOST_RUNS} AND name IN (SELECT value FROM json_each(?)) ORDER BY id"
            return [name for (name,) in self._db.execute(query, (msgspec.json.encode(live).decode(),))]

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        return map(Row._make, itertools.chain.from_iterable(self._batches(run, after)))

    def segment_start(self, run: str, at: int | None = None) -> int:
        query = f"SELECT max(seq) FROM segments WHERE run = {_RUN_ID} AND seq <= ?"
        with translated(self.path, "read"):
            return int(self._db.execute(query, (run, 2**62 if at is None else at)).fetchone()[0] or 0)

    def checkpoints(self, after: int, until: int) -> set[int]:
        with translated(self.path, "read"):
            found = self._db.execute("SELECT seq FROM segments WHERE seq > ? AND seq <= ?", (after, until))
            return {seq for (seq,) in found}

    def last_seq(self) -> int:
        with translated(self.path, "read"):
            return int(self._db.execute("SELECT max(seq) FROM records").fetchone()[0] or 0)

    def memory(self, key: str) -> ServerCache:
        """The listing cache: a fold over all runs, kept up to date by their writers."""
        with translated(self.path, "read"):
            found = self._db.execute("SELECT memory FROM memories WHERE key = ?", (key,)).fetchone()
            return msgspec.json.decode(found[0], type=ServerCache) if found else ServerCache()

    def page_content(self, digest: str) -> bytes | None:
        with translated(self.path, "read"):
            query = "SELECT CAST(content AS BLOB) FROM pages WHERE digest = ?"
            found = self._db.execute(query, (digest,)).fetchone()
            return found[0] if found else None

    def page_digests(self) -> list[str]:
        with translated(self.path, "read"):
            return [digest for (digest,) in self._db.execute("SELECT CAST(digest AS TEXT) FROM pages")]

    def removals(self) -> Removals:
        with translated(self.path, "read"):
            last = last_pruning(self._db)
        return Removals(set(last.anchors.items()), last.total, last.horizon)

    def integrity_error(self) -> str:
        with translated(self.path, "read"), closing(database.connect_to_read(self.path)) as db:
            found = str(db.execute("PRAGMA integrity_check(1)").fetchone()[0])
            return "" if found == "ok" else found.splitlines()[-1]

    def settings(self) -> database.LogSettings:
        with translated(self.path, "read"):
            return database.read_settings(self._db)

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with translated(self.path, "read"):
            self._db.execute("BEGIN")
        try:
            yield
        finally:
            with self._turn:
                self._db.rollback()

    def close(self) -> None:
        with self._turn:
            self._db.close()

    def _batches(self, run: str | None, after: int) -> Iterator[Iterable[Any]]:
        query = f"{_ROWS} WHERE seq > ? {'' if run is None else f'AND run = {_RUN_ID}'} ORDER BY seq LIMIT ?"
        # In batches, since a read that stays open keeps the WAL from being reused.
        began = after
        for size in batch_sizes(_ROWS_AT_ONCE):
            try:
                batch = self._batch(query, (after, size) if run is None else (after, run, size))
            except LogDamaged as damage:
                yield self._rows_before(damage, run, after, began)
                return
            yield batch
            if len(batch) < size:
                return
            after = batch[-1][0]

    def _batch(self, query: str, values: Sequence[object]) -> list[Any]:
        with translated(self.path, "read"):
            batch = self._db.execute(query, values).fetchall()
        if None in map(itemgetter(3), batch):  # SQLite reads the missing end of a page as empty rows.
            raise database.damaged(self.path)
        return batch

    def _rows_before(self, damage: LogDamaged, run: str | None, after: int, began: int) -> Iterator[Row]:
        """Ends by raising the damage, with its place."""
        names: dict[int, str] = {}
        with suppress(sqlite3.Error):
            names.update(self._db.execute("SELECT id, name FROM runs"))
        with translated(self.path, "read"):
            for seq, run_id, body, digest in salvage(self.path, after):
                if run_id not in names:
                    break
                after = seq
                if run in (None, names[run_id]):
                    yield Row(seq, names[run_id], body, digest)
        if after == began > 0:  # The damage may begin much earlier.
            raise LogDamaged(f"{damage}: record {after + 1} cannot be read; `verify` says how much can")
        raise LogDamaged(
            f"{damage}: {f'nothing after record {after}' if after > 0 else 'no record'} can be read"
        )

    def _read_page(self, digest: str) -> Page:
        content = self.page_content(digest)
        if content is None:
            raise LogUnavailable(f"the listing {digest} is missing from {self.path}")
        with translated(self.path, "read"):
            return decode_page(content)


def last_pruning(db: sqlite3.Connection) -> Pruned:
    query = f"{_ROWS} WHERE run = (SELECT max(id) FROM runs WHERE name GLOB '{RETENTION}*')"
    events = (event for row in db.execute(query).fetchall() for event in Row._make(row).entry().events)
    return next((event for event in events if isinstance(event, Pruned)), Pruned(""))


class Busy(Exception):
    """This write would have to wait: for another process, or for the disk."""


class SqliteWriter:
    """Appends one run's records. Only one thread may use it at a time."""

    def __init__(self, path: Path, run: str, *, fsync: bool) -> None:
        self.path = path
        self._segment = 0
        self._waits = True
        self._bytes_until_look = 0
        with translated(path, "open"):
            self._real_path = path.resolve()
            self._presence = Presence(self._real_path)
            database.create_if_missing(path)
            self._db = database.connect_to_write(path, fsync=fsync)
            try:
                # Short runs never fill the WAL by themselves, but one after another they would.
                self._must_tidy = self._is_wal_full()
                self._tidy_if_due()
                self._presence.announce(run)
                self._run = self._db.execute("INSERT INTO runs (name) VALUES (?)", (run,)).lastrowid
            except BaseException:
                self.close()
                raise

    def write(
        self,
        records: Sequence[tuple[bytes, bytes]],
        segments: Mapping[int, int],
        pages: Mapping[str, bytes],
        memories: Mapping[str, ServerCache],
        size: int,
        *,
        wait: bool,
    ) -> None:
        """One transaction of about `size` bytes. `segments` maps the index of each checkpoint to its time."""
        db = self._db
        try:
            if wait != self._waits:
                db.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000 if wait else 0}")
                self._waits = wait
            if self._bytes_until_look <= 0:
                self._must_tidy = self._must_tidy or self._is_wal_full()
            if self._must_tidy and not wait:
                raise Busy
            self._tidy_if_due()
            self._bytes_until_look -= size + _WAL_BYTES_PER_COMMIT
            if len(records) == 1 and not (segments or pages or memories or pages_named(records[0][0])):
                db.execute(_INSERT, (self._run, *records[0]))
                return
            db.execute("BEGIN IMMEDIATE")
            with db:
                segment = self._insert(records, segments, pages, memories)
            self._segment = segment
        except (sqlite3.Error, OSError) as error:
            if not wait and getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
                raise Busy from None
            self._must_tidy = True  # On a full disk, the WAL's own blocks may be all the room there is.
            raise database.explained(error, self.path, "write") from None

    def close(self) -> None:
        self._db.close()
        self._presence.withdraw()

    def _insert(
        self,
        records: Sequence[tuple[bytes, bytes]],
        segments: Mapping[int, int],
        pages: Mapping[str, bytes],
        memories: Mapping[str, ServerCache],
    ) -> int:
        """Returns the segment that is open afterwards."""
        db, run, segment = self._db, self._run, self._segment
        db.executemany(_INSERT, [(run, body, digest) for body, digest in records])
        first = db.execute("SELECT last_insert_rowid()").fetchone()[0] - len(records) + 1 if segments else 0
        if pages:
            db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?)", pages.items())
        for index, (body, _) in enumerate(records):
            if index in segments:
                segment = first + index
                db.execute("INSERT INTO segments VALUES (?, ?, ?)", (segment, run, segments[index]))
            db.executemany(_USE, [(segment, digest) for digest in pages_named(body)])
        if pages:  # The record that names a new page may be in the next transaction.
            db.executemany(_USE, [(segment, digest) for digest in pages])
        if memories:
            now = int(time.time() * 1000)
            encoded = [(key, now, msgspec.json.encode(memory)) for key, memory in memories.items()]
            db.executemany("INSERT OR REPLACE INTO memories VALUES (?, ?, ?)", encoded)
        return segment

    def _is_wal_full(self) -> bool:
        """The file is measured, not our own writes counted, since every process adds to it."""
        self._bytes_until_look = _WAL_LOOK_BYTES
        self._wal_bytes = database.read_settings(self._db).wal_bytes
        return database.wal_size(self._real_path) > self._wal_bytes

    def _tidy_if_due(self) -> None:
        if self._must_tidy:
            self._must_tidy = False
            with suppress(sqlite3.Error):  # The write that follows says what is wrong.
                if not database.restart_wal(self._db, self._wal_bytes):
                    self._bytes_until_look = self._wal_bytes // 4
