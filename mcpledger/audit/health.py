"""How each server has fared: its outages, and its calls' errors and latency."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec import Struct

from mcpledger.audit.reader import Run, Span, Walk
from mcpledger.events.kinds.lifecycle import Expired
from mcpledger.events.kinds.runs import RunEnded
from mcpledger.events.kinds.traffic import CallEnded

_DOWN = ("reconnecting", "failed", "needs-auth")
_EXACT_BELOW_MS = 1_000


class Health(Struct, gc=False):
    server: str
    uptime: float | None  # The share of `up_ms` in it and `down_ms` together.
    up_ms: int
    down_ms: int
    outages: int
    reconnects: int  # Outages that ended in a connection.
    expiries: int
    recover_p50_ms: int | None
    recover_max_ms: int | None
    calls: int  # Those that a gate denied say nothing of the server, and are left out.
    errors: int
    error_rate: float | None
    p50_ms: int | None
    p95_ms: int | None
    p99_ms: int | None


class Durations:
    """Exact under a second, and to three digits above, so that its size has a bound."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, ms: int) -> None:
        self.counts[ms if ms < _EXACT_BELOW_MS else round(ms, 3 - len(str(ms)))] += 1

    def percentile(self, percent: int) -> int | None:
        """By nearest rank."""
        values = sorted(self.counts)
        ranks = list(itertools.accumulate(self.counts[value] for value in values))
        return values[bisect.bisect_left(ranks, math.ceil(ranks[-1] * percent / 100))] if values else None


@dataclass
class _Tally:
    up_ms: int = 0
    down_ms: int = 0
    outages: int = 0
    expiries: int = 0
    calls: int = 0
    errors: int = 0
    recoveries: Durations = field(default_factory=Durations)
    latencies: Durations = field(default_factory=Durations)


def health(walk: Walk) -> list[Health]:
    scope = walk.scope
    tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
    outages: defaultdict[Run, dict[str, int]] = defaultdict(dict)  # When each began.

    def add_span(span: Span) -> None:
        tally, state, began = tallies[span.server], span.server_state.state, outages[span.run]
        # Starting is no outage, unless it follows one.
        if state in _DOWN or (state == "pending" and span.server in began):
            tally.outages += span.server not in began
            tally.down_ms += span.end - span.start
            began.setdefault(span.server, span.start)
            return
        since = began.pop(span.server, None)
        if state == "connected":
            tally.up_ms += span.end - span.start
            if since is not None:
                tally.recoveries.add(max(0, span.start - since))

    for _, run, entry in walk.entries(add_span):
        for event in entry.events:
            if type(event) is CallEnded:
                is_for_server = entry.server and event.outcome != "denied"
                if is_for_server and scope.covers(entry.server, entry.time - event.duration_ms):
                    name = event.name
                    if not scope.tools or scope.covers_tool(name, run.full_name(entry.server, name)):
                        _add_call(tallies[entry.server], event)
            elif type(event) is Expired and scope.covers(entry.server, entry.time):
                tallies[entry.server].expiries += 1
            elif type(event) is RunEnded:
                outages.pop(run, None)
    return [_row(server, tallies[server]) for server in sorted(tallies)]


def _add_call(tally: _Tally, ended: CallEnded) -> None:
    tally.calls += 1
    if ended.outcome != "answered" or ended.is_error or ended.reason:
        tally.errors += 1
    if ended.outcome == "answered" and not ended.cached:
        tally.latencies.add(ended.duration_ms)


def _row(server: str, tally: _Tally) -> Health:
    return Health(
        server=server,
        uptime=_share(tally.up_ms, tally.up_ms + tally.down_ms),
        up_ms=tally.up_ms,
        down_ms=tally.down_ms,
        outages=tally.outages,
        reconnects=tally.recoveries.counts.total(),
        expiries=tally.expiries,
        recover_p50_ms=tally.recoveries.percentile(50),
        recover_max_ms=tally.recoveries.percentile(100),
        calls=tally.calls,
        errors=tally.errors,
        error_rate=_share(tally.errors, tally.calls),
        p50_ms=tally.latencies.percentile(50),
        p95_ms=tally.latencies.percentile(95),
        p99_ms=tally.latencies.percentile(99),
    )


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None
