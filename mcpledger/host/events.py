"""Follows a running host's events in its log."""

import math
from collections.abc import AsyncGenerator
from contextlib import closing

import trio

from mcpledger.host.runtime import Runtime
from mcpledger.store.history import Event, events_of
from mcpledger.store.sqlite import SqliteLog


async def follow_events(
    runtime: Runtime, after: Event | tuple[int, int] | int | None
) -> AsyncGenerator[Event, None]:
    if isinstance(after, Event):
        after = after.seq, after.index
    position = after if isinstance(after, tuple) else (after or 0, math.inf)
    journal, read_to = runtime.journal, position[0] - 1
    # Its own connection, so that it can read the run's last events after the host has closed.
    with closing(SqliteLog(journal.log.path)) as log:
        while True:
            had_ended, commits = runtime.has_ended.is_set(), journal.commits
            for row in log.rows(journal.run, read_to):
                read_to = row.seq
                await trio.lowlevel.checkpoint()
                for event in events_of([row]):
                    if (event.seq, event.index) > position:
                        yield event
            if had_ended:
                return
            if commits == journal.commits and not runtime.has_ended.is_set():
                await journal.committed.park()
