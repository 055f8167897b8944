"""What every store offers to those who read it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import msgspec
from msgspec.structs import force_setattr, replace

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.inputs import Call
from mcpledger.events.kinds.traffic import CallStarted
from mcpledger.events.pages import Page
from mcpledger.events.records import Record, RecordEvents, decode_entry, decode_record
from mcpledger.events.specs import Handle

T = TypeVar("T")

RETENTION = "retention-"  # Starts the name of a run that holds one `pruned` event and had no host.
COMMAND = "command-"  # Starts the name of a run that holds decisions made without a host.
_DIGEST_LENGTH = 32
_NO_VERDICT = Call(0, "", Handle(0, "")).verdict  # Only this very object is left out when it is encoded.


class LogDamaged(LogUnavailable):
    """It is a log, and could be reached, but a part of it cannot be read."""


class Row(NamedTuple):
    seq: int
    run: str
    body: bytes
    hash: bytes

    def record(self) -> Record:
        record = self._decoded(decode_record)
        restore_verdict(record)
        return record

    def entry(self) -> RecordEvents:
        return self._decoded(decode_entry)

    def _decoded(self, decode: Callable[[bytes], T]) -> T:
        try:
            return decode(self.body)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise LogDamaged(f"record {self.seq} is damaged: {error}") from None


class Log(Protocol):
    """Every method raises `LogUnavailable`, and nothing else, when the store fails."""

    def runs(self) -> list[str]:
        """Those of hosts, oldest first."""

    def live_runs(self) -> list[str]:
        """Those whose host is running now, oldest first."""

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        """By `seq`, in constant memory."""

    def segment_start(self, run: str, at: int | None = None) -> int:
        """The `seq` of the run's last checkpoint, or of the last one not after `at`. 0 if there is none."""

    def page(self, digest: str) -> Page: ...

    def close(self) -> None: ...


class EmptyLog:
    """Of a project in which no host has run."""

    def runs(self) -> list[str]:
        return []

    live_runs = runs

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        return iter(())

    def segment_start(self, run: str, at: int | None = None) -> int:
        return 0

    def page(self, digest: str) -> Page:
        raise LogUnavailable(f"the listing {digest} is missing")

    def close(self) -> None:
        pass


class Head(NamedTuple):
    """A run's last record. Its hash covers all of the run before it."""

    seq: int
    hash: str


class Removals(NamedTuple):
    """What retention has taken from a log, by its own account."""

    anchors: set[tuple[str, str]]  # A run, and the hash of a removed record that a remaining one follows.
    total: int = 0
    horizon: int = 0  # The highest `seq` removed.


@runtime_checkable
class Store(Log, Protocol):
    """A log where it is kept, in SQLite or PostgreSQL. A bundle is only an excerpt of one."""

    def last_run(self) -> str | None: ...

    def page_content(self, digest: str) -> bytes | None: ...

    def page_digests(self) -> list[str]: ...

    def removals(self) -> Removals: ...

    def integrity_error(self) -> str:
        """What the store's own check of its files finds, if it has one. Any thread may ask."""

    def snapshot(self) -> AbstractContextManager[None]:
        """All reads inside it see the log of one moment."""


def as_stored(record: Record) -> Record:
    """A call's verdict is a large part of it, so it is stored only in its event."""
    given, first = record.input, record.events[0] if record.events else None
    if type(given) is Call and type(first) is CallStarted and given.verdict == first.verdict:
        return replace(record, input=replace(given, verdict=_NO_VERDICT))
    return record


def restore_verdict(record: Record) -> None:
    """In a record that has just been decoded."""
    given = record.input
    if type(given) is Call and given.verdict is _NO_VERDICT:
        for event in record.events:
            if type(event) is CallStarted:
                force_setattr(given, "verdict", event.verdict)


def pages_named(body: bytes) -> list[str]:
    """The digests of the listings that some JSON names: a record, an input or a server's cache.

    It reads the fields `page` and `pages` wherever they are, so it also finds those in a checkpoint's
    machines and in a later release's events.
    """
    if b'"page' not in body:
        return []
    try:
        pending = [msgspec.json.decode(body)]
    except (ValueError, RecursionError):
        return []  # Damage is reported where the record is decoded.
    named: list[object] = []
    for value in pending:
        if isinstance(value, dict):
            named += [value.get("page"), *(pages if isinstance(pages := value.get("pages"), list) else ())]
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return [name for name in named if isinstance(name, str) and len(name) == _DIGEST_LENGTH]


def fell_behind(after: int, removed_to: int) -> LogUnavailable:
    return LogUnavailable(
        f"retention removed records {after + 1} to {removed_to} before they were read."
        f" To fix: read on after record {removed_to}, or raise the log's bounds with `mcpledger prune --save`"
    )


def batch_sizes(largest: int) -> Iterator[int]:
    """The sizes of a reader's batches: small at first, for callers that want one row."""
    return itertools.chain((1, 64), itertools.repeat(largest))
