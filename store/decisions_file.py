"""Reads the JSON Lines file in which release 0.1 kept a project's decisions, for migration."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import gates
from mcpledger.store.decisions import Change
from mcpledger.store.files import file_lock

# Ends a migrated file. Release 0.1 refuses a file with this line, so it cannot act on outdated decisions.
_MIGRATED = b'\n{"format":2,"server":"","event":{"type":"moved-to-state-store"}}\n'
_LOCK_WAIT_S = 60  # Another process may be migrating a large file.


class _Line(msgspec.Struct):
    """One decision in the file."""

    server: str
    event: (
        gates.ChoicesReset
        | gates.Commanded
        | gates.EntryDecided
        | gates.Switched
        | gates.ToolDrifted
        | gates.ToolsPinned
        | gates.TrustDecided
    )


def needs_migration(path: Path) -> bool:
    """Reads only the file's end, however long it is."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(_MIGRATED)))
            return file.read() != _MIGRATED
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise LogUnavailable(f"{path} cannot be read: {error.strerror}") from None


@contextmanager
def migrating(path: Path) -> Iterator[tuple[list[Change], int]]:
    """Yields the decisions that are still to migrate, and the number of damaged lines among them.

    It holds the lock that release 0.1 writes under, and marks the file if the block succeeds.
    """
    try:
        with (
            file_lock(path.with_suffix(".lock")).acquire(timeout=_LOCK_WAIT_S),
            path.open("a+b") as file,
        ):
            file.seek(0)
            data, history, skipped = file.read(), [], 0
            for text in filter(None, data.rpartition(_MIGRATED)[2].splitlines()):
                try:
                    line = msgspec.json.decode(text, type=_Line)
                    history.append((line.server, line.event))
                except ValueError:
                    skipped += 1
            yield list(history), skipped
            if not data.endswith(_MIGRATED):
                file.write(_MIGRATED)
    except OSError as error:
        raise LogUnavailable(f"{path} cannot be migrated: {error.strerror or error}") from None
