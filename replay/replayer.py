"""Gives recorded inputs to today's machine, performs nothing, and compares the decisions."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from mcpledger.actors import machine
from mcpledger.actors.machine.transitions import CONNECTING
from mcpledger.events import inputs
from mcpledger.events.effects import Effect
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import Event, runs
from mcpledger.events.kinds.traffic import CallAnswered, CallDeferred, CallEnded, CallResumed, InputGiven
from mcpledger.events.limits import Limits
from mcpledger.events.pages import PageSource
from mcpledger.events.records import NO_EFFECTS, Record, encode
from mcpledger.store.base import Row

DIVERGENCES_KEPT = 100


@dataclass(frozen=True)
class Divergence:
    seq: int
    run: str
    record: Record
    events: tuple[Event, ...]  # What happens now.
    effects: bytes | None  # None under other rules, where they are not compared.


@dataclass
class Report:
    records: int = 0
    diverged: int = 0
    skipped: int = 0  # Those that follow a divergence on their server, or that nothing leads up to.
    divergences: list[Divergence] = field(default_factory=list)  # The first hundred.
    other_rules: set[int] = field(default_factory=set)


@dataclass
class _Joined:
    """A machine that began at an attempt's opening, and so knows nothing of what came before."""

    attempt: int
    calls: set[int]


class RunReplayer:
    """Follows one run. After a divergence, a server is taken up again where its state is next on record.

    That is a checkpoint, or under other rules, where checkpoints cannot be read, the opening of an attempt.
    """

    def __init__(self, pages: PageSource, report: Report | None = None) -> None:
        self.report = report or Report()
        self.header: runs.RunHeader | None = None
        self.limits = Limits()
        self.has_same_rules = True
        self.has_ended = False
        self.machines: dict[str, machine.Machine | None] = {}  # None while its state is unknown.
        self._pages = pages
        self._joined: dict[str, _Joined] = {}

    def feed(self, row: Row, record: Record) -> Divergence | None:
        given = record.input
        self.report.records += 1
        if type(given) is inputs.Observed:
            self.has_ended = not record.server and runs.RunEnded() in record.events
            return None
        if type(given) is inputs.Checkpoint:
            self._open_segment(row, record, given)
            return None
        m = self.machines.get(record.server) or self._new_machine(record)
        if m is None:
            self.report.skipped += 1
            return None
        if self._joined and record.server in self._joined:
            return self._feed_joined(row, record, m)
        return self._judge(row, record, *machine.step(m, given, record.time, record.mono))

    def _judge(
        self, row: Row, record: Record, events: list[Event], effects: list[Effect]
    ) -> Divergence | None:
        encoded = encode(effects) if self.has_same_rules else None
        if tuple(events) == record.events and (encoded is None or _is_same_json(encoded, record.effects)):
            return None
        return self._diverge(Divergence(row.seq, row.run, record, tuple(events), encoded))

    def _feed_joined(self, row: Row, record: Record, m: machine.Machine) -> Divergence | None:
        given, joined = record.input, self._joined[record.server]
        if isinstance(given, inputs.AttemptInput) and given.attempt < joined.attempt:
            self.report.skipped += 1
            # An earlier attempt may hand a call over to this one. Nothing then says what it asked.
            if any(type(event) is CallDeferred for event in record.events):
                self._lose(record.server)
            return None
        if isinstance(given, inputs.Call):
            joined.calls.add(given.call)
        events = tuple(machine.step(m, given, record.time, record.mono)[0])
        if any(_is_of_other_call(event, joined) for event in record.events):
            self.report.skipped += 1
            self._lose(record.server)
        elif events != record.events:
            return self._diverge(Divergence(row.seq, row.run, record, events, None))
        joined.calls.intersection_update(m.calls)
        return None

    def _diverge(self, divergence: Divergence) -> Divergence:
        self._lose(divergence.record.server)
        self.report.diverged += 1
        if len(self.report.divergences) < DIVERGENCES_KEPT:
            self.report.divergences.append(divergence)
        return divergence

    def _lose(self, server: str) -> None:
        self.machines[server] = None
        self._joined.pop(server, None)

    def _open_segment(self, row: Row, record: Record, checkpoint: inputs.Checkpoint) -> None:
        opened = record.events[0] if record.events else None
        if not isinstance(opened, runs.SegmentOpened):
            raise LogUnavailable(f"record {row.seq} is damaged: it is a checkpoint that names no run")
        self.header, self.limits = opened.header, msgspec.convert(opened.header.limits, Limits)
        self.has_same_rules = opened.header.rules in machine.KNOWN_RULES
        if not self.has_same_rules:
            self.report.other_rules.add(opened.header.rules)
        for server, saved in checkpoint.machines.items():
            if self.has_same_rules:
                self._lose(server)
                with suppress(msgspec.ValidationError):
                    self.machines[server] = machine.restore(
                        saved, self.limits, self._pages, opened.header.rules
                    )
            elif server not in self.machines or isinstance(opened, runs.Gap):
                self._lose(server)

    def _new_machine(self, record: Record) -> machine.Machine | None:
        given, server = record.input, record.server
        if self.header is None:
            return None
        if server in self.machines:
            # An opening that led to nothing came too late for its attempt.
            is_opening = isinstance(given, inputs.Begin) and record.effects != NO_EFFECTS
            if self.has_same_rules or not is_opening:
                return None
            assert isinstance(given, inputs.Begin)
            if given.state not in CONNECTING:
                return None
            self._joined[server] = _Joined(given.attempt, {call.command.call for call in given.waiting})
        m = self.machines[server] = machine.Machine(
            limits=self.limits, pages=self._pages, rules=self.header.rules
        )
        return m


def _is_same_json(a: bytes, b: msgspec.Raw) -> bool:
    return a == bytes(b) or bool(msgspec.json.decode(a) == msgspec.json.decode(b))


def _is_of_other_call(event: Event, joined: _Joined) -> bool:
    is_about_call = isinstance(event, CallEnded | CallAnswered | CallDeferred | CallResumed | InputGiven)
    return is_about_call and getattr(event, "call", None) not in (None, *joined.calls)


class LogReplayer:
    """Follows the interleaved runs of a log, and forgets each as it ends."""

    def __init__(self, pages: PageSource) -> None:
        self.report = Report()
        self._pages = pages
        self._runs: dict[str, RunReplayer] = {}

    def machine_of(self, run: str, server: str) -> machine.Machine | None:
        return self._runs[run].machines.get(server) if run in self._runs else None

    def feed(self, row: Row, record: Record) -> Divergence | None:
        run = self._runs.get(row.run)
        if run is None:
            run = self._runs[row.run] = RunReplayer(self._pages, self.report)
        divergence = run.feed(row, record)
        if run.has_ended:
            del self._runs[row.run]
        return divergence


def replay_rows(rows: Iterable[Row], pages: PageSource) -> Report:
    replayer = LogReplayer(pages)
    for row in rows:
        replayer.feed(row, row.record())
    return replayer.report
