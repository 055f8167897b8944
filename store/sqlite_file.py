"""A connection to a SQLite file in WAL mode that is safe across forks, backups, renames and deletions.

- Forks. SQLite tracks locks per process, so a child that inherits a connection believes that it holds the
  parent's locks. A fork therefore waits until no connection is in use, and the child closes them all.
- Backups. `locks` holds a second set of locks, which closing another descriptor does not release.
- Renames and deletions. Each write first checks that the files at the path are the ones that are open. If
  not, the write-ahead log is moved into the old file, and the connection opens what is now at the path.
"""

import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from mcpledger.store import locks
from mcpledger.store.files import file_lock, live_folder, make_private_folder, replacing
from mcpledger.store.locks import FileId, LockableFile, file_id

LOCK_WAIT_S = 10
_READERS_WAIT_S = 0.05
_POLL_S = 0.002
_FRAME_COUNT_OFFSET = 16  # In the WAL's index: https://sqlite.org/walformat.html#the_mxframe_field

_opening = threading.RLock()  # Guards the next two. Taken after a connection's own lock.
_files = locks.OpenFiles()
_connections: "weakref.WeakSet[SqliteFile]" = weakref.WeakSet()
_held_for_fork: list[ExitStack] = []


class Busy(Exception):
    """A write that was told not to wait would have to: for another writer, or for the disk."""


