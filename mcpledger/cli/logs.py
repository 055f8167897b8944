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
    str | None, typer.Option("--at", metavar="SEQ|TIME", help="As it stood then: 412, 2h, 2026-03-01T09:30.")
]


def log_path(given: str | None) -> Path:
    if given and "://" in given:  # Not quoted back, since it may hold a password.
        raise LogUnavailable("this needs a log's file, not a URL")
    path = Path(given).expanduser() if given else Locations.from_environment().default_log(Path.cwd())
    if not given and not path.exists():
        raise LogUnavailable(f"this project has no log yet (it would be {path}); `mcpledger list` starts one")
    return path


def open_log(given: str | None) -> AbstractContextManager[Log]:
    """A log's file, a bundle, or the fleet's log."""
    return closing(PostgresLog(given) if given and is_url(given) else open_recording(log_path(given)))


def find_run(log: Log, given: str) -> str:
    """By the start of its name, or `last`."""
    if given == "last" and isinstance(log, Store) and (last := log.last_run()):
        return last
    runs = log.runs()
    found = runs[-1:] if given == "last" else [run for run in runs if run.startswith(given)]
    if not runs:
        raise LogUnavailable("the log holds no run of a host")
    if len(found) != 1:
        raise LogUnavailable(f"the log has {len(found) or 'no'} runs that match {given!r}")
    return found[0]


def find_moment(log: Log, at: str | None, run: str | None = None) -> tuple[str, int | None]:
    """`--at` and `--run` as arguments for `fold_run`. Without them: the newest live run, else the last."""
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
