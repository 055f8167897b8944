"""How each server has fared: its outages, and its calls' errors and latency."""

import bisect
import itertools
import math
from collections import Counter, defaultdict

from msgspec import Struct

from mcpledger.audit.reader import Run, Span, Walk
from mcpledger.events.kinds.lifecycle import Expired
from mcpledger.events.kinds.runs import RunEnded
from mcpledger.events.kinds.traffic import CallEnded
from mcpledger.store.views import OFFERING_STATES

_DOWN = ("reconnecting", "failed", "needs-auth")
_EXACT_BELOW_MS = 1_000


class Health(Struct, gc=False):
    """One row of `audit health`."""

    server: str
    uptime: float | None = None  # `up_ms` as a share of `up_ms + down_ms`.
    up_ms: int = 0
    down_ms: int = 0
    outages: int = 0
    reconnects: int = 0  # Outages that ended in a connection.
    expiries: int = 0
    recover_p50_ms: int | None = None
    recover_max_ms: int | None = None
    calls: int = 0  # Those that a gate denied say nothing of the server, and are left out.
    errors: int = 0
    error_rate: float | None = None
    p50_ms: int | None = None
    p95_ms: int | None = None
    p99_ms: int | None = None


class Durations:
    """A histogram that is exact under a second and has three digits above, so its size is bounded."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()

    def add(self, ms: int) -> None:
        self.counts[ms if ms < _EXACT_BELOW_MS else round(ms, 3 - len(str(ms)))] += 1

    def percentile(self, percent: int) -> int | None:
        """The percentile by nearest rank."""
        values = sorted(self.counts)
        ranks = list(itertools.accumulate(self.counts[value] for value in values))
        return values[bisect.bisect_left(ranks, math.ceil(ranks[-1] * percent / 100))] if values else None


def health(walk: Walk) -> list[Health]:
    scope = walk.scope
    rows: defaultdict[str, Health] = defaultdict(lambda: Health(server=""))  # Named at the end.
    recoveries, latencies = defaultdict[str, Durations](Durations), defaultdict[str, Durations](Durations)
    outages: defaultdict[Run, dict[str, int]] = defaultdict(dict)  # When each began.

    def add_span(span: Span) -> None:
        row, state, began = rows[span.server], span.server_state.state, outages[span.run]
        # Starting is no outage, unless it follows one.
        if state in _DOWN or (state == "pending" and span.server in began):
            row.outages += span.server not in began
            row.down_ms += span.end - span.start
            began.setdefault(span.server, span.start)
            return
        since = began.pop(span.server, None)
        if state == "connected":
            row.up_ms += span.end - span.start
            if since is not None:
                row.reconnects += 1
                recoveries[span.server].add(max(0, span.start - since))

    for _, run, entry in walk.entries(add_span):
        server = entry.server
        for event in entry.events:
            if isinstance(event, CallEnded) and _concerns_server(event, run, server):
                is_in_period = scope.covers(server, entry.time - event.duration_ms)
                if is_in_period and scope.covers_tool(event.name, run.full_name(server, event.name)):
                    rows[server].calls += 1
                    rows[server].errors += event.outcome != "answered" or event.is_error or bool(event.reason)
                    if event.outcome == "answered" and not event.cached:
                        latencies[server].add(event.duration_ms)
            elif isinstance(event, Expired) and scope.covers(server, entry.time):
                rows[server].expiries += 1
            elif isinstance(event, RunEnded):
                outages.pop(run, None)

    for server, row in rows.items():
        row.server, row.uptime = server, _share(row.up_ms, row.up_ms + row.down_ms)
        row.error_rate = _share(row.errors, row.calls)
        row.recover_p50_ms, row.recover_max_ms = map(recoveries[server].percentile, (50, 100))
        row.p50_ms, row.p95_ms, row.p99_ms = map(latencies[server].percentile, (50, 95, 99))
    return [rows[server] for server in sorted(rows)]


def _concerns_server(ended: CallEnded, run: Run, server: str) -> bool:
    """A denial says nothing of a server, and nor does a wrong name or argument while it is up."""
    if ended.outcome == "not-sent" and server in run.view.servers:
        return run.view.servers[server].state not in OFFERING_STATES
    return bool(server) and ended.outcome != "denied"


def _share(part: int, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None
