"""`list` and `tools`: connect, and report what is there."""

from typing import Annotated

import typer

from mcpledger.cli import confirm, flags, logs, output
from mcpledger.cli.runner import on_host
from mcpledger.cli.statuses import print_statuses
from mcpledger.events import advice
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.host.tool_view import ToolView
from mcpledger.store.views import fold_run
from mcpledger.tools.values import ServerStatus, Tool


def register(app: typer.Typer) -> None:
    app.command("list", rich_help_panel="Use servers")(list_servers)
    app.command("tools", rich_help_panel="Use servers")(list_tools)


@flags.with_options
def list_servers(
    options: HostOptions,
    no_connect: Annotated[bool, typer.Option("--no-connect", help="Start nothing.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Connect every server, and show its state and how many tools it has.

    Exits with 1 if a server is failed or invalid, or a file could not be read.

    Example: mcpledger list --no-connect
    """

    async def work(host: Host) -> tuple[list[ServerStatus], bool]:
        await host.components.runtime.wait_settled(host.status())
        for name, server in host.components.runtime.servers.items():
            if fix := advice.ROOTS_FIX if server.lacks_roots else server.state == "failed" and server.fix:
                fixes.append(f"{name}: {fix}")
        return list(host.status().values()), bool(host.components.runtime.plan.skipped)

    fixes: list[str] = []
    options["connect"] = not no_connect
    if confirm.is_interactive() and not (as_json or no_connect):
        options["approve"] = confirm.ask_approval
    statuses, has_unread_file = on_host(options, work)
    if statuses or as_json or not has_unread_file:
        print_statuses(statuses, as_json)
    for fix in fixes:
        output.say((output.one_line(fix), "dim"), stderr=True)
    if has_unread_file or any(status.state in ("failed", "invalid") for status in statuses):
        raise typer.Exit(1)


@flags.with_options
def list_tools(
    options: HostOptions,
    at: logs.At = None,
    as_json: flags.Json = False,
) -> None:
    """Show every tool that can be called.

    With --at it starts nothing, and reads the log.

    Example: mcpledger tools --json
    """
    if at is not None:
        with logs.open_log(flags.log_option(options)) as opened:
            _print_tools(
                ToolView(fold_run(opened, *logs.find_moment(opened, at)), opened.page).offered(), as_json
            )
        return

    async def work(host: Host) -> list[Tool]:
        await host.wait_ready()
        for status in host.status().values():
            if status.state not in ("connected", "idle", "disabled") or (status.reason and not status.tools):
                output.warn(f"{status.name} is {status.state}: {status.reason}")
        return host.tools()

    _print_tools(on_host({**options, "connect": True}, work), as_json)


def _print_tools(tools: list[Tool], as_json: bool) -> None:
    if as_json:
        keys = ("name", "server", "description", "input_schema")
        output.print_json([{key: getattr(tool, key) for key in keys} for tool in tools])
    elif tools:
        rows = [((tool.name, "bold"), _first_sentence(tool.description)) for tool in tools]
        output.table(("TOOL", "DESCRIPTION"), rows)
    else:
        output.say("No server offers any tools.", stderr=True)


def _first_sentence(description: str) -> str:
    return description.strip().partition("\n")[0].partition(". ")[0][:160]
