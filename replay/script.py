"""One server's inputs, in a form that still makes sense when others are taken out from between them.

A recorded reply names its request by numbers that depend on all that came before. A `Move` names it by
what it was for, and gets the numbers that it has in the run at hand.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from mcpledger.actors import machine
from mcpledger.actors.machine.state import LEGACY, MODERN
from mcpledger.actors.machine.transitions import BLOCKED
from mcpledger.events import inputs
from mcpledger.events.effects import Effect
from mcpledger.events.kinds import Event, runs
from mcpledger.events.kinds.lifecycle import Configured
from mcpledger.events.limits import Limits
from mcpledger.events.pages import PageSource
from mcpledger.events.records import NO_EFFECTS, Record, encode
from mcpledger.events.specs import Handle, Standing, Verdict
from mcpledger.events.version import __version__
from mcpledger.replay.bundle import pages_named
from mcpledger.replay.memory import copy_pages
from mcpledger.store.reading import Log, Row

_NO_BODY = Handle(0, "")


class Decided(NamedTuple):
    time: int
    mono: int
    input: inputs.Input
    events: Sequence[Event]
    effects: Sequence[Effect]
    state: str  # Afterwards.
    payload: str | None = None


class Move(NamedTuple):
    time: int
    mono: int
    input: inputs.Input  # Its attempt or round counts back from the newest: 0, -1, and so on.
    about: str = ""  # The request that it concerns: "initialize", "list tools", "call 7".
    payload: str | None = None
    observed: tuple[Event, ...] = ()


@dataclass(frozen=True)
class Script:
    server: str
    limits: Limits
    pages: PageSource
    moves: Sequence[Move]

    def new_machine(self) -> machine.Machine:
        return machine.Machine(limits=self.limits, pages=self.pages)

    def play(self, m: machine.Machine | None = None) -> Iterator[tuple[Move, Decided]]:
        """A move that answers what was never asked is left out."""
        m = m or self.new_machine()
        for move in self.moves:
            given = _bound(m, move)
            if given is not None:
                events, effects = list(move.observed), list[Effect]()
                if type(given) is not inputs.Observed:
                    events, effects = machine.step(m, given, move.time, move.mono)
                yield move, Decided(move.time, move.mono, given, events, effects, m.state, move.payload)

    def rows(self, run: str) -> Iterator[Row]:
        return rows_of((step for _, step in self.play()), run, self.server, self.limits)


def rows_of(history: Iterable[Decided], run: str, server: str, limits: Limits) -> Iterator[Row]:
    """A run of its own, as a log would hold it."""
    header = runs.RunHeader(__version__, machine.RULES, msgspec.structs.asdict(limits))
    for seq, step in enumerate(history, 2):
        if seq == 2:
            opening = Record(step.time, step.mono, "", inputs.Checkpoint(), (runs.RunStarted(header),))
            yield Row(1, run, encode(opening), b"")
        effects = Raw(encode(step.effects)) if step.effects else NO_EFFECTS
        given: Any = step.input
        record = Record(step.time, step.mono, server, given, tuple(step.events), effects, step.payload)
        yield Row(seq, run, encode(record), b"")


def moves_of(history: Iterable[Decided], m: machine.Machine) -> Iterator[Move]:
    """`m` is in the state before the first of them."""
    for step in history:
        if type(step.input) is inputs.Observed:
            yield Move(step.time, step.mono, step.input, observed=tuple(step.events))
        else:
            yield Move(step.time, step.mono, *_unbound(m, step.input), step.payload)
            machine.step(m, step.input, step.time, step.mono)


def servers_in(log: Log, run: str) -> list[str]:
    """Those that had a machine, in the order of their first record."""
    found: dict[str, object] = {}
    for row in log.rows(run):
        entry = row.entry()
        for event in entry.events:
            if isinstance(event, runs.SegmentOpened):
                found |= event.servers
            elif isinstance(event, Configured):
                found[entry.server] = event
    return list(found)


def sole_server(log: Log, run: str, wanted: str | None) -> str:
    """Raises `ValueError` unless it is clear which server is meant."""
    servers = servers_in(log, run)
    if wanted in servers or (wanted is None and len(servers) == 1):
        return wanted or servers[0]
    problem = "name a server" if wanted is None else f"no server is named {wanted!r}"
    raise ValueError(f"{problem}; run {run} has {', '.join(servers) or 'none'}")


def script_of(log: Log, run: str, server: str) -> Script:
    """Where the recording begins or resumes in mid-life, moves are made up that lead to that point."""
    moves: list[Move] = []
    limits, m, is_following = Limits(), None, False
    for row in log.rows(run):
        record = row.record()
        given, opened = record.input, record.events[0] if record.events else None
        if isinstance(given, inputs.Checkpoint) and isinstance(opened, runs.SegmentOpened):
            if is_following and not isinstance(opened, runs.Gap):
                continue
            limits, is_following = msgspec.convert(opened.header.limits, Limits), True
            m = machine.Machine(limits=limits, pages=log.page)
            if server in opened.servers:
                m = _restored(given.machines.get(server), opened.header.rules, m)
                moves += _lead_up(opened.servers[server], m, record, is_first=not moves)
        elif record.server == server and is_following:
            if m is None and isinstance(given, inputs.Begin):
                m = machine.Machine(limits=limits, pages=log.page)
                m.attempt = given.attempt
                moves.append(Move(record.time, record.mono, inputs.Reconnect()))
            if m is not None:
                step = Decided(record.time, record.mono, given, record.events, (), "", record.payload)
                moves += moves_of([step], m)
    # The script outlives the log that it was read from.
    named = [move.input for move in moves if isinstance(move.input, inputs.Reply | inputs.Configure)]
    return Script(server, limits, copy_pages(pages_named(encode(named)), log.page), moves)


def _restored(saved: Raw | None, rules: int, blank: machine.Machine) -> machine.Machine | None:
    try:
        return machine.restore(saved, blank.limits, blank.pages) if saved and rules == machine.RULES else None
    except msgspec.ValidationError:
        return None


def _lead_up(standing: Standing, m: machine.Machine | None, at: Record, is_first: bool) -> Iterator[Move]:
    def move(given: inputs.Input, about: str = "") -> Move:
        return Move(at.time, at.mono, given, about)

    state, spec = standing.state, standing.spec
    blocked: Any = state if state in BLOCKED else None
    verdict = (
        Verdict(False, standing.gate, reason=standing.reason, fix=standing.fix) if blocked else Verdict()
    )
    if not is_first:
        yield move(inputs.Stop())
    yield move(inputs.Configure(spec, verdict, blocked, standing.known, m.seed if m else 0, start=False))
    if state in ("pending", "connected", "reconnecting"):
        yield move(inputs.Start())
    if state == "connected":
        yield from (move(*answer) for answer in _handshake(standing))
    for call in m.calls.values() if m else ():
        yield move(call.asked)


def _handshake(standing: Standing) -> Iterator[tuple[inputs.Input, str]]:
    is_modern, has_session = standing.revision in MODERN, standing.spec.url and standing.revision in LEGACY
    session = _NO_BODY if has_session else None
    hello = inputs.Hello(
        (standing.revision,), standing.capabilities, "", "", standing.known.instructions, session
    )
    yield inputs.Begin(0, standing.spec), ""
    yield inputs.Opened(0), ""
    if not is_modern:
        yield inputs.Reply(0, 0, _NO_BODY, inputs.RpcError(-32601, "Method not found")), "probe"
    yield inputs.Reply(0, 0, _NO_BODY, hello=hello), "probe" if is_modern else "initialize"
    yield inputs.Accepted(0, 0), "initialized"
    acknowledged = inputs.Notified(0, "notifications/subscriptions/acknowledged", 0)
    yield acknowledged if is_modern else inputs.Accepted(0, 0), "listen"
    for kind, listing in standing.known.listings.items():
        for number, page in enumerate(listing.pages, 1):
            cursor = Handle(1, str(number)) if number < len(listing.pages) else None
            yield inputs.Reply(0, 0, _NO_BODY, page=page, cursor=cursor), f"list {kind}"
    for kind in ("tools", "prompts", "resources", "templates"):
        yield inputs.Reply(0, 0, _NO_BODY, inputs.RpcError(-32601, "Method not found")), f"list {kind}"


def purpose_of(m: machine.Machine, attempt: int, number: int | None) -> str:
    """What a request that still awaits its answer is for."""
    link = m.link_of(attempt)
    request = link.requests.get(number or 0) if link else None
    return f"{request.purpose} {request.call or request.subject}".strip() if request else ""


def _unbound(m: machine.Machine, given: Any) -> tuple[inputs.Input, str]:
    if isinstance(given, inputs.Authorized):
        return replace(given, round=given.round - m.credentials.round), ""
    if not isinstance(given, inputs.AttemptInput):
        return given, ""
    if isinstance(given, inputs.Begin):
        return inputs.Begin(given.attempt - m.attempt, given.spec), ""
    about = purpose_of(m, given.attempt, getattr(given, "request", None))
    changes = {"request": 0} if about else {}
    return replace(given, attempt=given.attempt - m.attempt, **changes), about


def _bound(m: machine.Machine, move: Move) -> inputs.Input | None:
    given = move.input
    if m.state == "new" and type(given) is not inputs.Configure:
        return None
    if isinstance(given, inputs.Authorized):
        return replace(given, round=given.round + m.credentials.round)
    if not isinstance(given, inputs.AttemptInput):
        return given
    attempt = given.attempt + m.attempt
    if isinstance(given, inputs.Begin):
        return machine.opening(m, attempt)
    link = m.link_of(attempt)
    # No transport speaks before it has been told to open, and none has messages before it has opened.
    if attempt < 1 or (link is not None and link.phase == "queued"):
        return None
    if link is not None and link.phase == "opening" and isinstance(given, inputs.Asked | inputs.Notified):
        return None
    if not move.about:
        is_taken = link is not None and getattr(given, "request", None) in link.requests
        return None if is_taken else replace(given, attempt=attempt)
    for number in link.requests if link else ():
        if purpose_of(m, attempt, number) == move.about:
            return replace(given, attempt=attempt, request=number)
    return None
