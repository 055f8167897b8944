"""Finds the log, and the run in it, that a command means."""

from contextlib import AbstractContextManager, closing
from pathlib import Path

from mcpledger.config.locations import Locations
from mcpledger.events.errors import LogUnavailable
from mcpledger.store.reading import Log
from mcpledger.store.sqlite import SqliteLog


def log_path(given: str | None) -> Path:
    path = Path(given).expanduser() if given else Locations.from_environment().default_log(Path.cwd())
    if not given and not path.exists():
        raise LogUnavailable(f"this project has no log yet (it would be {path}); `mcpledger list` starts one")
    return path


def open_log(given: str | None) -> AbstractContextManager[Log]:
    return closing(SqliteLog(log_path(given)))


def find_run(log: Log, given: str) -> str:
    """By the start of its name, or `last`."""
    runs = log.runs()
    found = runs[-1:] if given == "last" else [run for run in runs if run.startswith(given)]
    if len(found) != 1:
        raise LogUnavailable(f"the log has {len(found) or 'no'} runs that match {given!r}")
    return found[0]