class SqliteFile:
    """One connection, which any thread may use. It is read-only unless it has a `prepare` step."""

    def __init__(self, path: Path, prepare: Callable[[], None] | None = None, *, fsync: bool = False) -> None:
        self.path = path.absolute()
        self.generation = 0  # Rises each time that the file is opened.
        self.wal_bytes = 2**20  # `transaction` checkpoints a larger WAL, unless this is 0.
        self.is_shared = True  # With a writer in another process, when `look_for_other_writers` last ran.
        self.lock = threading.RLock()  # Held while SQLite is in use, and throughout a write.
        self._prepare, self._fsync = prepare, fsync
        self._db: sqlite3.Connection | None = None
        self._file: LockableFile | None = None
        self._index: LockableFile | None = None
        self._ids: dict[str, FileId | None] = {}  # By path: the database, its WAL and the WAL's index.
        self._name = str(self.path)
        self._is_closed = False
        self._waits, self._has_locked_processes = True, False
        with _opening:
            _connections.add(self)
        self._connect()

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run one statement and return all of its rows. Statements that write belong inside `transaction`."""
        with self.lock:
            return (self._db or self._connect()).execute(sql, values).fetchall()

    def value(self, sql: str, values: Sequence[object] = ()) -> Any:
        """The first column of the first row, or None if there is no row."""
        rows = self.execute(sql, values)
        return rows[0][0] if rows else None

    def insert(self, sql: str, values: Sequence[object]) -> int:
        """Run an INSERT during a write, and return the new row's id."""
        return (self._db or self._connect()).execute(sql, values).lastrowid or 0

    def script(self, sql: str) -> None:
        with self.lock:
            (self._db or self._connect()).executescript(sql)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Write to the database that is now at the path, all or nothing."""
        with self.writing():
            if self.wal_bytes and wal_size(self.path) > self.wal_bytes:
                self.execute(f"PRAGMA journal_size_limit = {self.wal_bytes}")
                self.checkpoint()
            with self.atomic():
                yield

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """A transaction inside `writing`."""
        with self._db or self._connect() as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def writing(self, *, wait: bool = True, check: bool = True) -> Iterator[None]:
        """Be the only writer of the file that is now at the path.

        A write that may not `wait` raises `Busy` instead. System calls are its main cost, so unless the
        file `is_shared` it takes no lock between processes, and `check=False` skips the check of the path.
        """
        if not self.lock.acquire(wait):
            raise Busy
        try:
            if wait:
                self._wait_until_writer()
            elif self._db is None or not self._try_lock_file(self.is_shared):
                raise Busy
            try:
                if not wait and (check or self.is_shared) and not self._is_untouched():
                    raise Busy
                self._set_waits(wait)
                yield
            finally:
                self._unlock_file()
        finally:
            self.lock.release()

    def is_unchanged(self) -> bool:
        """As `is_current`, and nobody else has written to the database itself, as opposed to its WAL."""
        return self.is_current() and self._is_untouched() and not self._is_wal_emptied()

    def look_for_other_writers(self) -> None:
        self.is_shared = self._file is None or self._file.has_other_writers()

    def is_current(self) -> bool:
        """Whether the files at the path are still the ones that this connection has open."""
        return self._db is not None and all(file_id(path) == known for path, known in self._ids.items())

    def checkpoint(self) -> bool:
        """Move the WAL into the database, inside `writing`.

        Returns False if a reader was in the way.
        """
        # Before SQLite 3.51.3, a checkpoint beside a writer can lose commits. Every mode of checkpoint runs
        # anyway when it cannot get the write lock, so a second connection holds that lock meanwhile.
        with closing(self._open("mode=rw")) as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            return self._copy_wal(_READERS_WAIT_S)

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            if self._prepare is not None and self._db is not None and not self.is_unchanged():
                with suppress(sqlite3.Error, OSError):
                    if self._lock_if_current():
                        self._unlock_file()
            self.disconnect()

    def disconnect(self, *, is_inherited: bool = False) -> None:
        """Close the file until the next use."""
        with self.lock:
            if self._db is None:
                return
            # SQLite's last connection checkpoints and deletes the WAL, unless a lock keeps it from that.
            if not is_inherited and self.is_current():
                self._unshare()
            self._db.close()
            self._db = None
            if not is_inherited:
                self._unshare()
                with _opening:
                    _files.close_unused()
            self._file = self._index = None

    def has_outdated_wal(self, database: FileId | None) -> bool:
        """Whether this connection has that database open, with a WAL that is no longer the one beside it."""
        return self._db is not None and self._ids[self._name] == database and not self.is_current()

    def _connect(self) -> sqlite3.Connection:
        with self.lock:
            if self._is_closed:
                raise sqlite3.ProgrammingError("it has been closed")
            if self._prepare is not None:
                self._prepare()
            elif self._ids and file_id(self.path) != self._ids[self._name]:
                raise sqlite3.OperationalError("it was replaced while it was being read")
            real = self.path.resolve()
            self._wal, self._shm = f"{real}-wal", f"{real}-shm"
            self._stamp = live_folder(real) / "checkpoint"
            if not _poll(self._has_own_wal, LOCK_WAIT_S):
                raise sqlite3.OperationalError(
                    "it was replaced or lost its -wal file, and a program still has the old one open"
                )
            self._disconnect_outdated()
            # Reading makes two files beside the database. Where nobody can, nobody writes either.
            is_archived = not os.access(real.parent, os.W_OK) and file_id(self._wal) is None
            db = self._open("mode=rw" if self._prepare else f"mode=ro{'&immutable=1' * is_archived}")
            try:
                self._configure(db)
                self._share()
            except BaseException:
                self._unshare()
                db.close()
                with _opening:
                    _files.close_unused()
                raise
            self._db, self._waits = db, True
            self.generation += 1
            return db

    def _open(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.resolve().as_uri()}?{mode}"
        return sqlite3.connect(
            uri, uri=True, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False
        )

    def _configure(self, db: sqlite3.Connection) -> None:
        if self._prepare is None:
            db.execute("PRAGMA writable_schema = ON")  # Else SQLite refuses all of a file that lacks its end.
        else:
            db.execute("PRAGMA journal_mode = WAL")  # A copy made by VACUUM INTO has lost this.
            db.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
            db.execute(f"PRAGMA fullfsync = {int(self._fsync)}")  # On macOS, fsync stops at the disk's cache.
            db.execute("PRAGMA wal_autocheckpoint = 0")  # `checkpoint` does it safely.
        db.execute("PRAGMA user_version")  # The first read opens the WAL.

    def _share(self) -> None:
        self._ids = {path: file_id(path) for path in (self._name, self._wal, self._shm)}
        self._version = _version_of(os.stat(self._name))
        with _opening:
            self._file, self._index = _files.get(self._name), _files.get(self._shm)
            if self._file is not None and self._index is not None:
                self._file.share(locks.DATABASE_IN_USE, self)
                self._index.share(locks.INDEX_IN_USE, self)
                if self._prepare is not None:
                    self._file.share(locks.WAL_IN_USE, self)
                    self._index.share(locks.WAL_IN_USE, self)
            elif self._prepare is not None:
                raise sqlite3.OperationalError("it was removed while it was being opened")

    def _unshare(self) -> None:
        with _opening:
            for file in (self._index, self._file):
                if file is not None:
                    file.unshare(self)

    def _has_own_wal(self) -> bool:
        """False while a writer has yet to notice that the database, its WAL or its index is gone."""
        with _opening:
            file, index = _files.get(self._name), _files.get(self._shm)
            if file is None:
                return True
            if index is None or file_id(self._wal) is None:
                return not file.is_locked(locks.WAL_IN_USE)
            return not index.is_locked(locks.WAL_IN_USE) or file.is_locked(locks.WAL_IN_USE)

    def _disconnect_outdated(self) -> None:
        """A process's connections to a file share one WAL index, so all must leave an old one."""
        database = file_id(self._name)
        with _opening:
            outdated = [other for other in _connections if other.has_outdated_wal(database)]
        for other in outdated:
            with other.lock:
                if other.has_outdated_wal(database):
                    other.disconnect()

    def _wait_until_writer(self) -> None:
        self._set_waits(True)
        while not self._lock_if_current():
            self._connect()

    def _set_waits(self, waits: bool) -> None:
        db = self._db or self._connect()
        if waits != self._waits:
            db.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000 * waits}")
            self._waits = waits

    def _try_lock_file(self, against_processes: bool = True) -> bool:
        file = self._file
        assert file is not None
        if not file.threads.acquire(False):
            return False
        try:
            self._has_locked_processes = against_processes and file.try_lock_writer()
        except BaseException:
            file.threads.release()
            raise
        if against_processes and not self._has_locked_processes:
            file.threads.release()
            return False
        return True

    def _unlock_file(self) -> None:
        assert self._file is not None
        if self._has_locked_processes:
            self._file.unlock_writer()
        self._file.threads.release()

    def _lock_if_current(self) -> bool:
        """Lock the file. If it is not the one at the path, save its WAL, disconnect and return False."""
        if not _poll(self._try_lock_file, LOCK_WAIT_S):
            raise sqlite3.OperationalError("database is locked")
        try:
            is_overwritten = self._is_overwritten()
            if self.is_current() and not is_overwritten:
                return True
            self._leave_wal(is_overwritten)
        except BaseException:
            self._unlock_file()
            raise
        self._unlock_file()
        self.disconnect()
        return False

    def _is_untouched(self) -> bool:
        """A check in two system calls. Whoever replaces the WAL also changes the database's time."""
        try:
            is_emptied = not os.stat(self._wal).st_size and self._is_wal_emptied()
            return not is_emptied and _version_of(os.stat(self._name)) == self._version
        except OSError:
            return False

    def _is_wal_emptied(self) -> bool:
        """Whether the WAL has lost its header though its index counts frames."""
        if _has_header(self._wal) or self._index is None:
            return False
        with _opening:
            os.lseek(self._index.descriptor, _FRAME_COUNT_OFFSET, os.SEEK_SET)
            has_frames = any(os.read(self._index.descriptor, 4))
        return has_frames and not _has_header(self._wal)  # A writer may have begun it meanwhile.

    def _is_overwritten(self) -> bool:
        """Whether the database or its WAL was emptied or copied over in place, so that they do not fit."""
        if file_id(self._name) != self._ids[self._name] or self._was_wal_replaced():
            return False
        status = os.stat(self._name)
        if not status.st_size or (self.is_current() and self._is_wal_emptied()):
            return True
        version = _version_of(status)
        if version != self._version and str(version) != self._read_stamp():  # Not by one of our checkpoints.
            try:
                self.execute("PRAGMA shrink_memory")
                if self.value("PRAGMA integrity_check(1)") != "ok":
                    return True
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):
                    raise
                return True
        self._version = version
        return False

    def _read_stamp(self) -> str:
        with suppress(OSError):
            return self._stamp.read_text("ascii", errors="replace")
        return ""

    def _was_wal_replaced(self) -> bool:
        """Whether another writer has already dealt with the old WAL, and begun a new one."""
        return file_id(self._shm) not in (None, self._ids[self._shm])

    def _leave_wal(self, is_overwritten: bool) -> None:
        """Keep what is in the WAL, and keep SQLite from applying it to the next database at the path."""
        assert self._file is not None
        is_in_place = file_id(self._name) == self._ids[self._name]
        if is_in_place and self._was_wal_replaced():
            return
        is_deleted = not os.fstat(self._file.descriptor).st_nlink
        if not (is_deleted or is_overwritten or self._copy_wal(LOCK_WAIT_S)):
            raise sqlite3.OperationalError("it was moved, and a long read holds back its newest records")
        if is_in_place:
            os.utime(self._name)  # Other writers' quick check then fails.
        if is_overwritten and file_id(self._wal) == self._ids[self._wal]:
            os.replace(self._wal, f"{self._wal}.old")
        for path in (self._wal, self._shm):
            if file_id(path) == self._ids[path]:
                Path(path).unlink(missing_ok=True)
            if is_in_place and file_id(path) is None:
                Path(path).touch(0o600)  # Tells those who wait in `_has_own_wal` that they may go on.

    def _copy_wal(self, timeout: float) -> bool:
        def is_copied() -> bool:
            [(is_busy, frames, copied)] = self.execute("PRAGMA wal_checkpoint(PASSIVE)")
            return not is_busy and frames == copied

        try:
            return _poll(is_copied, timeout)
        finally:
            if file_id(self._name) == self._ids[self._name]:
                self._version = _version_of(os.stat(self._name))
                with suppress(OSError):  # Without the stamp, other writers check the whole file once.
                    make_private_folder(self._stamp.parent)
                    self._stamp.touch(0o600)
                    self._stamp.write_text(str(self._version), "ascii")


