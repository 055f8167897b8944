"""Finds where one server's history differs between two runs."""

import re
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import msgspec

from mcpledger.actors.machine.transitions import BLOCKED, CONNECTING
from mcpledger.events.kinds import StoredEvent, lifecycle, runs, traffic
from mcpledger.events.pages import items_of
from mcpledger.store.base import Log
from mcpledger.store.history import Event, typed_events_of

_MILESTONES = {
    *BLOCKED,
    *CONNECTING,
    *("idle", "connected", "needs-auth", "failed", "removed"),
    *("fell-back", "list-failed", "expired", "faulted"),
}
# What differs between any two machines or runs: fingerprints, paths, ports, process ids and durations.
_INCIDENTAL = re.compile(r"\[secret:\w+\]|(?:[A-Za-z]:)?[\\/][^\s'\"]+|\d+\.\d[\d.]*|\d{4,}")
_PRIVATE_TO_A_MACHINE = ("identity", "account", "file")


@dataclass
class ServerHistory:
    """What happened to one server in one run."""

    milestones: list[tuple[object, Event]] = field(default_factory=list)  # Each with what it is compared by.
    facts: dict[str, Any] = field(default_factory=dict)
    joined_at: str = ""  # Its state, if the recording begins midway.


@dataclass(frozen=True)
class Comparison:
    """How two histories of one server differ."""

    server: str
    shared: list[Event]
    a: Event | None  # The first that differ. None where a history has no more.
    b: Event | None
    differences: dict[str, tuple[Any, Any]]  # In the entry, the host and the server's software.
    only_in: str = ""  # "A" or "B", if the other run has no such server.

    @property
    def differs(self) -> bool:
        return self.a is not None or self.b is not None or bool(self.only_in)


def histories_in(log: Log, run: str) -> dict[str, ServerHistory]:
    histories: dict[str, ServerHistory] = {}
    host: dict[str, Any] = {}
    for event, stored in typed_events_of(log.rows(run)):
        if isinstance(stored, runs.SegmentOpened):
            host = {"mcpledger": stored.header.version} | stored.header.limits
            for name, server in stored.servers.items():
                if name not in histories:
                    histories[name] = ServerHistory(facts=host | _entry(server.spec), joined_at=server.state)
                    if (listing := server.known.listings.get("tools")) is not None:
                        histories[name].facts["tools"] = sorted(items_of(listing.pages, log.page))
        elif event.server:
            history = histories.setdefault(event.server, ServerHistory(facts=dict(host)))
            history.facts |= _facts(stored, log)
            if event.type in _MILESTONES or (isinstance(stored, traffic.CallEnded) and _went_badly(stored)):
                history.milestones.append((_essence(event, history), event))
    return histories


def compare(a: dict[str, ServerHistory], b: dict[str, ServerHistory]) -> list[Comparison]:
    return [_compare(name, a.get(name), b.get(name)) for name in sorted(a | b)]


def _compare(server: str, a: ServerHistory | None, b: ServerHistory | None) -> Comparison:
    only_in = "B" if a is None else "A" if b is None else ""
    a, b = a or ServerHistory(), b or ServerHistory()
    differences = {
        name: (a.facts[name], b.facts[name])
        for name in a.facts
        if name in b.facts and a.facts[name] != b.facts[name]
    }
    shared: list[Event] = []
    for (left, in_a), (right, in_b) in zip_longest(_level(a, b), _level(b, a), fillvalue=(None, None)):
        if left != right or in_a is None:
            return Comparison(server, shared, in_a, in_b, differences, only_in)
        shared.append(in_a)
    return Comparison(server, shared, None, None, differences, only_in)


def _level(history: ServerHistory, other: ServerHistory) -> list[tuple[object, Event]]:
    """Its milestones from where it first stood as the other stands when its recording begins."""
    types = [event.type for _, event in history.milestones]
    if history.joined_at or other.joined_at not in types:
        return history.milestones
    return history.milestones[types.index(other.joined_at) + 1 :]


def _went_badly(ended: traffic.CallEnded) -> bool:
    return ended.outcome != "answered" or bool(ended.reason)


def _essence(event: Event, history: ServerHistory) -> object:
    fields = [event.data.get(name) for name in ("revision", "gate", "exit_code", "kind", "name", "outcome")]
    tools = history.facts.get("tools") if event.type == "connected" else None
    return event.type, fields, tools, _INCIDENTAL.sub("", event.data.get("reason", ""))


def _facts(stored: StoredEvent, log: Log) -> dict[str, Any]:
    if isinstance(stored, lifecycle.Configured):
        return _entry(stored.spec)
    if isinstance(stored, lifecycle.Connected):
        software = f"{stored.server_name} {stored.server_version}".strip()
        return {"software": software, "capabilities": stored.capabilities}
    if isinstance(stored, lifecycle.Listed) and stored.kind == "tools":
        return {"tools": sorted(items_of(stored.listing.pages, log.page))}
    return {}


def _entry(spec: msgspec.Struct) -> dict[str, Any]:
    """Fingerprints are keyed, so those of two machines cannot be compared."""
    text = re.sub(r"\[secret:\w+\]", "[secret]", msgspec.json.encode(msgspec.structs.asdict(spec)).decode())
    return {
        name: value for name, value in msgspec.json.decode(text).items() if name not in _PRIVATE_TO_A_MACHINE
    }
