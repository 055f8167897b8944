"""Replays a large file on several cores: a segment opens with a checkpoint, so it stands alone.

The workers only count records that are decided as they were. Unless that is all of them, the file is
replayed the plain way, which says what is wrong.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec

from mcpledger.actors.machine import Machine, step
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.inputs import Call, Checkpoint, Observed
from mcpledger.events.records import Record
from mcpledger.replay.bundle import Bundle, is_checkpoint, open_recording
from mcpledger.replay.replayer import Report, RunReplayer, replay_rows
from mcpledger.store.base import Log, Row, restore_verdict
from mcpledger.store.sqlite import SqliteLog

SHARE = 5_000  # Numbers of `seq`, at least.
_SHARES_MIN = 6  # Fewer are done before a process has started.
_WORKERS_MAX = 8
_NOWHERE = Row(0, "", b"", b"")


class _Doubt(Exception):
    pass


def replay_file(path: Path) -> Report:
    """As `replay_rows`. It may fork, so it is for the command line and not for an embedder's process."""
    with closing(open_recording(path)) as log:
        assert isinstance(log, SqliteLog | Bundle)
        cuts = _cuts_of(log)
        if len(cuts) <= _SHARES_MIN:
            return replay_rows(log.rows(), log.page)
    source = log if isinstance(log, Bundle) else path  # A connection must not cross a fork.
    with suppress(_Doubt):
        return Report(records=_count_if_all_agree(source, cuts))
    with _opened(source) as log:
        return replay_rows(log.rows(), log.page)


def _cuts_of(log: SqliteLog | Bundle) -> list[int]:
    """Each share is the records after one cut, up to the next."""
    cuts = [0]
    try:
        last = log.last_seq()
        for seq in sorted(log.checkpoints(0, last)):
            if seq > cuts[-1] + SHARE:
                cuts.append(seq - 1)
    except LogUnavailable:
        return []
    return [*cuts, last]


def _count_if_all_agree(source: Path | Bundle, cuts: list[int]) -> int:
    workers = min(len(cuts) - 1, os.cpu_count() or 1, _WORKERS_MAX)
    with ProcessPoolExecutor(workers, initializer=_follow_parent) as pool:
        try:
            counts = list(pool.map(partial(_count_share, source, cuts[-1]), pairwise(cuts)))
        finally:
            pool.shutdown(cancel_futures=True)
    records, agreed = map(sum, zip(*counts, strict=True))
    if agreed != records:  # Some follow no checkpoint.
        raise _Doubt
    return int(records)


def _count_share(source: Path | Bundle, last: int, share: tuple[int, int]) -> tuple[int, int]:
    """How many records it has, and how many agree in the segments that open in it, each to its end."""
    try:
        with _opened(source) as log:
            tally, records = _Tally(log), 0
            for runs, batch in log.decoded(*share):
                tally.follow(zip(runs, batch, strict=True))
                records += len(batch)
            for run in list(tally.runs):
                tally.follow(_rest_of_segment(log, run, share[1], last))
            return records, tally.agreed
    except (LogUnavailable, ValueError, RecursionError):
        raise _Doubt from None


def _rest_of_segment(log: Log, run: str, after: int, last: int) -> Iterator[tuple[str, Record]]:
    for row in log.rows(run, after):
        if row.seq > last or is_checkpoint(row):
            return
        if type((record := row.record()).input) is not Observed:  # Its own share counts that.
            yield run, record


class _Tally:
    def __init__(self, log: Log) -> None:
        self.agreed = 0
        self.runs: dict[str, RunReplayer] = {}
        self._log = log

    def follow(self, records: Iterable[tuple[str, Record]]) -> None:
        to_json, raw, agreed = msgspec.json.Encoder().encode, msgspec.Raw, 0
        current: str | None = None
        machines: Mapping[str, Machine | None] = {}
        for run, record in records:
            if run != current:
                current, machines = run, self.runs[run].machines if run in self.runs else {}
            given = record.input
            if type(given) is Call:
                restore_verdict(record)
            m = machines.get(record.server)
            if m is None or type(given) is Observed:
                self._feed(run, record)
                current = None
                continue
            events, effects = step(m, given, record.time, record.mono)
            if tuple(events) != record.events or raw(to_json(effects)) != record.effects:
                raise _Doubt
            agreed += 1
        self.agreed += agreed

    def _feed(self, run: str, record: Record) -> None:
        if type(record.input) is Checkpoint and run not in self.runs:
            self.runs[run] = RunReplayer(self._log.page)
        if replayer := self.runs.get(run):
            if replayer.feed(_NOWHERE, record) or replayer.report.skipped or not replayer.has_same_rules:
                raise _Doubt
            if replayer.has_ended:
                del self.runs[run]
        self.agreed += replayer is not None or type(record.input) is Observed


def _opened(source: Path | Bundle) -> "nullcontext[Bundle] | closing[SqliteLog]":
    return nullcontext(source) if isinstance(source, Bundle) else closing(SqliteLog(source))


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive one that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
