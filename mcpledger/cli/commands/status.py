"""`status`: where the servers stand, from the log alone."""

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.commands.servers import print_statuses
from mcpledger.cli.logs import find_run, open_log
from mcpledger.store.views import fold_run
from mcpledger.tools.values import status_of


def register(app: typer.Typer) -> None:
    app.command("status", rich_help_panel="Read the log")(status)


def status(run: flags.Run = None, log: flags.Log = None, as_json: flags.Json = False) -> None:
    """Show the servers of the newest live run, or else of the last one. Starts nothing.

    Example: mcpledger status --json
    """
    with open_log(log) as opened:
        live = opened.live_runs()
        chosen = live[-1] if live and not run else find_run(opened, run or "last")
        view = fold_run(opened, chosen)
    if not as_json:
        how = "live" if chosen in live else "ended" if view.has_ended else "interrupted"
        output.say((f"run {chosen} ({how})", "dim"), stderr=True)
    print_statuses([status_of(*server) for server in sorted(view.servers.items())], as_json, run=chosen)
