"""Plays a server's part to any client.

Requests of one kind get the recorded outcomes in their order, and after those the last good one.
What is made up is logged.
"""

import logging
from collections import deque
from itertools import count
from typing import Any

from msgspec.structs import replace

from mcpledger.actors.machine.diagnosis import METHOD_NOT_FOUND
from mcpledger.actors.machine.state import LEGACY, MODERN
from mcpledger.events import effects, inputs
from mcpledger.events.pages import Page
from mcpledger.events.specs import Handle
from mcpledger.replay.standin.messages import questions_in
from mcpledger.replay.standin.outages import Outages
from mcpledger.replay.standin.peer import CALLS, RESUME, STREAM, HookResult, Line, Request
from mcpledger.replay.standin.recorded import HANDSHAKE, OPEN, Cue, Key, Part, RecordedExchange

_BODY = Handle(0, "")
_MADE_UP_QUESTIONS = 1_000_000  # Their numbers begin past the recorded ones.


class Player:
    def __init__(self, part: Part, *, speed: float = 1, by_clock: bool = False, attempt: int = 0) -> None:
        """Play begins at `attempt`."""
        self._part, self._speed = part, speed
        self._queues: dict[Key, deque[RecordedExchange]] = {}
        self._last_good: dict[Key, Cue] = {}
        self._outages = Outages(part, speed, by_clock)
        self._renewals = deque(part.renewals)
        self._questions: dict[tuple[int, int], tuple[list[Cue], int]] = {}  # What waits for each answer.
        self._question_numbers = count(_MADE_UP_QUESTIONS)
        self._resumptions: dict[tuple[int, int], Key] = {}  # By line and request.
        self._answered: set[tuple[int, int]] = set()
        for exchange in part.exchanges:
            if exchange.attempt >= attempt:
                self._queues.setdefault(exchange.key, deque()).append(exchange)
            if (ending := exchange.ending) and _is_good(ending.said):
                self._last_good[exchange.key] = ending._replace(delay_ms=0)
        handshakes = [one for one in part.exchanges if one.key[0] in HANDSHAKE]
        has_greeted = any(key[0] in HANDSHAKE for key in self._last_good)
        self._turns_all_away = handshakes[-1].cues if handshakes and not has_greeted else []
        self._is_modern = all(one.key[0] != "initialize" for one in handshakes)
        self._warned: set[str] = set()
        for caveat in part.caveats:
            self._warn(caveat)

    def page(self, digest: str) -> Page:
        return self._part.pages(digest)

    def open(self, line: Line) -> None:
        cues = self._cues_for((OPEN, ""), line, 0)
        self._perform(line, [Cue(0, inputs.Opened(0), None)] if cues is None else cues, 0)

    def request(self, line: Line, request: Request) -> None:
        key = (request.method, request.cursor or (request.name if "subscribe" not in request.method else ""))
        if request.method == RESUME:
            key = self._resumptions.get((line.attempt, request.id), key)
        elif request.method == "initialize" and self._is_modern:
            key = (HANDSHAKE[0], "")
        is_of_old_era = request.method == "initialize" or request.revision not in MODERN
        outcome = self._for_the_old_era if self._is_modern and is_of_old_era else self._outcome
        self._perform(line, outcome(key, line, request.id), request.id)

    def answered(self, line: Line, question: int) -> None:
        self._answered.add((line.attempt, question))
        self._perform(line, *self._questions.pop((line.attempt, question), ([], 0)))

    def renew(self, asked: effects.Authorize) -> tuple[int, inputs.Authorized]:
        delay_ms, outcome = (
            self._renewals.popleft() if self._renewals else (0, inputs.Authorized(0, "renewed"))
        )
        return delay_ms, replace(outcome, round=asked.round)

    def _outcome(self, key: Key, line: Line, request: int) -> list[Cue]:
        cues = self._cues_for(key, line, request)
        return self._unrecorded(key) if cues is None else cues

    def _for_the_old_era(self, key: Key, line: Line, request: int) -> list[Cue]:
        """So that any client can be shown what a modern server did."""
        told: list[Cue] = []
        cues, start_ms = deque(self._outcome(key, line, request)), 0
        while cues:
            delay_ms, said, payload = cues.popleft()
            delay_ms += start_ms
            if isinstance(said, inputs.Reply) and said.needs is not None:
                for method, question in questions_in(said, payload):
                    number = next(self._question_numbers)
                    told.append(Cue(delay_ms, inputs.Asked(0, number, method, request), question))
                    told.append(Cue(delay_ms, inputs.CallbackReturned(0, number), None))
                cues, start_ms = deque(self._outcome(key, line, request)), delay_ms
            elif isinstance(said, inputs.Reply) and said.hello is not None:
                told.append(
                    Cue(delay_ms, replace(said, hello=replace(said.hello, revisions=LEGACY[:1])), None)
                )
            else:
                told.append(Cue(delay_ms, said, payload))
        return told

    def _cues_for(self, key: Key, line: Line, request: int) -> list[Cue] | None:
        now, queue = line.agenda.time(), self._queues.get(key, deque())
        self._outages.advance(now)
        while queue and queue[0] in self._outages.bygone:
            queue.popleft()
        touches_server = key[0] != OPEN or line.wire != "http"
        if touches_server and (refusal := self._outages.instead_of(queue[0] if queue else None, now)):
            return refusal
        if not queue:
            return None
        exchange = queue.popleft()
        self._resumptions[line.attempt, request] = exchange.resumption
        self._outages.reach(exchange, now)
        return exchange.cues

    def _unrecorded(self, key: Key) -> list[Cue]:
        method = key[0]
        said: HookResult = inputs.Reply(0, 1, _BODY)
        if method in CALLS:
            instead = "its last good answer" if key in self._last_good else "a placeholder"
            self._warn(f"the recording has no outcome left for {' '.join(key)!r}, so it gets {instead}")
        if method in (STREAM, RESUME):
            said = inputs.Rejected(0, 1, 405)
        elif method == "subscriptions/listen":
            said = inputs.Notified(0, "notifications/subscriptions/acknowledged", 1)
        elif method.startswith("notifications/"):
            said = inputs.Accepted(0, 1)
        elif key in self._last_good:
            return [self._last_good[key]]
        elif method in HANDSHAKE and self._turns_all_away:
            return self._turns_all_away
        elif method in HANDSHAKE:
            missing = inputs.RpcError(METHOD_NOT_FOUND, f"{method} is not in the recording")
            said = inputs.Reply(0, 1, _BODY, missing)
        return [Cue(0, said, None)]

    def _perform(self, line: Line, cues: list[Cue], request: int) -> None:
        for index, (delay_ms, said, payload) in enumerate(cues):
            if isinstance(said, inputs.CallbackReturned) and (line.attempt, said.question) in self._answered:
                continue
            if isinstance(said, inputs.CallbackReturned):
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
            line.tell(said, round(delay_ms / self._speed), payload)

    def _warn(self, caveat: str) -> None:
        if caveat not in self._warned:
            self._warned.add(caveat)
            logging.getLogger("mcpledger").warning("playing %r: %s", self._part.server, caveat)


def _is_good(said: HookResult) -> bool:
    return isinstance(said, inputs.Reply) and not (said.error or said.flaw) and said.needs is None
