"""What the whole-host simulator does to a running host's log: it fills, removes, copies and forks."""

import os
import shutil
import sqlite3
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from mcpledger.actors.platforms import FORK
from mcpledger.audit.verifier import verify
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.inputs import Observed
from mcpledger.events.pages import Page
from mcpledger.events.records import Record, encode
from mcpledger.replay.simulation.invariants import Violation
from mcpledger.store.base import COMMAND, Row
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.writer import Batch, RunMissing, SqliteWriter

_WORKERS_RECORD = encode(Record(0, 0, "forked-worker", Observed()))


class FaultyWriter(SqliteWriter):
    """A log's writer with faults to inject. It keeps what the removed files held, for the checks."""

    def __init__(self, path: Path, run: str, *, fsync: bool) -> None:
        super().__init__(path, run, fsync=fsync)
        self.is_disk_full = False
        self.pages: dict[str, Page] = {}
        self._earlier: list[Path | list[Row]] = []  # A renamed log, or the rows of a deleted one.
        self._workers: list[tuple[int, int]] = []  # A process, and the pipe that tells it to write.
        self.violations: list[Violation] = []

    def write(self, batch: Batch, *, wait: bool) -> None:
        if self.is_disk_full:
            raise LogUnavailable("the disk is full")
        super().write(batch, wait=wait)

    def delete_folder(self) -> None:
        self._earlier.append(self._verified_rows(self.path))
        shutil.rmtree(self.path.parent)

    def rotate(self) -> None:
        self._earlier.append(self.path.rename(self.path.parent.with_name(f"{len(self._earlier)}.db")))

    def delete_wal(self) -> None:
        Path(f"{self.path}-wal").unlink()

    def copy(self) -> None:
        """Back the log up in the host's process, then let another process open and close it."""

        def visit() -> None:
            with closing(sqlite3.connect(self.path)) as db:
                db.execute("PRAGMA user_version")

        copy = Path(shutil.copytree(self.path.parent, self.path.parent.with_name("copy")))
        if FORK is not None:
            os.waitpid(_fork(visit), 0)
        is_harmless = self.is_in_place() and self._verified_rows(copy / self.path.name)
        shutil.rmtree(copy)
        if not is_harmless:
            self._report("a copy of the log made the host lose its write-ahead log")

    def fork(self) -> None:
        """Start a worker that opens the log now, and writes to it after the host has closed."""
        if FORK is None:
            return
        (has_opened, opened), (may_write, write_now) = os.pipe(), os.pipe()

        def work() -> None:
            os.close(write_now)
            writer = SqliteWriter(self.path, f"{COMMAND}{len(self._workers)}", fsync=False)
            os.write(opened, b".")
            os.read(may_write, 1)
            batch = Batch([_WORKERS_RECORD], segments={0: 0})
            try:
                writer.write(batch, wait=True)
            except RunMissing:
                writer.start_new_run()
                writer.write(batch, wait=True)

        self._workers.append((_fork(work), write_now))
        os.close(opened)
        os.close(may_write)
        os.read(has_opened, 1)
        os.close(has_opened)

    def end_workers(self) -> None:
        for pid, write_now in self._workers:
            with suppress(BrokenPipeError):
                os.write(write_now, b".")
            os.close(write_now)
            os.waitpid(pid, 0)

    def all_rows(self) -> list[Row]:
        """The host's records in every file that was ever at the path, numbered as one log."""
        files = [file if isinstance(file, list) else self._verified_rows(file) for file in self._earlier]
        rows = [row for file in (*files, self._verified_rows(self.path)) for row in file]
        if sum(row.body == _WORKERS_RECORD for row in rows) != len(self._workers):
            self._report("a forked worker's record is not in the log")
        hosts = (row for row in rows if row.body != _WORKERS_RECORD)
        return [row._replace(seq=seq) for seq, row in enumerate(hosts, 1)]

    def _report(self, detail: str) -> None:
        self.violations.append(Violation("on-record", detail))

    def _verified_rows(self, path: Path) -> list[Row]:
        with closing(SqliteLog(path)) as log:
            if damage := verify(log).damage:
                self._report(f"{path.name}: {damage.reason}")
            self.pages |= {digest: log.page(digest) for digest in log.page_digests()}
            return list(log.rows())


def _fork(work: Callable[[], None]) -> int:
    assert FORK is not None
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About idle threads.
        pid = FORK()
    if not pid:
        try:
            work()
        finally:
            os._exit(0)
    return pid
