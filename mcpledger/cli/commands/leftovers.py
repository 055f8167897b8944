"""`leftovers`: the servers that killed hosts left running."""

from datetime import datetime
from typing import Annotated, Any

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import log_path
from mcpledger.cli.runner import until_signalled
from mcpledger.host.host import open_host
from mcpledger.host.leftovers import Leftover, find_leftovers
from mcpledger.store.history import iso_time

End = Annotated[bool, typer.Option("--end", help="End them: SIGTERM, then SIGKILL.")]


def register(app: typer.Typer) -> None:
    app.command("leftovers", rich_help_panel="Debug")(leftovers)


def leftovers(end: End = False, log: flags.LogFile = None, as_json: flags.Json = False) -> None:
    """Show the server processes that killed hosts left running. Exits with 1 while there are any.

    Example: mcpledger leftovers --end
    """
    path = log_path(log)

    async def end_all() -> list[Leftover]:
        async with open_host(**flags.project_options(log=log)) as host:
            return await host.components.leftovers.end()

    left = find_leftovers(path)
    ended = until_signalled(end_all) if end and left else []
    left = find_leftovers(path) if end else left
    listed = [*((leftover, "ended") for leftover in ended), *((leftover, "running") for leftover in left)]
    if as_json:
        output.print_json([_as_json(*pair) for pair in listed])
    elif listed:
        output.table(("SERVER", "STATE", "PIDS", "STARTED", "RUN", "COMMAND"), [_row(*p) for p in listed])
    else:
        output.say("no killed host has left a process running", stderr=True)
    if left:
        if not (as_json or end):
            output.say(("add --end to end them", "dim"), stderr=True)
        raise typer.Exit(1)


def _as_json(leftover: Leftover, state: str) -> dict[str, Any]:
    return {
        "server": leftover.server,
        "state": state,
        "pids": leftover.pids,
        "started": iso_time(leftover.started),
        "run": leftover.run,
        "command": leftover.command,
    }


def _row(leftover: Leftover, state: str) -> tuple[str, ...]:
    started = datetime.fromtimestamp(leftover.started).isoformat(" ", timespec="seconds")
    return leftover.server, state, " ".join(map(str, leftover.pids)), started, leftover.run, leftover.command
