"""The interfaces for reading a log, and the row type that they share."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import msgspec
from msgspec.structs import force_setattr, replace

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.inputs import StartCall
from mcpledger.events.kinds.traffic import CallStarted
from mcpledger.events.pages import Page, decode_page
from mcpledger.events.records import Record, RecordEvents, decode_entry, decode_record
from mcpledger.events.specs import Handle

T = TypeVar("T")

RETENTION = "retention-"  # Starts the name of a run that holds one `pruned` event and had no host.
COMMAND = "command-"  # Starts the name of a run that holds decisions made without a host.
_HEX_DIGITS = "0123456789abcdef"
_NO_VERDICT = StartCall(0, "", Handle(0, "")).verdict  # The encoder omits this object, but not an equal one.


class LogDamaged(LogUnavailable):
    """The log can be reached, but a part of it cannot be read."""


class Row(NamedTuple):
    """A record as it is stored: its number, its run, its JSON and its hash in the chain."""

    seq: int
    run: str
    body: bytes
    hash: bytes

    def record(self) -> Record:
        record = self._decoded(decode_record)
        call = record.input
        if type(call) is StartCall and call.verdict is _NO_VERDICT:  # Undo `as_stored`.
            for event in record.events:
                if type(event) is CallStarted:
                    force_setattr(call, "verdict", event.verdict)
        return record

    def entry(self) -> RecordEvents:
        return self._decoded(decode_entry)

    def _decoded(self, decode: Callable[[bytes], T]) -> T:
        try:
            return decode(self.body)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise LogDamaged(f"record {self.seq} is damaged: {error}") from None


class Log(Protocol):
    """A readable log or bundle. Every method raises `LogUnavailable`, and nothing else, when it fails."""

    def runs(self) -> list[str]:
        """The names of hosts' runs, oldest first."""

    def live_runs(self) -> list[str]:
        """The runs whose host is running now, oldest first."""

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        """The rows after a `seq`, in order and in constant memory."""

    def segment_start(self, run: str, at: int | None = None) -> int:
        """The `seq` of the run's last checkpoint, or of the last one not after `at`. 0 if there is none."""

    def page(self, digest: str) -> Page: ...

    def close(self) -> None: ...


class Head(NamedTuple):
    """A run's last record. Its hash covers all of the run before it."""

    seq: int
    hash: str


class Removals(NamedTuple):
    """What retention has removed from a log, according to its last `pruned` event."""

    anchors: set[tuple[str, str]]  # A run, and the hash of a removed record that a remaining one follows.
    total: int = 0
    horizon: int = 0  # The highest `seq` removed.


@runtime_checkable
class Store(Log, Protocol):
    """A whole log, in SQLite or PostgreSQL, as opposed to a bundle."""

    def last_run(self) -> str | None: ...

    def page_content(self, digest: str) -> bytes | None: ...

    def page_digests(self) -> list[str]: ...

    def removals(self) -> Removals: ...

    def integrity_error(self) -> str:
        """The first error that the database's own check finds, or "". Any thread may call this."""

    def snapshot(self) -> AbstractContextManager[None]:
        """A context in which all reads see the log as it was at one moment."""


def as_stored(record: Record) -> Record:
    """The record without its call's verdict, which is large and is stored in the event too."""
    call, first = record.input, record.events[0] if record.events else None
    if type(call) is StartCall and type(first) is CallStarted and call.verdict == first.verdict:
        return replace(record, input=replace(call, verdict=_NO_VERDICT))
    return record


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
    # A tool may be called "page" too, and then it is a key with other text for its value.
    return [
        name for name in named if isinstance(name, str) and len(name) == 32 and not name.strip(_HEX_DIGITS)
    ]


def page_reader(content_of: Callable[[str], bytes | None], log_name: object) -> Callable[[str], Page]:
    """A store's `page` method, which keeps the listings that it decoded last."""

    def page(digest: str) -> Page:
        if (content := content_of(digest)) is None:
            raise LogUnavailable(f"the listing {digest} is missing from {log_name}")
        try:
            return decode_page(content)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise LogUnavailable(f"the listing {digest} in {log_name} is damaged: {error}") from None

    return functools.lru_cache(maxsize=256)(page)


def batch_sizes(largest: int) -> Iterator[int]:
    """The sizes of a reader's batches: small at first, for callers that want one row."""
    return itertools.chain((1, 64), itertools.repeat(largest))
