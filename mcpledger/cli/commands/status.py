"""`status`: the servers' states, from the log alone."""

from typing import Annotated

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import At, find_moment, open_log
from mcpledger.cli.statuses import print_statuses
from mcpledger.store.views import fold_run
from mcpledger.tools.values import status_of


def register(app: typer.Typer) -> None:
    app.command("status", rich_help_panel="Read the log")(status)


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")] = False,
    at: At = None,
    run: flags.Run = None,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Show the servers of the newest live run, or else of the last one. Starts nothing.

    Example: mcpledger status --run last --json
    """
    if watch and at is not None:
        raise typer.BadParameter("--watch shows the present, so it cannot go with --at")
    with open_log(log) as opened:
        if watch:
            from mcpledger.cli.watcher import watch_status

            watch_status(opened, run, as_json)
        chosen, until = find_moment(opened, at, run)
        view = fold_run(opened, chosen, until)
    if not as_json:
        run_state = view.fate if until is None else f"at record {until}"
        output.say((f"run {chosen} ({run_state})", "dim"), stderr=True)
    print_statuses([status_of(*server) for server in sorted(view.servers.items())], as_json, run=chosen)
