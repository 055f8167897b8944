"""The log in a SQLite file, which several processes may write."""

import functools
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.pages import Page, decode_page
from mcpledger.events.records import FORMAT
from mcpledger.events.specs import Memory
from mcpledger.store.files import make_private_folder
from mcpledger.store.presence import Presence
from mcpledger.store.reading import Row

APPLICATION_ID = 0x4D43504C  # "MCPL"
LOCK_WAIT_S = 10
_ROWS_AT_ONCE = 2_000

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE);
CREATE TABLE records (
    seq INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, body BLOB NOT NULL, hash BLOB NOT NULL
);
CREATE INDEX records_by_run ON records (run);
CREATE TABLE segments (
    run INTEGER NOT NULL, seq INTEGER NOT NULL, time INTEGER NOT NULL, PRIMARY KEY (run, seq)
) WITHOUT ROWID;
CREATE TABLE pages (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE memories (key TEXT PRIMARY KEY, memory BLOB NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_RUN_ID = "(SELECT id FROM runs WHERE name = ?)"
_INSERT = "INSERT INTO records (run, body, hash) VALUES (?, ?, ?)"


class SqliteLog:
    """Reads a log. It never writes, and in WAL mode it never waits for a writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.presence = Presence(path.resolve())
        self.page = functools.lru_cache(maxsize=256)(self._read_page)
        if not path.is_file():
            raise LogUnavailable(f"{path} is a folder, not a log" if path.is_dir() else f"no log at {path}")
        with _translated(path, "read"):
            uri = f"{path.resolve().as_uri()}?mode=ro"
            self._db = sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_S, check_same_thread=False)
            try:
                _check_format(self._db, path)
            except BaseException:
                self._db.close()
                raise

    def runs(self) -> list[str]:
        with _translated(self.path, "read"):
            return [name for (name,) in self._db.execute("SELECT name FROM runs ORDER BY id")]

    def live_runs(self) -> list[str]:
        live = [run for run in self.presence.announced() if self.presence.is_live(run)]
        with _translated(self.path, "read"):
            query = "SELECT name FROM runs WHERE name IN (SELECT value FROM json_each(?)) ORDER BY id"
            return [name for (name,) in self._db.execute(query, (msgspec.json.encode(live).decode(),))]

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        query = (
            "SELECT seq, name, CAST(body AS BLOB), hash FROM records LEFT JOIN runs ON runs.id = run WHERE "
        )
        query += f"seq > ? {'' if run is None else f'AND run = {_RUN_ID}'} ORDER BY seq LIMIT {_ROWS_AT_ONCE}"
        # In batches, since a read that stays open keeps the WAL from being reused.
        while True:
            with _translated(self.path, "read"):
                batch = self._db.execute(query, (after,) if run is None else (after, run)).fetchall()
            yield from map(Row._make, batch)
            if len(batch) < _ROWS_AT_ONCE:
                return
            after = batch[-1][0]

    def segment_start(self, run: str, at: int | None = None) -> int:
        query = f"SELECT max(seq) FROM segments WHERE run = {_RUN_ID} AND seq <= ?"
        with _translated(self.path, "read"):
            return int(self._db.execute(query, (run, 2**62 if at is None else at)).fetchone()[0] or 0)

    def memory(self, key: str) -> Memory:
        """The listing cache: a fold over all runs, kept up to date by their writers."""
        with _translated(self.path, "read"):
            found = self._db.execute("SELECT memory FROM memories WHERE key = ?", (key,)).fetchone()
            return msgspec.json.decode(found[0], type=Memory) if found else Memory()

    def close(self) -> None:
        self._db.close()

    def _read_page(self, digest: str) -> Page:
        with _translated(self.path, "read"):
            found = self._db.execute("SELECT content FROM pages WHERE digest = ?", (digest,)).fetchone()
            if found is None:
                raise LogUnavailable(f"the listing {digest} is missing from {self.path}")
            return decode_page(found[0])


class Busy(Exception):
    """Another process is writing."""


class SqliteWriter:
    """Appends one run's records. Only one thread may use it at a time."""

    def __init__(self, path: Path, run: str, *, fsync: bool) -> None:
        self.path = path
        self._presence = Presence(path.resolve())
        with _translated(path, "open"):
            self._db = _connect_for_writing(path)
            try:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
                self._db.execute("PRAGMA wal_autocheckpoint = 0")  # `tidy` does it, off the event loop.
                self._presence.announce(run)
                self._run = self._db.execute("INSERT INTO runs (name) VALUES (?)", (run,)).lastrowid
            except BaseException:
                self.close()
                raise
        self._waits = True

    def write(
        self,
        records: Sequence[tuple[bytes, bytes]],
        segments: Mapping[int, int],
        pages: Mapping[str, bytes],
        memories: Mapping[str, Memory],
        *,
        wait: bool,
    ) -> None:
        """One transaction. `segments` maps the index of each checkpoint to its time."""
        db, run = self._db, self._run
        try:
            if wait != self._waits:
                db.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000 if wait else 0}")
                self._waits = wait
            if len(records) == 1 and not (segments or pages or memories):
                db.execute(_INSERT, (run, *records[0]))
                return
            db.execute("BEGIN IMMEDIATE")
            with db:
                db.executemany(_INSERT, [(run, body, digest) for body, digest in records])
                if segments:
                    first = db.execute("SELECT last_insert_rowid()").fetchone()[0] - len(records) + 1
                    starts = [(run, first + index, time) for index, time in segments.items()]
                    db.executemany("INSERT INTO segments VALUES (?, ?, ?)", starts)
                if pages:
                    db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?)", pages.items())
                if memories:
                    encoded = [(key, msgspec.json.encode(memory)) for key, memory in memories.items()]
                    db.executemany("INSERT OR REPLACE INTO memories VALUES (?, ?)", encoded)
        except sqlite3.Error as error:
            if not wait and getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
                raise Busy from None
            raise LogUnavailable(f"cannot write the log {self.path}: {error}") from None

    def tidy(self) -> None:
        """Move the WAL into the database. This syncs, and so does the next write."""
        with _translated(self.path, "write"):
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        self._db.close()
        self._presence.withdraw()


def _connect_for_writing(path: Path) -> sqlite3.Connection:
    make_private_folder(path.parent)
    # Never open an existing log by hand: closing any descriptor drops this process's SQLite locks on it.
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    if path.is_dir():
        raise LogUnavailable(f"{path} is a folder, not a log")
    db = sqlite3.connect(path, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
    try:
        if _is_blank(db):
            # Changing the journal mode does not wait for others, so those who create a log take turns.
            with FileLock(f"{path}-live/creating", mode=0o600, timeout=LOCK_WAIT_S):
                if _is_blank(db):
                    path.chmod(0o600)
                    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
                    db.execute("PRAGMA journal_mode = WAL")
                    db.executescript(_SCHEMA)
        _check_format(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _is_blank(db: sqlite3.Connection) -> bool:
    return not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        what = "it is empty" if _is_blank(db) else "it is another program's database"
        raise LogUnavailable(f"{path} is not an mcpledger log: {what}")
    found = db.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        raise LogUnavailable(
            f"{path} has log format {found}, and this mcpledger reads up to {FORMAT}: upgrade"
        )


@contextmanager
def _translated(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            raise LogUnavailable(f"{path} is not an mcpledger log: it is no SQLite database") from None
        cause = getattr(error, "strerror", None) or error
        raise LogUnavailable(f"cannot {verb} the log {path}: {cause}") from None
