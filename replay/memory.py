"""A log in memory, for a short run that was simulated or shrunk."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.pages import Page, PageSource
from mcpledger.replay.bundle import is_checkpoint
from mcpledger.store.base import Row


def copy_pages(digests: Iterable[str], source: PageSource) -> PageSource:
    """A source of these pages that outlives the log they came from."""
    pages = {}
    for digest in set(digests):
        with suppress(LogUnavailable):
            pages[digest] = source(digest)

    def page(digest: str) -> Page:
        if digest not in pages:
            raise LogUnavailable(f"the listing {digest} is missing")
        return pages[digest]

    return page


class MemoryLog:
    """A `Log` over rows in memory."""

    def __init__(self, rows: Iterable[Row], pages: PageSource) -> None:
        self._rows, self.page = list(rows), pages

    def runs(self) -> list[str]:
        return list(dict.fromkeys(row.run for row in self._rows))

    def live_runs(self) -> list[str]:
        return []

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        return (row for row in self._rows if row.seq > after and run in (None, row.run))

    def segment_start(self, run: str, at: int | None = None) -> int:
        starts = (row.seq for row in self.rows(run) if is_checkpoint(row))
        return max((seq for seq in starts if at is None or seq <= at), default=0)

    def close(self) -> None:
        pass
