"""The server's side of a recording: each request that it got, and what it did next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from mcpledger.events import effects, inputs
from mcpledger.events.kinds import traffic
from mcpledger.events.pages import PageSource
from mcpledger.events.specs import ServerSpec
from mcpledger.replay.script.moves import Decided, Script
from mcpledger.replay.standin.peer import CALLS, RESUME, STREAM, HookResult

OPEN = "open"  # In place of a method: the connection itself.
ENDINGS = (inputs.Reply, inputs.Rejected, inputs.Broken, inputs.Unreadable)
HANDSHAKE = ("server/discover", "initialize")
_TELLING = (*CALLS, *HANDSHAKE, "tools/list")  # What every client sends.
Key = tuple[str, str]  # A method, and the tool's name, the page's cursor or the stream that is resumed.


class Cue(NamedTuple):
    delay_ms: int
    said: HookResult  # `CallbackReturned` marks the point at which the server had the answer to its question.
    payload: str | None


@dataclass(eq=False)
class RecordedExchange:
    key: Key
    at: int
    attempt: int
    request: int | None  # None for the opening.
    cues: list[Cue] = field(default_factory=list)
    has_ended: bool = False

    @property
    def resumption(self) -> Key:
        return RESUME, f"{self.attempt}/{self.request}"

    @property
    def ending(self) -> Cue | None:
        return next((cue for cue in self.cues if isinstance(cue.said, ENDINGS)), None)

    @property
    def is_down(self) -> bool:
        """The server was not there to take it."""
        said = self.cues[0].said if self.cues else None
        return (
            (isinstance(said, inputs.Broken) and not said.sent)
            or (isinstance(said, inputs.Rejected) and said.status in (502, 503, 504))
            or (isinstance(said, inputs.Lost) and self.key[0] == OPEN and said.exit_code is None)
        )


@dataclass
class Part:
    server: str
    spec: ServerSpec
    pages: PageSource
    caveats: Sequence[str]
    exchanges: list[RecordedExchange] = field(default_factory=list)
    renewals: list[tuple[int, inputs.Authorized]] = field(default_factory=list)  # Each with its delay.
    answers: list[tuple[int, inputs.CallbackReturned]] = field(default_factory=list)
    began: int = 0


def part_of(script: Script, *, by_clock: bool = False) -> Part:
    """What the server did unasked follows the last call before it, or `by_clock`, the opening."""
    reader = _Reader(Part(script.server, ServerSpec(""), script.pages, script.caveats), by_clock)
    for _, step in script.play():
        reader.read(step)
    return reader.part


class _Reader:
    def __init__(self, part: Part, by_clock: bool) -> None:
        self.part, self._by_clock = part, by_clock
        # By attempt and request; None for its opening.
        self._sent: dict[tuple[int, int | None], RecordedExchange] = {}
        self._on: dict[int, list[RecordedExchange]] = {}  # By attempt.
        self._names: dict[int, str] = {}
        self._questions: dict[tuple[int, int], RecordedExchange] = {}
        self._asked_at = self._consulted_at = 0

    def read(self, step: Decided) -> None:
        given = step.input
        if isinstance(given, inputs.Configure):
            self.part.began = self.part.began if self.part.spec.transport else step.mono
            self.part.spec = given.spec
        elif isinstance(given, inputs.Call):
            self._names[given.call] = given.name
        elif isinstance(given, inputs.Authorized):
            self.part.renewals.append((step.mono - self._asked_at, given))
        elif isinstance(given, inputs.CallbackReturned):
            self.part.answers.append((step.mono - self._consulted_at, given))
        elif isinstance(given, inputs.Observed):
            for event in step.events:
                if isinstance(event, traffic.ServerOutput) and self._on:
                    self._cue(self._anchor(max(self._on)), step, event)
        elif isinstance(given, inputs.AttemptInput) and type(given) is not inputs.Begin:
            self._heard(step, given)
        for effect in step.effects:
            self._did(step.mono, effect)

    def _heard(self, step: Decided, given: inputs.AttemptInput) -> None:
        if given.attempt not in self._on:
            return
        number: Any = getattr(given, "request", None)
        exchange = self._sent.get((given.attempt, number)) if number or type(given) is inputs.Opened else None
        if exchange is None:
            # An id that was never ours must not become that of the request which it follows.
            self._cue(self._anchor(given.attempt), step, replace(given, request=None) if number else given)
        else:
            self._cue(exchange, step, given)
            exchange.has_ended |= isinstance(given, ENDINGS)

    def _anchor(self, attempt: int) -> RecordedExchange:
        """What led to something unasked. Clients differ in what else they send, so a call is best."""
        earlier = self._on[attempt]
        unanswered = [one for one in earlier[-64:] if not one.has_ended and one.key[0] in _TELLING]
        if unanswered:
            return unanswered[-1]
        if self._by_clock:
            return earlier[0]
        return next((one for one in reversed(earlier) if one.key[0] in (*CALLS, *HANDSHAKE)), earlier[0])

    def _cue(self, exchange: RecordedExchange, step: Decided, said: HookResult) -> None:
        exchange.cues.append(Cue(step.mono - exchange.at, said, step.payload))
        if isinstance(said, inputs.Asked):
            self._questions[said.attempt, said.question] = exchange

    def _did(self, at: int, effect: effects.Effect) -> None:
        match effect:
            case effects.Open(attempt):
                self._begin(RecordedExchange((OPEN, ""), at, attempt, None))
            case effects.Respond(attempt, question) if (attempt, question) in self._questions:
                exchange = self._questions.pop((attempt, question))
                exchange.cues.append(Cue(at - exchange.at, inputs.CallbackReturned(attempt, question), None))
            case effects.Send(attempt, request, method, _, call, cursor):
                self._begin(
                    RecordedExchange((method, self._names.get(call or 0, cursor)), at, attempt, request)
                )
            case effects.Listen(attempt, request, _, resume):
                stream = RecordedExchange((STREAM, ""), at, attempt, request)
                stream.key = stream.resumption if resume else stream.key
                self._begin(stream)
            case effects.Abandon(attempt, request) if (attempt, request) in self._sent:
                self._sent[attempt, request].has_ended = True
            case effects.Authorize():
                self._asked_at = at
            case effects.RunCallback():
                self._consulted_at = at

    def _begin(self, exchange: RecordedExchange) -> None:
        self.part.exchanges.append(exchange)
        self._sent[exchange.attempt, exchange.request] = exchange
        self._on.setdefault(exchange.attempt, []).append(exchange)
