"""Finds the log, and the run and moment in it, that a command means."""

from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Annotated

import typer

from mcpledger.cli import flags
from mcpledger.config.locations import Locations
from mcpledger.events.errors import LogUnavailable
from mcpledger.replay.bundle import open_recording
from mcpledger.store import moments
from mcpledger.store.base import Log, Store
from mcpledger.store.postgres import PostgresLog, is_url

At = Annotated[
    str | None,
    typer.Option("--at", metavar="SEQ|TIME", help="At this record or time: 412, 2h, 2026-03-01T09:30."),
]


def log_path(name: str | None) -> Path:
    if name and "://" in name:  # Not quoted back, since it may hold a password.
        raise LogUnavailable("this needs a log's file, not a URL")
    path = Path(name).expanduser() if name else Locations.from_environment().default_log(Path.cwd())
    if not name and not path.exists():
        raise LogUnavailable(f"this project has no log yet (it would be {path}); `mcpledger list` starts one")
    return path


def open_log(name: str | None) -> AbstractContextManager[Log]:
    """Open a log file, a bundle, or a fleet's log."""
    return closing(PostgresLog(name) if name and is_url(name) else open_recording(log_path(name)))


def find_run(log: Log, name: str) -> str:
    """Find a run by the start of its name, or the newest for `last`."""
    if name == "last" and isinstance(log, Store) and (last := log.last_run()):
        return last
    runs = log.runs()
    found = runs[-1:] if name == "last" else [run for run in runs if run.startswith(name)]
    if not runs:
        raise LogUnavailable("the log holds no run of a host")
    if len(found) != 1:
        raise LogUnavailable(f"the log has {len(found) or 'no'} runs that match {name!r}")
    return found[0]


def find_moment(log: Log, at: str | None, run: str | None = None) -> tuple[str, int | None]:
    """Turn `--at` and `--run` into arguments for `fold_run`. The default is the newest live or last run."""
    chosen = find_run(log, run) if run else None
    if at is None:
        return chosen or next(reversed(log.live_runs()), None) or find_run(log, "last"), None
    if at.isdecimal() and len(at) < 19:
        found = moments.at_seq(log, int(at), chosen)
    else:
        found = moments.at_time(log, flags.moment(at) * 1000, chosen)
    if found is None:
        raise LogUnavailable(f"{f'run {chosen}' if chosen else 'the log'} has no record at {at}")
    return found
