"""`status --watch`: the status view of a run, kept up to date from its log."""

import dataclasses
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from typing import NoReturn

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from mcpledger.cli import output
from mcpledger.cli.commands.status import print_statuses
from mcpledger.cli.logs import find_moment, find_run
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.traffic import CallEnded, CallStarted
from mcpledger.store.base import Log
from mcpledger.store.history import Event, events_of
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.views import RunView
from mcpledger.tools.values import ServerStatus, statuses

_POLL_S = 0.25
_EVENTS_MAX = 100
_NUMBERS = ("FOR", "TOOLS", "OPEN", "CALLS", "ERRORS")
_UNSHOWN = ("call-started", "checkpoint")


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
        for row in self._log.rows(self.run, self._position):
            self._position, entry = row.seq, row.entry()
            self.view.apply(entry.time, entry.server, entry.events)
            self.recent.extend(event for event in events_of([row]) if event.type not in _UNSHOWN)
            for event in entry.events:
                if isinstance(event, CallStarted):
                    self.open_calls[event.call] = entry.server
                elif isinstance(event, CallEnded):
                    self.open_calls.pop(event.call, None)
                    self.calls[entry.server] += 1
                    self.errors[entry.server] += event.is_error or bool(event.reason)
        if not is_live and self.view.fate == "live":
            self.view.interrupt()
            self.open_calls.clear()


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
            if shown != (now := (follower.run, list(statuses(follower.view.servers).values()))):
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


def _print(run: str, servers: list[ServerStatus], as_json: bool) -> None:
    if as_json:
        output.print_json([dataclasses.asdict(status) | {"run": run} for status in servers], as_line=True)
    else:
        output.say(f"{datetime.now():%H:%M:%S} run {run}")
        print_statuses(servers, as_json=False)
    sys.stdout.flush()


def _screen(follower: _Follower, height: int) -> RenderableType:
    view, open_calls = follower.view, Counter(follower.open_calls.values())

    def server_row(status: ServerStatus) -> Sequence[output.Styled]:
        name = status.name
        whole_ms = max(0, time.time() * 1000 - view.servers[name].since) // 1000 * 1000
        age = output.duration(whole_ms) if view.fate == "live" else ""
        counts = (status.tools, open_calls[name], follower.calls[name], follower.errors[name])
        return (name, "bold"), output.coloured(status.state), age, *map(str, counts), status.reason

    def event_row(event: Event) -> Sequence[output.Styled]:
        clock = f"{datetime.fromtimestamp(event.time):%H:%M:%S}"
        return (clock, "dim"), event.server, output.coloured(event.type), event.summary

    host = f"{view.header.user}@{view.header.hostname}, pid {view.header.pid}" if view.header else ""
    about = f"  {output.one_line(host)}  Ctrl-C to quit"
    title = Text.assemble((f"run {follower.run} ({view.fate})", "bold"), (about, "dim"))
    headings = ("SERVER", "STATE", *_NUMBERS, "REASON")
    servers = output.grid(headings, map(server_row, statuses(view.servers).values()))
    room = height - len(view.servers) - 5
    newest = list(follower.recent)[-room:] if room > 0 else []
    events = output.grid(("TIME", "SERVER", "EVENT", ""), map(event_row, newest))
    for grid in (servers, events):
        grid.expand, grid.columns[-1].ratio = True, 1  # The last column takes the remaining width.
        for column in grid.columns:
            column.no_wrap, column.overflow = True, "ellipsis"
            column.justify = "right" if column.header in _NUMBERS else "left"
    return Group(title, "", servers, "", events)
