"""`why`: which gate stops a server or a tool, and what mends it."""

import dataclasses
from typing import Annotated, get_args

import typer
from msgspec import structs

from mcpledger.cli import completion, flags, output
from mcpledger.cli.projects import existing_log, read_plan
from mcpledger.cli.runner import on_host
from mcpledger.events.specs import BlockedState, ServerState
from mcpledger.gates.approval import command_for
from mcpledger.gates.explainer import Explainer, Explanation
from mcpledger.gates.planner import Plan, PlannedServer
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.store.base import Log
from mcpledger.store.views import fold_run

_RUNS_SEARCHED = 20


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Debug")(why)


@flags.with_options
def why(
    options: HostOptions,
    name: Annotated[
        str, typer.Argument(help="A server, or a tool.", autocompletion=completion.servers_and_tools)
    ],
    no_connect: Annotated[bool, typer.Option("--no-connect", help="Start nothing; go by the log.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Name the gate that stops a server or tool, its rule and file, and what mends it.

    Exits with 1 if something is in the way.

    Example: mcpledger why mcp__db__query
    """

    async def try_it(host: Host) -> Explanation:
        if (server := host.why(name).server) in host.status():
            await host.components.runtime.bring_up([server])
        return host.why(name)

    plan = read_plan(options, quiet=True)
    found, is_live = Explainer(plan, {}, lambda _digest: ()).explain(name), False
    with existing_log(plan, flags.log_option(options)) as opened:
        if opened:
            found, is_live = _from_log(name, plan, opened) or (found, False)
    planned = plan.servers.get(found.server)
    if planned and is_live and found.gate and not planned.blocked and "reconnect" not in found.fix:
        again = command_for("reconnect", found.server)
        note = f"this is how a running host has it; `{again}` makes it read its files again"
        found = dataclasses.replace(found, notes=(*found.notes, note))
    if planned and not (planned.blocked or is_live or no_connect):
        options["ask"] = lambda _request: False
        name = found.tool or found.server
        found = on_host(options, try_it)
    _show(found, as_json)
    if found.gate:
        raise typer.Exit(1)


def _from_log(name: str, plan: Plan, log: Log) -> tuple[Explanation, bool] | None:
    """By a running host, or else the newest run that tried the server; and whether that host is running."""
    live, near_miss = log.live_runs(), None
    for run in dict.fromkeys([*live[::-1], *log.runs()[: -_RUNS_SEARCHED - 1 : -1]]):
        standings = {
            server: standing
            if run in live or server not in plan.servers
            else structs.replace(standing, hidden={})
            for server, standing in fold_run(log, run).servers.items()
            if _is_telling(standing, plan.servers.get(server), is_live=run in live)
        }
        found = Explainer(plan, standings, log.page).explain(name)
        if found.server in standings:
            if run in live or found.server in plan.servers:
                return found, run in live
            note = f"no file here has it; this is how it stood in run {run}"
            return dataclasses.replace(found, notes=(*found.notes, note)), False
        if near_miss is None and standings:
            near_miss = found, False
    return near_miss


def _is_telling(standing: ServerState, planned: PlannedServer | None, *, is_live: bool) -> bool:
    if planned is None:
        # Of another scope, it would be in the plan if it were still configured.
        return is_live or standing.spec.scope in ("code", "mcp-config", "connector")
    was_tried = standing.state not in ("idle", "closed") or "tools" in standing.known.listings
    if is_live:
        return was_tried
    # What the files say has been judged afresh; only what became of the same entry still counts.
    return (
        was_tried
        and standing.spec.identity == planned.spec.identity
        and standing.state not in get_args(BlockedState)
    )


def _show(found: Explanation, as_json: bool) -> None:
    if as_json:
        output.print_json(dataclasses.asdict(found))
        return
    subject = output.one_line(found.tool or found.server)
    verdict = (
        (f"stopped at the {found.gate} gate", "red") if found.gate else ("nothing is in the way", "green")
    )
    output.say((subject and f"{subject}: ", "bold"), verdict)
    rows = [("reason", found.reason), ("rule", found.rule), ("file", found.file), ("fix", found.fix)]
    for label, text in (*rows, *(("note", note) for note in found.notes)):
        if text:
            output.say((f"  {label:<8}", "dim"), output.one_line(text))
