"""Gives recorded inputs to today's machine, performs nothing, and compares the decisions."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from mcpledger.actors import machine
from mcpledger.events import inputs
from mcpledger.events.kinds import Event, runs
from mcpledger.events.limits import Limits
from mcpledger.events.pages import PageSource
from mcpledger.events.records import Record, encode
from mcpledger.store.reading import Row


@dataclass(frozen=True)
class Divergence:
    seq: int
    run: str
    record: Record
    events: tuple[Event, ...]  # What happens now.
    effects: bytes


@dataclass
class Report:
    records: int = 0
    skipped: int = 0  # Those that follow a divergence on their server, or that nothing leads up to.
    divergences: list[Divergence] = field(default_factory=list)


class RunReplayer:
    def __init__(self, pages: PageSource) -> None:
        self._pages = pages
        self._limits = Limits()
        self._has_same_rules = True
        self._machines: dict[str, machine.Machine | None] = {}  # None while its state is unknown.
        self._has_begun = False

    def feed(self, row: Row, report: Report) -> None:
        record = row.record()
        given = record.input
        report.records += 1
        if isinstance(given, inputs.Observed):
            return
        if isinstance(given, inputs.Checkpoint):
            self._open_segment(given, record.events[0])
            return
        m = self._machine_for(record)
        if m is None:
            report.skipped += 1
            return
        events, effects = machine.step(m, given, record.time, record.mono)
        encoded = encode(effects)
        if tuple(events) != record.events or (self._has_same_rules and encoded != bytes(record.effects)):
            report.divergences.append(Divergence(row.seq, row.run, record, tuple(events), encoded))
            self._machines[record.server] = None

    def _open_segment(self, checkpoint: inputs.Checkpoint, opened: Event) -> None:
        assert isinstance(opened, runs.SegmentOpened)
        self._limits = msgspec.convert(opened.header.limits, Limits)
        self._has_same_rules = opened.header.rules == machine.RULES
        is_fresh_start = not self._has_begun or isinstance(opened, runs.Gap)
        self._has_begun = True
        for server, saved in checkpoint.machines.items():
            if is_fresh_start or self._machines.get(server) is None:
                restored = machine.restore(saved, self._limits, self._pages) if self._has_same_rules else None
                self._machines[server] = restored

    def _machine_for(self, record: Record) -> machine.Machine | None:
        m = self._machines.get(record.server)
        is_first = record.server not in self._machines
        if is_first or (m is None and not self._has_same_rules and isinstance(record.input, inputs.Begin)):
            m = self._machines[record.server] = machine.Machine(limits=self._limits, pages=self._pages)
        return m


def replay_rows(rows: Iterable[Row], pages: PageSource) -> Report:
    report = Report()
    replayers: dict[str, RunReplayer] = {}
    for row in rows:
        if row.run not in replayers:
            replayers[row.run] = RunReplayer(pages)
        replayers[row.run].feed(row, report)
    return report
