"""`replay`: the same decisions again, with no server."""

import itertools
from collections.abc import Collection, Iterable
from typing import Annotated

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import check_names, find_run, log_path, open_log, source
from mcpledger.cli.story import print_report, tell
from mcpledger.events.errors import LogUnavailable
from mcpledger.replay.bundle import Bundle
from mcpledger.replay.replayer import Report, replay_rows
from mcpledger.store.base import Log, Row
from mcpledger.store.postgres import is_url


def replay(
    bundle: flags.Bundle = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show each input, and what the host did about it.")
    ] = False,
    until: Annotated[int | None, typer.Option(metavar="SEQ", min=1, help="Stop after this record.")] = None,
    servers: flags.Servers = None,
    run: flags.Run = None,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Replay a bundle, or every run in the log, and compare. Exits with 1 if a decision differs.

    Example: mcpledger replay bug.jsonl --explain
    """
    location = source(bundle, log)
    if explain or servers or run or until or is_url(location or ""):
        with open_log(location) as opened:
            report = _replay_part(opened, run, servers or (), until, explain, as_json)
    else:
        from mcpledger.replay.parallel import replay_file  # It imports multiprocessing.

        report = replay_file(log_path(location))
    if until is not None and not report.records:
        raise LogUnavailable(f"the recording begins after record {until}, so nothing was replayed")
    if explain:
        report.divergences.clear()  # Each has been shown in its place.
    if not (explain and as_json):
        print_report(report, as_json)
    if report.diverged:
        raise typer.Exit(1)


def _replay_part(
    log: Log, run: str | None, servers: Collection[str], until: int | None, explain: bool, as_json: bool
) -> Report:
    check_names(log, servers)
    rows: Iterable[Row] = log.rows(find_run(log, run) if run else None)
    if until is not None:
        rows = itertools.takewhile(lambda row: row.seq <= until, rows)
    if not explain:
        chosen = (row for row in rows if row.entry().server in ("", *servers)) if servers else rows
        return replay_rows(chosen, log.page)
    if not as_json and isinstance(log, Bundle):
        about = log.header.about and f" for {log.header.about}"
        output.say((f"written by mcpledger {log.header.version}{about}", "dim"))
    return tell(log, rows, servers, as_json)
