"""When a played server is away. An outage lasts as long as it is known to have, however often one tries."""

from collections import deque
from itertools import groupby

from mcpledger.replay.standin.recorded import OPEN, Cue, Part, RecordedExchange

_SLACK_MS = 1_000  # A client that tries at the recorded times may still be a little late.


class Outages:
    def __init__(self, part: Part, speed: float, by_clock: bool) -> None:
        """One begins when a client gets to its first try, and `by_clock` also at its recorded time."""
        # Opening an HTTP transport touches no server, so it says nothing of an outage.
        telling = [one for one in part.exchanges if one.cues and (one.is_down or one.key[0] != OPEN)]
        outages = [list(run) for is_down, run in groupby(telling, lambda one: one.is_down) if is_down]
        self.bygone: set[RecordedExchange] = set()  # Tries that the client need not make any more.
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
        """What a request meets while the server is away, unless its own outcome is part of this outage."""
        is_away = self._current and now < self._ends
        return self._current[-1].cues[:1] if is_away and exchange not in self._current else None

    def reach(self, exchange: RecordedExchange, now: int) -> None:
        if outage := self._outage_of.get(exchange):
            self._begin(outage, now - round((exchange.at - outage[0].at) / self._speed))

    def _begin(self, outage: list[RecordedExchange], start: int) -> None:
        if outage[0] not in self.bygone and outage is not self._current:
            self._end()
            self._current, self._ends = outage, start + round((outage[-1].at - outage[0].at) / self._speed)

    def _end(self) -> None:
        self.bygone.update(self._current)
        self._current = []
