"""`list` and `tools`: connect, and report what is there."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated

import typer

from mcpledger.cli import flags, logs, output
from mcpledger.cli.commands.approvals import ask_on_terminal, offers_approval
from mcpledger.cli.hosting import on_host, project_options
from mcpledger.gates.approval import command_for
from mcpledger.host.assembly import Host
from mcpledger.host.registry import Registry
from mcpledger.store.views import fold_run
from mcpledger.tools.values import ServerStatus, Tool

PANEL = "Use servers"
_NEXT_STEP = {"needs-auth": "login", "needs-approval": "approve"}


def register(app: typer.Typer) -> None:
    app.command("list", rich_help_panel=PANEL)(list_servers)
    app.command("tools", rich_help_panel=PANEL)(list_tools)


def list_servers(
    no_connect: Annotated[bool, typer.Option("--no-connect", help="Start nothing.")] = False,
    mcp_config: flags.McpConfig = None,
    strict: flags.Strict = False,
    trust_project: flags.TrustProject = False,
    settings: flags.Settings = None,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Connect every server, and show its state and how many tools it has.

    Exits with 1 if a server is failed or invalid, or a file could not be read.

    Example: mcpledger list --mcp-config .mcp.json
    """

    async def work(host: Host) -> bool:
        await host._wait_until_settled(host.status())
        statuses.extend(host.status().values())
        return bool(host._plan.skipped)

    statuses: list[ServerStatus] = []

    options = project_options(log, mcp_config, strict, trust_project, settings)
    options["connect"] = not no_connect
    if offers_approval() and not (as_json or no_connect):
        options["approve"] = ask_on_terminal
    has_unread_file = on_host(options, work)
    if statuses or as_json or not has_unread_file:
        print_statuses(statuses, as_json)
    if has_unread_file or any(status.state in ("failed", "invalid") for status in statuses):
        raise typer.Exit(1)


def list_tools(
    at: logs.At = None,
    mcp_config: flags.McpConfig = None,
    strict: flags.Strict = False,
    trust_project: flags.TrustProject = False,
    settings: flags.Settings = None,
    log: flags.Log = None,
    as_json: flags.Json = False,
) -> None:
    """Show every tool that can be called.

    With --at it starts nothing, and reads the log. Example: mcpledger tools --at 2026-03-01T09:30
    """
    if at is not None:
        with logs.open_log(log) as opened:
            print_tools(
                Registry(fold_run(opened, *logs.find_moment(opened, at)), opened.page).offered(), as_json
            )
        return

    async def work(host: Host) -> list[Tool]:
        await host.wait_ready()
        for status in host.status().values():
            if status.state not in ("connected", "idle", "disabled") or (status.reason and not status.tools):
                output.warn(f"{status.name} is {status.state}: {status.reason}")
        return host.tools()

    print_tools(on_host(project_options(log, mcp_config, strict, trust_project, settings), work), as_json)


def print_statuses(statuses: list[ServerStatus], as_json: bool, **extra: str) -> None:
    if as_json:
        output.print_json([dataclasses.asdict(status) | extra for status in statuses])
    elif statuses:
        rows = [
            (one.name, one.scope, one.transport, output.coloured(one.state), str(one.tools), one.reason)
            for one in statuses
        ]
        output.table(("SERVER", "SCOPE", "TRANSPORT", "STATE", "TOOLS", "REASON"), rows)
        for one in statuses:
            if command := _NEXT_STEP.get(one.state):
                output.say((f"next: {command_for(command, one.name)}", "dim"), stderr=True)
    else:
        output.say("No servers are configured. `mcpledger add` adds one.", stderr=True)


def print_tools(tools: Iterable[Tool], as_json: bool) -> None:
    if as_json:
        keys = ("name", "server", "description", "input_schema")
        output.print_json([{key: getattr(tool, key) for key in keys} for tool in tools])
    else:
        rows = [((tool.name, "bold"), _first_sentence(tool.description)) for tool in tools]
        output.table(("TOOL", "DESCRIPTION"), rows)


def _first_sentence(description: str) -> str:
    return description.strip().partition("\n")[0].partition(". ")[0][:160]