def wal_size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return os.stat(f"{path.resolve()}-wal").st_size
    return 0


def _version_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _has_header(wal: str) -> bool:
    # SQLite holds no lock on a WAL that closing this could release. A deleted one is still whole.
    with suppress(OSError), open(wal, "rb", buffering=0) as file:
        return any(file.read(4))
    return True


def _poll(is_done: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True


def create_if_missing(path: Path, schema: str) -> None:
    """Make a database from an SQL script. It appears whole or not at all, whoever races or is killed."""
    path = path.resolve()

    def is_vacant() -> bool:
        return not path.exists() or (path.is_file() and not path.stat().st_size)

    if not is_vacant():
        return
    make_private_folder(live_folder(path))
    with file_lock(live_folder(path) / "creating").acquire(timeout=LOCK_WAIT_S, poll_interval=_POLL_S):
        if is_vacant():
            # SQLite would apply the WAL of a deleted database to the new one.
            for suffix in ("-shm", "-wal"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            with replacing(path) as draft, closing(sqlite3.connect(draft, isolation_level=None)) as db:
                db.executescript(f"{schema}; PRAGMA journal_mode = WAL")


def _before_fork() -> None:
    """Wait until no other thread is inside SQLite or a write. Backing off avoids a deadlock with them."""
    while True:
        with ExitStack() as held:
            held.enter_context(_opening)
            for connection in list(_connections):
                if not connection.lock.acquire(timeout=_READERS_WAIT_S):
                    break
                held.callback(connection.lock.release)
            else:
                _held_for_fork.append(held.pop_all())
                return
        time.sleep(_POLL_S)


def _after_fork_in_parent() -> None:
    _held_for_fork.pop().close()


def _after_fork_in_child() -> None:
    with _held_for_fork.pop():
        for connection in list(_connections):
            connection.disconnect(is_inherited=True)
        _files.close_inherited()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
