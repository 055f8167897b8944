"""Finds the recording, the run and the server that a debugging command means."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from mcpledger.cli import completion, output
from mcpledger.cli.logs import find_run
from mcpledger.events.errors import ConfigError, LogUnavailable
from mcpledger.replay.export import ExportScope, last_failure
from mcpledger.replay.script.from_log import servers_in
from mcpledger.store.base import Log

Bundle = Annotated[
    str | None, typer.Argument(metavar="BUNDLE", help="A bundle; without one, the log.", show_default=False)
]
Server = Annotated[
    str | None,
    typer.Option("--server", metavar="NAME", help="This server.", autocompletion=completion.any_servers),
]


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
    failure = last_failure(log, ExportScope([server] if server else ()))
    if failure:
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
