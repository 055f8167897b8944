"""`export`: a piece of the log as one file, to attach to a bug report."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import find_run, open_log
from mcpledger.cli.recordings import check_names
from mcpledger.events.errors import LogUnavailable
from mcpledger.replay.bundle import save_bundle, write_bundle
from mcpledger.replay.export import ExportScope, around, cut_rows, last_failure


def register(app: typer.Typer) -> None:
    app.command("export", rich_help_panel="Debug")(export)


def export(
    path: Annotated[
        str, typer.Option("--output", "-o", metavar="BUNDLE", help="The file to write, or - for stdout.")
    ],
    servers: flags.Servers = None,
    run: flags.Run = None,
    since: flags.Since = None,
    until: flags.Until = None,
    failure: Annotated[
        bool, typer.Option("--last-failure", help="Only the server and time of the last failure.")
    ] = False,
    payloads: Annotated[
        bool, typer.Option("--payloads", help="Include arguments and results, where the log has them.")
    ] = False,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Write a bundle: one text file that replays anywhere, with no secrets and no payloads.

    Example: mcpledger export --last-failure -o bug.jsonl
    """
    with open_log(log) as opened:
        check_names(opened, servers or ())
        span = [None if moment is None else int(moment * 1000) for moment in (since, until)]
        chosen = find_run(opened, run) if run else None
        scope, about = ExportScope(servers or (), chosen, span[0], span[1], keeps_payloads=payloads), ""
        if failure:
            found = last_failure(opened, scope)
            if found is None:
                raise LogUnavailable(
                    "the log holds no failure"
                    + " that matches" * (scope != ExportScope(keeps_payloads=payloads))
                )
            scope, about = (
                around(opened, found, payloads),
                f"record {found.seq}, {found.server} {found.describe()}",
            )
        rows = cut_rows(opened, scope)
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
        output.say(f"the last failure is {output.one_line(about)}", stderr=True)
    holds = "arguments and results too, where they were captured" if payloads else "no arguments or results"
    output.say(f"wrote {count} records to {path}")
    output.say((f"It holds names, paths, tool definitions and stderr, and {holds}.", "dim"), stderr=True)
