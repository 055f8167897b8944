"""`status`: the servers' states, from the log alone."""

from dataclasses import asdict
from typing import Annotated

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import find_moment, open_log
from mcpledger.gates.approval import command_for
from mcpledger.store.views import fold_run
from mcpledger.tools.values import ServerStatus, statuses

_NEXT_STEP = {"needs-auth": "login", "needs-approval": "approve"}


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")] = False,
    at: flags.At = None,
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
        output.hint(f"run {chosen} ({run_state})")
    print_statuses(list(statuses(view.servers).values()), as_json, run=chosen)


def print_statuses(servers: list[ServerStatus], as_json: bool, **extra: str) -> None:
    """Print the table of servers, which `list` shows too."""
    if as_json:
        output.print_json([asdict(server) | extra for server in servers])
        return
    rows = [(s.name, s.scope, s.transport, output.coloured(s.state), str(s.tools), s.reason) for s in servers]
    headings = ("SERVER", "SCOPE", "TRANSPORT", "STATE", "TOOLS", "REASON")
    output.table(headings, rows, "No servers are configured. `mcpledger add` adds one.")
    for server in servers:
        if command := _NEXT_STEP.get(server.state):
            output.hint(f"next: {command_for(command, server.name)}")
