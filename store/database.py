"""The SQLite file of a log: its tables, how it is made and opened, and its write-ahead log."""

import functools
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.limits import KIB, MIB
from mcpledger.events.records import FORMAT
from mcpledger.store.base import LogDamaged
from mcpledger.store.files import make_private_folder
from mcpledger.store.presence import Presence

APPLICATION_ID = 0x4D43504C  # "MCPL"
LOCK_WAIT_S = 10
PAGE_BYTES = 4096
_READERS_WAIT_MS = 50

# Retention adds its own record before it removes any, so the highest `seq` stays and none is used twice.
_SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE);
CREATE TABLE records (seq INTEGER PRIMARY KEY, run INTEGER NOT NULL, body BLOB NOT NULL, hash BLOB NOT NULL);
CREATE INDEX records_by_run ON records (run);
CREATE TABLE segments (seq INTEGER PRIMARY KEY, run INTEGER NOT NULL, time INTEGER NOT NULL);
CREATE INDEX segments_by_run ON segments (run);
CREATE TABLE pages (digest TEXT PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE uses (segment INTEGER, digest TEXT, PRIMARY KEY (segment, digest)) WITHOUT ROWID;
CREATE INDEX uses_by_digest ON uses (digest);
CREATE TABLE memories (key TEXT PRIMARY KEY, time INTEGER NOT NULL, memory BLOB NOT NULL);
CREATE TABLE settings (name TEXT PRIMARY KEY, value REAL NOT NULL) WITHOUT ROWID;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
PRAGMA journal_mode = WAL;
"""


class LogSettings(NamedTuple):
    """These live in the log, so that every process that opens it keeps the same bounds."""

    max_bytes: float = 1024 * MIB
    max_age: float = 365 * 86_400  # Seconds.
    shipped: float = float("inf")  # The `seq` up to which the fleet has this log, once it is being shipped.

    @property
    def wal_bytes(self) -> int:
        """The part of `max_bytes` that is set aside for the write-ahead log."""
        return int(min(32 * MIB, max(self.max_bytes / 8, 256 * KIB)))


def read_settings(db: sqlite3.Connection) -> LogSettings:
    stored = db.execute("SELECT name, value FROM settings").fetchall()
    return LogSettings(**{name: value for name, value in stored if name in LogSettings._fields})


def save_settings(path: Path, **values: float) -> None:
    with translated(path, "write"), closing(connect_to_write(path)) as db:
        db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", values.items())


def connect_to_read(path: Path) -> sqlite3.Connection:
    if not path.is_file():
        kind = "a folder, not a log" if path.is_dir() else "no ordinary file"
        raise LogUnavailable(f"{path} is {kind}" if path.exists() else f"no log at {path}")
    real = path.resolve()
    # Reading makes two files beside the log. Where nobody can, as on an archive's disk, nobody writes either.
    is_archived = not os.access(real.parent, os.W_OK) and not _wal_of(real).exists()
    uri = f"{real.as_uri()}?mode=ro{'&immutable=1' * is_archived}"
    db = sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
    try:
        _require_json()
        db.execute("PRAGMA writable_schema = ON")  # Else SQLite refuses all of a file that lacks its end.
        _check_format(db, path)
    except BaseException:
        db.close()
        raise
    return db


def connect_to_write(path: Path, *, fsync: bool = False) -> sqlite3.Connection:
    # Judged by a reader first: a connection that may write mends journals, even another program's.
    with closing(connect_to_read(path)):
        uri = f"{path.resolve().as_uri()}?mode=rw"
        db = sqlite3.connect(
            uri, uri=True, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
            db.execute(f"PRAGMA fullfsync = {int(fsync)}")  # On macOS, fsync stops at the drive's cache.
            db.execute("PRAGMA wal_autocheckpoint = 0")  # `restart_wal` does it, off the event loop.
            read_settings(db)
        except BaseException:
            db.close()
            raise
    return db


def create_if_missing(path: Path) -> None:
    """A log appears whole or not at all, whoever races for it and whenever they are killed."""
    real = path.resolve()
    if not _is_vacant(real):
        return
    make_private_folder(real.parent)
    with Presence(real).lock_for_creating(LOCK_WAIT_S) as draft:
        if _is_vacant(real):
            # SQLite would apply the WAL of a deleted log to the new one.
            for leftover in (draft, real.with_name(f"{real.name}-shm"), _wal_of(real)):
                leftover.unlink(missing_ok=True)
            draft.touch(0o600)
            with closing(sqlite3.connect(draft, isolation_level=None)) as db:
                db.executescript(_SCHEMA)
            draft.replace(real)


def wal_size(path: Path) -> int:
    try:
        return _wal_of(path).stat().st_size
    except FileNotFoundError:
        return 0


def restart_wal(db: sqlite3.Connection, keep_bytes: int) -> bool:
    """Move the WAL into the database, so that the next write starts it afresh. Both of those sync.

    Returns False if a reader or writer was in the way.
    """
    db.execute(f"PRAGMA journal_size_limit = {keep_bytes}")
    # Other writers wait meanwhile. Before SQLite 3.51.3, a checkpoint beside a writer can lose commits.
    db.execute(f"PRAGMA busy_timeout = {_READERS_WAIT_MS}")
    try:
        return not db.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()[0]
    finally:
        db.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000}")


@contextmanager
def translated(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, msgspec.DecodeError, UnicodeError) as error:
        raise explained(error, path, verb) from None


def explained(error: Exception, path: Path, verb: str) -> LogUnavailable:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_NOTADB:
        return LogUnavailable(f"{path} is not an mcpledger log: it is no SQLite database")
    if code == sqlite3.SQLITE_CORRUPT:
        return damaged(path, "" if verb == "read" else "; move it away, and a new one is started")
    return LogUnavailable(f"cannot {verb} the log {path}: {getattr(error, 'strerror', None) or error}")


def damaged(path: Path, advice: str = "") -> LogDamaged:
    return LogDamaged(f"the log {path} is damaged, or was not copied to its end{advice}")


def _wal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _is_vacant(path: Path) -> bool:
    # Never open an existing log by hand: closing any descriptor drops this process's SQLite locks on it.
    return not path.exists() or (path.is_file() and not path.stat().st_size)


@functools.cache
def _require_json() -> None:
    """Built in since SQLite 3.38, and an option from 3.9. Nothing else that the log uses is as new."""
    with closing(sqlite3.connect(":memory:")) as db:
        try:
            db.execute("SELECT json_group_array(value) FROM json_each('[]')")
        except sqlite3.OperationalError:
            cause = (
                f"this Python's SQLite {sqlite3.sqlite_version} lacks the JSON functions that the log needs"
            )
            raise LogUnavailable(f"{cause}; use a Python with SQLite 3.38 or newer") from None


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        what = "it is another program's database" if path.stat().st_size else "it is empty"
        raise LogUnavailable(f"{path} is not an mcpledger log: {what}")
    refuse_newer(db.execute("PRAGMA user_version").fetchone()[0], str(path))


def refuse_newer(found: int, where: str) -> None:
    if found > FORMAT:
        raise LogUnavailable(
            f"{where} has log format {found}, and this mcpledger reads up to {FORMAT}: upgrade"
        )
