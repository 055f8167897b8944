"""Replays a large file on several cores: a segment opens with a checkpoint, so it stands alone."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.runs import RunEnded
from mcpledger.replay.bundle import Bundle, is_checkpoint, open_recording
from mcpledger.replay.replayer import DIVERGENCES_KEPT, Report, replay_rows
from mcpledger.store.reading import Log, Row
from mcpledger.store.sqlite import SqliteLog

SHARE = 10_000  # Numbers of `seq`.
_SHARES_MIN = 4  # Fewer are done before a process has started.
_WORKERS_MAX = 8
_END = 2**62


class Share(NamedTuple):
    """The segments that open in a range of `seq`, each to its end."""

    start: int
    end: int


def replay_file(path: Path) -> Report:
    """As `replay_rows`. It may fork, so it is for the command line and not for an embedder's process."""
    with closing(open_recording(path)) as log:
        assert isinstance(log, SqliteLog | Bundle)
        shares = _shares_of(log)
        workers = min(len(shares), os.cpu_count() or 1, _WORKERS_MAX)
        if workers == 1 or len(shares) < _SHARES_MIN:
            return replay_rows(log.rows(), log.page)
    source = log if isinstance(log, Bundle) else path  # A connection must not cross a fork.
    with ProcessPoolExecutor(workers, initializer=_follow_parent) as pool:
        try:
            return _added_up(source, shares, pool.map(partial(_try_share, source), shares))
        finally:
            pool.shutdown(cancel_futures=True)


def _shares_of(log: SqliteLog | Bundle) -> list[Share]:
    cuts = [0]
    with suppress(LogUnavailable):  # The records may be readable all the same.
        for seq in sorted(log.checkpoints(0, _END)):
            if seq >= cuts[-1] + SHARE:
                cuts.append(seq)
    return [Share(*ends) for ends in pairwise([*cuts, _END])]


def _added_up(source: Path | Bundle, shares: list[Share], tried: Iterator[Report | None]) -> Report:
    total = Report()
    with _opened(source) as log:
        for share, report in zip(shares, tried, strict=True):
            # Damage, other rules and a lost checkpoint each keep a segment from standing alone.
            if report is None or report.other_rules or (report.skipped and not report.diverged):
                return replay_rows(log.rows(), log.page)
            if report.diverged and len(total.divergences) < DIVERGENCES_KEPT:
                report = replay_rows(_rows_of(log, share), log.page)
            total.records += report.records
            total.diverged += report.diverged
            total.skipped += report.skipped
            total.divergences += report.divergences
    total.divergences = sorted(total.divergences, key=lambda one: one.seq)[:DIVERGENCES_KEPT]
    return total


def _try_share(source: Path | Bundle, share: Share) -> Report | None:
    """Only counts come back. The parent meets damage and divergences again, to tell of them."""
    try:
        with _opened(source) as log:
            report = replay_rows(_rows_of(log, share), log.page)
    except LogUnavailable:
        return None
    report.divergences.clear()
    return report


def _rows_of(log: Log, share: Share) -> Iterator[Row]:
    ours: dict[str, Row] = {}  # Each run's latest.
    earlier: set[str] = set()  # Runs that began this range in a segment of an earlier share.
    end = share.end
    for row in log.rows(after=max(0, share.start - 1)):
        seq, run, _, _ = row
        if seq >= end:
            break
        may_be_earlier = run not in ours and not is_checkpoint(row)
        if may_be_earlier and (run in earlier or 0 < log.segment_start(run, seq) < share.start):
            earlier.add(run)
            continue
        ours[run] = row
        yield row
    for run, last in ours.items():
        if RunEnded() not in last.entry().events:
            yield from _rest_of_segment(log, run, end)


def _rest_of_segment(log: Log, run: str, start: int) -> Iterator[Row]:
    for row in log.rows(run, start - 1) if log.segment_start(run, start - 1) else ():
        if is_checkpoint(row):
            return
        yield row


def _opened(source: Path | Bundle) -> AbstractContextManager[Log]:
    if isinstance(source, Bundle):
        return nullcontext(source)
    return closing(SqliteLog(source, reads_ahead=False))  # No core is spare for that.


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive one that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
