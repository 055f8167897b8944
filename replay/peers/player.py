"""Plays a server's part to any client.

Requests of one kind get the recorded outcomes in their order, and after those the last good one. An outage
lasts as long as it is known to have lasted, however often the client tries.
"""

from collections import deque
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from mcpledger.actors.machine.diagnosis import METHOD_NOT_FOUND
from mcpledger.actors.machine.state import LEGACY
from mcpledger.events import effects, inputs
from mcpledger.events.pages import Page
from mcpledger.events.specs import Handle
from mcpledger.replay.peers.line import RESUME, STREAM, Line, Request, Said
from mcpledger.replay.peers.part import OPEN, Cue, Exchange, Key, Part

_BODY = Handle(0, "")
_SLACK_MS = 1_000  # A client that tries at the recorded times may still be a little late.


class Player:
    def __init__(self, part: Part, *, speed: float = 1, by_clock: bool = False, attempt: int = 0) -> None:
        """`by_clock`, outages also begin at their recorded time. Play begins at `attempt`."""
        self._part, self._speed = part, speed
        self._queues: dict[Key, deque[Exchange]] = {}
        self._last_good: dict[Key, Cue] = {}
        self._outage_of: dict[Exchange, list[Exchange]] = {}
        self._renewals = deque(part.renewals)
        self._outage: list[Exchange] = []
        self._outage_ends = 0
        self._questions: dict[tuple[int, int], tuple[list[Cue], int]] = {}  # What waits for each answer.
        self._answered: set[tuple[int, int]] = set()
        for exchange in part.exchanges:
            if exchange.attempt >= attempt:
                self._queues.setdefault(exchange.key, deque()).append(exchange)
            if (ending := exchange.ending) and _is_good(ending.said, exchange.key):
                self._last_good[exchange.key] = ending._replace(delay_ms=0)
        # Opening an HTTP transport touches no server, so it says nothing of an outage.
        telling = [one for one in part.exchanges if one.cues and (one.is_down or one.key[0] != OPEN)]
        outages = [list(run) for is_down, run in groupby(telling, lambda one: one.is_down) if is_down]
        self._outage_of = {exchange: outage for outage in outages for exchange in outage}
        self._scheduled = deque(outages if by_clock else ())

    def page(self, digest: str) -> Page:
        return self._part.pages(digest)

    def open(self, line: Line) -> None:
        cues = self._cues_for((OPEN, ""), line)
        self._perform(line, [Cue(0, inputs.Opened(0), None)] if cues is None else cues, 0)

    def request(self, line: Line, request: Request) -> None:
        key = (request.method, request.cursor or (request.name if "subscribe" not in request.method else ""))
        cues = self._cues_for(key, line)
        self._perform(line, self._unrecorded(key) if cues is None else cues, request.id)

    def answered(self, line: Line, question: int) -> None:
        self._answered.add((line.attempt, question))
        self._perform(line, *self._questions.pop((line.attempt, question), ([], 0)))

    def renew(self, asked: effects.Authorize) -> tuple[int, inputs.Authorized]:
        delay_ms, outcome = (
            self._renewals.popleft() if self._renewals else (0, inputs.Authorized(0, "renewed"))
        )
        return delay_ms, replace(outcome, round=asked.round)

    def _cues_for(self, key: Key, line: Line) -> list[Cue] | None:
        now = line.agenda.time()
        while self._scheduled and self._scheduled[0][0].at - self._part.began <= now:
            outage = self._scheduled.popleft()
            self._begin_outage(outage, outage[0].at - self._part.began)
        if now > self._outage_ends + _SLACK_MS:
            self._end_outage()
        queue = self._queues.get(key, deque())
        outage_next = self._outage_of.get(queue[0]) if queue else None
        touches_server = key[0] != OPEN or line.wire != "http"
        is_on_time = bool(queue) and queue[0].at - self._part.began == now
        is_recorded = is_on_time or outage_next is self._outage
        if self._outage and now < self._outage_ends and touches_server and not is_recorded:
            return self._outage[-1].cues[:1]
        if not queue:
            return None
        exchange = queue.popleft()
        if outage_next is not None:
            self._begin_outage(outage_next, now - self._scaled(exchange.at - outage_next[0].at))
        return exchange.cues

    def _begin_outage(self, outage: list[Exchange], start: int) -> None:
        if outage[0] in self._outage_of and outage is not self._outage:
            self._end_outage()
            self._outage, self._outage_ends = outage, start + self._scaled(outage[-1].at - outage[0].at)

    def _end_outage(self) -> None:
        """The tries that the client did not make in its time are dropped."""
        for exchange in self._outage:
            del self._outage_of[exchange]
            if exchange in self._queues.get(exchange.key, ()):
                self._queues[exchange.key].remove(exchange)
        self._outage = []

    def _unrecorded(self, key: Key) -> list[Cue]:
        method = key[0]
        said: Said = inputs.Reply(0, 1, _BODY)
        if method in (STREAM, RESUME):
            said = inputs.Rejected(0, 1, 405)
        elif method == "subscriptions/listen":
            said = inputs.Notified(0, "notifications/subscriptions/acknowledged", 1)
        elif method.startswith("notifications/"):
            said = inputs.Accepted(0, 1)
        elif key in self._last_good:
            return [self._last_good[key]]
        elif method == "initialize" and (greeting := self._last_good.get(("server/discover", ""))):
            # So that a client of the old era, too, can be shown what a modern server did.
            assert isinstance(greeting.said, inputs.Reply)
            hello = greeting.said.hello
            said = inputs.Reply(0, 1, _BODY, hello=hello and replace(hello, revisions=LEGACY[:1]))
        elif method in ("server/discover", "initialize"):
            said = inputs.Reply(
                0, 1, _BODY, inputs.RpcError(METHOD_NOT_FOUND, f"{method} is not in the recording")
            )
        return [Cue(0, said, None)]

    def _perform(self, line: Line, cues: list[Cue], request: int) -> None:
        for index, (delay_ms, said, payload) in enumerate(cues):
            if isinstance(said, inputs.Consulted) and (line.attempt, said.question) in self._answered:
                continue
            if isinstance(said, inputs.Consulted):
                # What followed an answer waits for it, however long this client takes.
                rest = [cue._replace(delay_ms=cue.delay_ms - delay_ms) for cue in cues[index + 1 :]]
                self._questions[line.attempt, said.question or 0] = rest, request
                return
            if isinstance(said, inputs.AttemptInput):
                changes: dict[str, Any] = (
                    {"request": request or None} if getattr(said, "request", None) else {}
                )
                said = replace(said, attempt=line.attempt, **changes)
                if isinstance(said, inputs.Broken) and not request:
                    said = inputs.Lost(line.attempt, said.cause)
                elif isinstance(said, inputs.Asked):
                    self._answered.discard((line.attempt, said.question))
            line.tell(said, self._scaled(delay_ms), payload)

    def _scaled(self, delay_ms: int) -> int:
        return round(delay_ms / self._speed)


def _is_good(said: Said, key: Key) -> bool:
    return isinstance(said, inputs.Reply) and not (said.error or said.flaw) and said.needs is None
