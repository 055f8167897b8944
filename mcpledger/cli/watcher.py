"""`status --watch`: the status view of a run, kept up to date from its log."""

import dataclasses
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from typing import NoReturn

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from mcpledger.cli import output
from mcpledger.cli.logs import find_moment, find_run
from mcpledger.cli.reports import duration
from mcpledger.cli.statuses import print_statuses
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.traffic import CallEnded, CallStarted
from mcpledger.store.base import Log, Row
from mcpledger.store.history import Event, events_of
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.views import RunView
from mcpledger.tools.values import ServerStatus, status_of

_POLL_S = 0.25
_EVENTS_MAX = 100


class _Follower:
    """Reads a run from its last checkpoint on."""

    def __init__(self, log: Log, run: str) -> None:
        self.run, self.view = run, RunView()
        self.recent: deque[Event] = deque(maxlen=_EVENTS_MAX)
        self.open_calls: dict[int, str] = {}
        self.calls: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._log, self._position = log, log.segment_start(run) - 1

    def catch_up(self) -> None:
        # Asked before reading: a host that closes in between has then written its last records.
        is_live = self.run in self._log.live_runs()
        rows: deque[Row] = deque(maxlen=_EVENTS_MAX * 2)
        for row in self._log.rows(self.run, self._position):
            self._position, entry = row.seq, row.entry()
            self.view.apply(entry.time, entry.server, entry.events)
            rows.append(row)
            for event in entry.events:
                if isinstance(event, CallStarted):
                    self.open_calls[event.call] = entry.server
                elif isinstance(event, CallEnded):
                    self.open_calls.pop(event.call, None)
                    self.calls[entry.server] += 1
                    self.errors[entry.server] += event.is_error or bool(event.reason)
        self.recent.extend(
            event for event in events_of(rows) if event.type not in ("call-started", "checkpoint")
        )
        if not (is_live or self.view.fate != "live"):
            self.view.interrupt()
            self.open_calls.clear()

    def statuses(self) -> list[ServerStatus]:
        return [status_of(*server) for server in sorted(self.view.servers.items())]


def watch_status(log: Log, run: str | None, as_json: bool) -> NoReturn:
    """Redraw the status on a terminal, or print it to a pipe each time it changes."""
    followers = _poll(log, run and find_run(log, run))
    try:
        if sys.stdout.isatty() and not as_json:
            with Live(console=output.console(), screen=True, auto_refresh=False) as live:
                for follower in followers:
                    live.update(_screen(follower, live.console.height), refresh=True)
        shown = None
        for follower in followers:
            if shown != (now := (follower.run, follower.statuses())):
                shown = now
                _print(*now, as_json)
    except KeyboardInterrupt:
        pass
    sys.exit(0)


def _poll(log: Log, run: str | None) -> Iterator[_Follower]:
    follower = None
    while True:
        if isinstance(log, SqliteLog) and not run and not log.is_current():
            # The log was rotated. Its successor may not exist yet, or may hold no run yet.
            with suppress(LogUnavailable), closing(SqliteLog(log.path)) as successor:
                find_run(successor, "last")
                log.close()
                log, follower = SqliteLog(log.path), None
        # A live run is kept, so that each short command beside a host does not take the screen.
        if follower is None or follower.view.fate != "live":
            chosen = run or find_moment(log, None)[0]
            if follower is None or follower.run != chosen:
                follower = _Follower(log, chosen)
        follower.catch_up()
        yield follower
        time.sleep(_POLL_S)


def _print(run: str, statuses: list[ServerStatus], as_json: bool) -> None:
    if as_json:
        output.print_json([dataclasses.asdict(status) | {"run": run} for status in statuses], as_line=True)
    else:
        output.say(f"{datetime.now():%H:%M:%S} run {run}")
        print_statuses(statuses, as_json=False)
    sys.stdout.flush()


def _screen(follower: _Follower, height: int) -> RenderableType:
    view, now = follower.view, time.time() * 1000
    run_state = view.fate
    host = f"{view.header.user}@{view.header.hostname}, pid {view.header.pid}" if view.header else ""
    title = Text.assemble(
        (f"run {follower.run} ({run_state})", "bold"), (f"  {output.one_line(host)}  Ctrl-C to quit", "dim")
    )
    numbers = [Column(name, justify="right") for name in ("FOR", "TOOLS", "OPEN", "CALLS", "ERRORS")]
    servers = _grid("SERVER", "STATE", *numbers, "REASON")
    open_calls = Counter(follower.open_calls.values())
    for status in follower.statuses():
        since = (
            duration(max(0, now - view.servers[status.name].since) // 1000 * 1000)
            if run_state == "live"
            else ""
        )
        counts = (
            status.tools,
            open_calls[status.name],
            follower.calls[status.name],
            follower.errors[status.name],
        )
        _add_row(
            servers,
            (status.name, "bold"),
            output.coloured(status.state),
            since,
            *map(str, counts),
            status.reason,
        )
    events = _grid("TIME", "SERVER", "EVENT", "")
    room = max(0, height - len(view.servers) - 5)
    for event in list(follower.recent)[-room:] if room else ():
        clock = f"{datetime.fromtimestamp(event.time):%H:%M:%S}"
        _add_row(events, (clock, "dim"), event.server, output.coloured(event.type), event.summary)
    return Group(title, "", servers, "", events)


def _grid(*columns: str | Column) -> Table:
    """Make a table whose last column takes the remaining width."""
    grid = Table(*columns, box=None, pad_edge=False, header_style="bold", expand=True)
    for column in grid.columns:
        column.no_wrap = True
    grid.columns[-1].ratio = 1
    return grid


def _add_row(grid: Table, *cells: output.Styled) -> None:
    pairs = ((cell, "") if isinstance(cell, str) else cell for cell in cells)
    grid.add_row(*(Text(output.one_line(text), style) for text, style in pairs))
