"""Finds the run and the record that a time or a `seq` refers to."""

from mcpledger.store.base import COMMAND, RETENTION, Log, Store

Moment = tuple[str, int | None]  # A run, and its last record that counts, or None for all.


def at_seq(log: Log, seq: int, run: str | None = None) -> Moment | None:
    """The moment at a record, by default in that record's own run."""
    row = next(log.rows(after=seq - 1), None)
    if run is None and row is not None and row.seq == seq:
        if row.run.startswith((RETENTION, COMMAND)):
            return at_time(log, row.entry().time)
        run = row.run
    return (run, seq) if run is not None and log.segment_start(run, seq) else None


def at_time(log: Log, time: float, run: str | None = None) -> Moment | None:
    """The moment at a time in milliseconds, by default in the newest run that had begun by then.

    A run that was live at that time is preferred to one that had ended.
    """
    live, last_before = log.live_runs(), None
    for candidate in [run] if run else reversed(log.runs()):
        seq, goes_on = _last_until(log, candidate, time)
        if seq and (goes_on or candidate in live):
            return candidate, seq
        if seq:
            last_before = last_before or (candidate, None)
    return last_before


def whole_since(log: Log, run: str | None = None) -> int | None:
    """The time before which retention has removed records, if it has removed any of this log or run."""
    if not isinstance(log, Store):
        return None
    anchors, total, horizon = log.removals()
    if not total or (run is not None and run not in dict(anchors)):
        return None
    return next((row.entry().time for row in log.rows(run, 0 if run else horizon)), None)


def _last_until(log: Log, run: str, time: float) -> tuple[int, bool]:
    """The run's last record up to then, or 0, and whether more follow."""
    start = log.segment_start(run)
    while start and _time_at(log, run, start) > time:
        start = log.segment_start(run, start - 1)
    seq = 0
    for row in log.rows(run, start - 1) if start else ():
        if row.entry().time > time:
            return seq, True
        seq = row.seq
    return seq, False


def _time_at(log: Log, run: str, seq: int) -> int:
    return next((row.entry().time for row in log.rows(run, seq - 1)), 0)
