"""Replays a large file on several cores. A segment opens with a checkpoint, so it can be replayed alone.

Each worker replays the segments that open in its part of the file. Unless every record then matches, the
file is replayed again in one process, which reports the differences in order.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.inputs import Observed
from mcpledger.replay.bundle import Bundle, is_checkpoint, open_recording
from mcpledger.replay.replayer import Report, replay_rows
from mcpledger.store.base import Log, Row
from mcpledger.store.sqlite import SqliteLog

PART_RECORDS = 5_000  # The least that one worker gets at a time.
_PARTS_MIN = 6  # Fewer are done before a process has started.
_WORKERS_MAX = 8


def replay_file(path: Path) -> Report:
    """As `replay_rows`. It starts processes, so it is for the command line and not for an embedder."""
    with closing(open_recording(path)) as log:
        assert isinstance(log, SqliteLog | Bundle)
        with suppress(LogUnavailable):
            bounds = _part_bounds(log)
            if len(bounds) > _PARTS_MIN:
                report = _replay_in_parallel(log if isinstance(log, Bundle) else path, bounds)
                if report is not None:
                    return report
        return replay_rows(log.rows(), log.page)


def _part_bounds(log: SqliteLog | Bundle) -> list[int]:
    """Each part is the records after one bound, up to the next."""
    bounds, last = [0], log.last_seq()
    for seq in sorted(log.checkpoints(0, last)):
        if seq > bounds[-1] + PART_RECORDS:
            bounds.append(seq - 1)
    return [*bounds, last]


def _replay_in_parallel(source: Path | Bundle, bounds: list[int]) -> Report | None:
    """None unless every record was replayed under today's rules, and matched."""
    workers = min(len(bounds) - 1, os.cpu_count() or 1, _WORKERS_MAX)
    with ProcessPoolExecutor(workers, initializer=_follow_parent) as pool:
        try:
            parts = list(pool.map(partial(_replay_part, source, bounds[-1]), pairwise(bounds)))
        finally:
            pool.shutdown(cancel_futures=True)
    records = sum(count for count, _ in parts)
    return Report(records=records) if sum(matched for _, matched in parts) == records else None


def _replay_part(source: Path | Bundle, last: int, part: tuple[int, int]) -> tuple[int, int]:
    """The number of records in the part, and in the segments that open in it if all of those match."""
    after, until = part
    count = 0

    def rows(log: Log) -> Iterator[Row]:
        nonlocal count
        runs: set[str] = set()
        for row in takewhile(lambda row: row.seq <= until, log.rows(after=after)):
            count += 1
            if is_checkpoint(row):
                runs.add(row.run)
            # An observed record needs no checkpoint, so it belongs to the part that it is in.
            if row.run in runs or _is_observed(row):
                yield row
        for run in runs:
            rest = takewhile(lambda row: row.seq <= last and not is_checkpoint(row), log.rows(run, until))
            yield from (row for row in rest if not _is_observed(row))

    with nullcontext(source) if isinstance(source, Bundle) else closing(SqliteLog(source)) as log:
        report = replay_rows(rows(log), log.page)
    return count, report.records if report == Report(records=report.records) else 0


def _is_observed(row: Row) -> bool:
    return type(row.record().input) is Observed


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive one that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
