"""`export`: a piece of the log as one file, to attach to a bug report."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import check_names, find_run, open_log
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import counted
from mcpledger.replay.bundle import save_bundle, write_bundle
from mcpledger.replay.export import ExportScope, around, cut_rows, last_failure
from mcpledger.store.base import Log, Row
from mcpledger.store.views import fold_run


def export(
    part: flags.Filter,
    path: Annotated[
        str, typer.Option("--output", "-o", metavar="BUNDLE", help="The file to write, or - for stdout.")
    ],
    failure: Annotated[
        bool, typer.Option("--last-failure", help="Only the server and time of the last failure.")
    ] = False,
    payloads: Annotated[
        bool, typer.Option("--payloads", help="Include arguments and results, where the log has them.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Write a bundle: one text file that replays anywhere, with no secrets and no payloads.

    Example: mcpledger export --last-failure -o bug.jsonl
    """
    old_runs: list[str] = []
    with open_log(part.log) as opened:
        check_names(opened, part.servers or ())
        since, until = (None if moment is None else int(moment * 1000) for moment in (part.since, part.until))
        run = find_run(opened, part.run) if part.run else None
        scope, about = ExportScope(part.servers or (), run, since, until, keeps_payloads=payloads), ""
        if failure:
            if (found := last_failure(opened, scope)) is None:
                is_filtered = scope != ExportScope(keeps_payloads=payloads)
                raise LogUnavailable("the log holds no failure" + " that matches" * is_filtered)
            scope = around(opened, found, payloads)
            about = f"record {found.seq}, {found.server} {found.describe()}"
        rows = _warning_of_old_runs(cut_rows(opened, scope), opened, old_runs)
        first = next(rows, None)
        if first is None:
            raise LogUnavailable("no record matches, so nothing was written")
        rows = itertools.chain([first], rows)
        if path == "-":
            write_bundle(sys.stdout.buffer, rows, opened.page, about)
            return
        count = save_bundle(Path(path).expanduser(), rows, opened.page, about)
    if as_json:
        output.print_json({"path": path, "records": count})
        return
    if about:
        output.say(f"the last failure is {about}", stderr=True)
    holds = "arguments and results too, where they were captured" if payloads else "no arguments or results"
    if old_runs and not payloads:
        holds = "whatever arguments or results the runs of release 0.1.0 quote"
    output.say(f"wrote {count} records to {path}")
    output.hint(f"It holds names, paths, tool definitions and stderr, and {holds}.")


def _warning_of_old_runs(rows: Iterator[Row], log: Log, old_runs: list[str]) -> Iterator[Row]:
    """Pass the rows on, and collect the runs of release 0.1.0, which did not mask quoted payloads."""
    seen = set()
    for row in rows:
        if row.run not in seen:
            seen.add(row.run)
            if (header := fold_run(log, row.run).header) and header.rules == 1:
                old_runs.append(row.run)
        yield row
    if old_runs:
        output.warn(
            f"release 0.1.0 recorded {counted(len(old_runs), 'run')} of these, whose stderr, errors and hook "
            "messages may quote arguments or results. Read the bundle before you share it"
        )
