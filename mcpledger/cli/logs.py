"""Finds the log, and the run, server and moment in it, that a command means."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import datetime
from pathlib import Path

import typer

from mcpledger.cli import output
from mcpledger.config.locations import Locations
from mcpledger.events.errors import ConfigError, LogUnavailable
from mcpledger.replay.bundle import open_recording
from mcpledger.replay.export import ExportScope, last_failure
from mcpledger.replay.script.from_log import servers_in
from mcpledger.store import moments
from mcpledger.store.base import Log, Store
from mcpledger.store.postgres import PostgresLog, is_url

_UNIT_S = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def duration_s(text: str) -> float | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text.strip())
    return float(found[1]) * _UNIT_S[found[2]] if found else None


def moment(text: str) -> float:
    """Parse a time ago, or a date and time, which is local unless it names its zone."""
    ago = duration_s(text)
    try:
        return datetime.fromisoformat(text.strip()).timestamp() if ago is None else time.time() - ago
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is not a time. To fix: use a form such as 90s, 2h, 7d, 2026-03-01 or 2026-03-01T09:30"
        ) from None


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
        found = moments.at_time(log, moment(at) * 1000, chosen)
    if found is None:
        raise LogUnavailable(f"{f'run {chosen}' if chosen else 'the log'} has no record at {at}")
    return found


def source(bundle: str | None, log: str | None) -> str | None:
    if bundle is not None and log is not None:
        raise typer.BadParameter("give a bundle or --log, not both")
    return log if bundle is None else bundle


def check_names(log: Log, servers: Collection[str]) -> None:
    known: set[str] = set()
    for run in reversed(log.runs()):
        if known.issuperset(servers):
            break
        known.update(servers_in(log, run))
    if missing := set(servers) - known:
        others = output.one_line(", ".join(sorted(known))) or "none"
        raise LogUnavailable(f"no server is named {min(missing)!r}; the recording has {others}")


def choose_run(log: Log, run: str | None, server: str | None, seq: int | None = None) -> str:
    """Choose the named run, else that of record `seq`, else the last that failed or had the server."""
    check_names(log, [server] if server else ())
    if run:
        return find_run(log, run)
    if seq is not None:
        row = next(log.rows(after=seq - 1), None) if 0 < seq < 2**62 else None
        if row is None or row.seq != seq:
            raise ConfigError(f"there is no record {seq}")
        return row.run
    if failure := last_failure(log, ExportScope([server] if server else ())):
        return failure.run
    having = (name for name in reversed(log.runs()) if server is None or server in servers_in(log, name))
    return next(having, None) or find_run(log, "last")


@contextmanager
def as_config_error() -> Iterator[None]:
    """Report the `ValueError` for a missing server or failure as wrong input."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(output.one_line(str(error))) from None
