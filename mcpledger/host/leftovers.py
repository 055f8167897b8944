"""Processes that a killed host left behind."""

import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import trio

from mcpledger.actors import platforms, processes
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds.transports import LeftoverEnded, LeftoverFound
from mcpledger.host.gating import Gating
from mcpledger.store.clock import off_loop
from mcpledger.store.decisions import current_user
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.views import RunView

_POLL_S = 0.02
_DOUBT_S = 24 * 3_600  # How long a marker is kept of which nothing can be told.


@dataclass(frozen=True)
class Leftover:
    """What still runs of one server of a host that was killed."""

    server: str
    run: str
    command: str  # As the log has it, without secrets.
    started: float  # Seconds since 1970.
    pids: tuple[int, ...]
    leader: int
    last_seen: float


class Leftovers(Gating):
    _left_at_start: list[Leftover]
    _has_looked: trio.Event | None = None

    async def _leftovers(self) -> list[Leftover]:
        """The servers of killed hosts that used this log, as far as they still run."""
        if self._journal.log.presence.announced() == [self.run]:
            return []
        return await off_loop(partial(find_leftovers, self.log_path))

    async def _end_leftovers(self) -> list[Leftover]:
        """End those processes, with SIGTERM and then SIGKILL. Returns what has been ended."""
        self._require_open()
        ended = []

        async def end(leftover: Leftover) -> None:
            if step := await _end(leftover, self._limits.stop_grace_ms / 1000):
                ended.append(leftover)
                event = LeftoverEnded(leftover.run, leftover.pids, step, current_user())
                await self._record(leftover.server, event)

        found = await self._leftovers()
        async with trio.open_nursery() as nursery:
            for leftover in found:
                nursery.start_soon(end, leftover)
        await self._leftovers()  # This removes the markers of runs that now have nothing left.
        return [leftover for leftover in found if leftover in ended]

    async def _start(self) -> None:
        self._left_at_start, self._has_looked = [], trio.Event()
        self._spawn(self._look_for_leftovers, self._has_looked)
        await super()._start()

    async def _stop(self) -> None:
        await self._found_at_start()
        await super()._stop()

    async def _found_at_start(self) -> list[Leftover]:
        if self._has_looked is None:
            return []
        await self._has_looked.wait()
        return self._left_at_start

    async def _look_for_leftovers(self, has_looked: trio.Event) -> None:
        # Shielded, so that even the shortest run reports them.
        with trio.CancelScope(shield=True), suppress(LogUnavailable, OSError):
            try:
                self._left_at_start = await self._leftovers()
                for leftover in self._left_at_start:
                    self._journal.observe(leftover.server, LeftoverFound(leftover.run, leftover.pids))
                    await self._journal.commit()
            finally:
                has_looked.set()


def find_leftovers(path: Path) -> list[Leftover]:
    """Reads only the last segment of each run whose marker is still there, and removes spent markers."""
    found = []
    with closing(SqliteLog(path)) as log:
        for run in log.presence.announced():
            # In this order: a run that has records has taken its lock.
            has_records = log.segment_start(run) > 0
            if log.presence.is_live(run):
                continue
            left = None
            with suppress(LogUnavailable):  # One damaged run must not hide the others.
                left = _left_by(log, run) if has_records else None
            found += left or []
            with suppress(OSError):
                if left == [] or (left is None and time.time() - log.presence.announced_at(run) > _DOUBT_S):
                    log.presence.forget(run)
    return sorted(found, key=lambda leftover: leftover.started)


def _left_by(log: SqliteLog, run: str) -> list[Leftover] | None:
    """None if that cannot be told from here."""
    view, last = RunView(), 0.0
    for row in log.rows(run, after=log.segment_start(run) - 1):
        entry = row.entry()
        view.apply(entry.time, entry.server, entry.events)
        last = entry.time / 1000
        if view.header is None or view.header.hostname != socket.gethostname():
            return None
    # A lock can be lost, with its file or on a network drive. A running host's servers are no leftovers.
    if view.header is None or (not view.has_ended and processes.is_running_since(view.header.pid, last)):
        return None
    return [
        Leftover(name, run, " ".join((one.spec.command, *one.spec.args)), started, tuple(pids), pid, last)
        for name, one in view.servers.items()
        for pid, started in one.processes.items()
        if (pids := processes.survivors(pid, started, last))
    ]


async def _end(leftover: Leftover, grace_s: float) -> Literal["term", "kill"] | None:
    if not processes.survivors(leftover.leader, leftover.started, leftover.last_seen):
        return None
    tree = platforms.Tree(leftover.leader)
    for step in ("term", "kill"):
        tree.stop(force=step == "kill")
        with trio.move_on_after(grace_s):
            while tree.members():
                await trio.sleep(_POLL_S)
            return step
    return None
