"""What every store offers to those who read it."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import msgspec

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.pages import Page
from mcpledger.events.records import Entry, Record, decode_entry, decode_record


class Row(NamedTuple):
    seq: int
    run: str
    body: bytes
    hash: bytes

    def record(self) -> Record:
        try:
            return decode_record(self.body)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise LogUnavailable(f"record {self.seq} is damaged: {error}") from None

    def entry(self) -> Entry:
        try:
            return decode_entry(self.body)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise LogUnavailable(f"record {self.seq} is damaged: {error}") from None


class Log(Protocol):
    """Every method raises `LogUnavailable`, and nothing else, when the store fails."""

    def runs(self) -> list[str]:
        """Oldest first."""

    def live_runs(self) -> list[str]:
        """Those whose host is running now, oldest first."""

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        """By `seq`, in constant memory."""

    def segment_start(self, run: str, at: int | None = None) -> int:
        """The `seq` of the run's last checkpoint, or of the last one not after `at`. 0 if there is none."""

    def page(self, digest: str) -> Page: ...

    def close(self) -> None: ...
