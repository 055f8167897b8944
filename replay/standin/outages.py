"""The outages of a played server. Each lasts as long as it was recorded to, however often a client tries."""

from collections import deque
from itertools import groupby

from mcpledger.replay.standin.recorded import OPEN, Cue, Part, RecordedExchange

_SLACK_MS = 1_000  # A client that tries at the recorded times may still be a little late.


class Outages:
    """Tracks which recorded outage, if any, is in progress."""

    def __init__(self, part: Part, speed: float, by_clock: bool) -> None:
        """An outage begins at a client's first try in it, and with `by_clock` also at its recorded time."""
        # Opening an HTTP transport touches no server, so it says nothing of an outage.
        telling = [item for item in part.exchanges if item.cues and (item.is_down or item.key[0] != OPEN)]
        outages = [list(run) for is_down, run in groupby(telling, lambda item: item.is_down) if is_down]
        self.skipped: set[RecordedExchange] = set()  # Tries that the client need not make any more.
        self._outage_of = {exchange: outage for outage in outages for exchange in outage}
        self._scheduled = deque(outages if by_clock else ())
        self._began, self._speed = part.began, speed
        self._current: list[RecordedExchange] = []
        self._ends = 0

    def advance(self, now: int) -> None:
        while self._scheduled and (start := self._scheduled[0][0].at - self._began) <= now:
            self._begin(self._scheduled.popleft(), start)
        if now > self._ends + _SLACK_MS:
            self._end()

    def instead_of(self, exchange: RecordedExchange | None, now: int) -> list[Cue] | None:
        """Return the failure that a request gets during an outage, unless its own recorded outcome is one."""
        is_away = self._current and now < self._ends
        return self._current[-1].cues[:1] if is_away and exchange not in self._current else None

    def reach(self, exchange: RecordedExchange, now: int) -> None:
        if outage := self._outage_of.get(exchange):
            self._begin(outage, now - round((exchange.at - outage[0].at) / self._speed))

    def _begin(self, outage: list[RecordedExchange], start: int) -> None:
        if outage[0] not in self.skipped and outage is not self._current:
            self._end()
            self._current, self._ends = outage, start + round((outage[-1].at - outage[0].at) / self._speed)

    def _end(self) -> None:
        self.skipped.update(self._current)
        self._current = []
