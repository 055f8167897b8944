"""One pass over a log that keeps each run's status view, in memory that does not grow with the records."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.lifecycle import ToolsHidden
from mcpledger.events.kinds.runs import Gap, RunEnded
from mcpledger.events.records import RecordEvents
from mcpledger.events.specs import Listing, ServerState
from mcpledger.gates.globs import glob
from mcpledger.store.base import RETENTION, Log
from mcpledger.store.views import RunView

_NO_LISTING = Listing()
_ONE_STEP_MS = 1_000


@dataclass(frozen=True)
class Scope:
    """The filter of an audit. An empty field matches everything. Times are milliseconds since 1970."""

    servers: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()  # Own or full names, in which `*` is any text.
    since: float = -math.inf
    until: float = math.inf
    run: str | None = None

    def covers(self, server: str, time: int) -> bool:
        return self.since <= time <= self.until and (not self.servers or server in self.servers)

    def covers_tool(self, tool: str, name: str) -> bool:
        return not self.tools or any(glob(pattern)(tool) or glob(pattern)(name) for pattern in self.tools)


@dataclass(slots=True, eq=False)
class Run:
    """A run as the reader has seen it so far."""

    name: str
    is_live: bool
    began: int
    time: int  # Of its latest record.
    seq: int = 0  # Of that record.
    is_cut: bool = False  # Damage hides the rest, so nothing is known of its end.
    host: str = ""  # user@hostname
    view: RunView = field(default_factory=RunView)
    spans: dict[str, tuple[ServerState, int]] = field(default_factory=dict)

    def full_name(self, server: str, tool: str) -> str:
        state = self.view.servers.get(server)
        if state is None:
            return tool
        return state.known.listings.get("tools", _NO_LISTING).renamed.get(tool) or state.spec.prefix + tool


class Span(NamedTuple):
    """A period in which a server's state did not change, clipped to the scope."""

    run: Run
    server: str
    server_state: ServerState
    start: int
    end: int


OnSpan = Callable[[Span], None]


class Walk:
    """One pass over a log. It stops at damage and keeps it in `damage`, so the rest can be reported."""

    def __init__(self, log: Log, scope: Scope) -> None:
        self.log, self.scope = log, scope
        self.damage: LogUnavailable | None = None

    def entries(self, on_span: OnSpan = lambda _span: None) -> Iterator[tuple[int, Run, RecordEvents]]:
        """Every record, whatever the scope. A run that has no `run-ended` is given one at the log's end."""
        runs: dict[str, Run] = {}
        try:
            live = set(self.log.live_runs())
        except LogUnavailable:
            live = set()  # If the damage touches the records, it is met again below.
        try:
            for row in self.log.rows(self.scope.run):
                name, entry = row.run, row.entry()
                if name not in runs:
                    runs[name] = Run(name, name in live, entry.time, entry.time)
                run = runs[name]
                self._apply(run, entry, on_span)
                if run.view.has_ended or name.startswith(RETENTION):
                    del runs[name]
                run.time, run.seq = entry.time, row.seq
                yield row.seq, run, entry
        except LogUnavailable as error:
            self.damage = error
        for run in runs.values():
            run.is_cut = self.damage is not None
            run.time = max(run.time, int(time.time() * 1000)) if run.is_live else run.time
            for server in list(run.spans):
                self._end_span(run, server, run.time, on_span)
            yield run.seq, run, RecordEvents(run.time, "", (RunEnded(),))

    def _apply(self, run: Run, entry: RecordEvents, on_span: OnSpan) -> None:
        view, version = run.view, run.view.version
        view.apply(entry.time, entry.server, entry.events)
        if view.version == version:
            return
        if view.header is not None and not run.host:
            run.host = f"{view.header.user}@{view.header.hostname}"
        if view.has_ended:
            run.is_live = False
        kind, opened = type(entry.events[0]), run.spans.get(entry.server)
        if kind is ToolsHidden and opened and opened[1] == run.time > entry.time - _ONE_STEP_MS:
            # The gates judge a listing in the record after it, and nobody can use it in between.
            run.spans[entry.server] = view.servers[entry.server], opened[1]
            return
        end = run.time if kind is Gap else entry.time  # Nothing is known of the time in a gap.
        for server in [entry.server] if entry.server else list(run.spans | view.servers):
            self._end_span(run, server, end, on_span)
            if server in view.servers and not view.has_ended:
                run.spans[server] = view.servers[server], entry.time

    def _end_span(self, run: Run, server: str, end: int, on_span: OnSpan) -> None:
        if server in run.spans:
            state, start = run.spans.pop(server)
            start, end = int(max(start, self.scope.since)), int(min(max(start, end), self.scope.until))
            if start <= end and self.scope.covers(server, start):
                on_span(Span(run, server, state, start, end))
