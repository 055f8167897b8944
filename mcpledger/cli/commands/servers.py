"""`list` and `tools`: connect, and report what is there."""

import typer

from mcpledger.cli import confirm, flags, logs, output
from mcpledger.cli.commands.status import print_statuses
from mcpledger.cli.runner import on_host
from mcpledger.events import advice
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.host.tool_view import ToolView
from mcpledger.store.views import fold_run
from mcpledger.tools.values import ServerStatus, Tool


def list_(options: HostOptions, no_connect: flags.NoConnect = False, as_json: flags.Json = False) -> None:
    """Connect every server, and show its state and how many tools it has.

    Exits with 1 if a server is failed or invalid, or a file could not be read.

    Example: mcpledger list --no-connect
    """

    async def work(host: Host) -> tuple[list[ServerStatus], bool]:
        await host.components.runtime.wait_settled(host.status())
        for name, server in host.components.runtime.servers.items():
            if fix := advice.ROOTS_FIX if server.lacks_roots else server.state == "failed" and server.fix:
                fixes.append(f"{name}: {fix}")
        plan = host.components.runtime.plan
        return list(host.status().values()), bool(plan.skipped or plan.decisions.damage)

    fixes: list[str] = []
    options["connect"] = not no_connect
    if confirm.is_interactive() and not (as_json or no_connect):
        options["approve"] = confirm.ask_approval
    statuses, has_unread_file = on_host(options, work)
    if statuses or as_json or not has_unread_file:
        print_statuses(statuses, as_json)
    for fix in fixes:
        output.hint(fix)
    if has_unread_file or any(status.state in ("failed", "invalid") for status in statuses):
        raise typer.Exit(1)


def tools(options: HostOptions, at: flags.At = None, as_json: flags.Json = False) -> None:
    """Show every tool that can be called.

    With --at it starts nothing, and reads the log.

    Example: mcpledger tools --json
    """

    async def work(host: Host) -> list[Tool]:
        await host.wait_ready()
        for status in host.status().values():
            if status.state not in ("connected", "idle", "disabled") or (status.reason and not status.tools):
                output.warn(f"{status.name} is {status.state}: {status.reason}")
        return host.tools()

    if at is None:
        offered = on_host({**options, "connect": True}, work)
    else:
        with logs.open_log(flags.log_option(options)) as opened:
            offered = ToolView(fold_run(opened, *logs.find_moment(opened, at)), opened.page).offered()
    if as_json:
        keys = ("name", "server", "description", "input_schema")
        output.print_json([{key: getattr(tool, key) for key in keys} for tool in offered])
    else:
        rows = [((tool.name, "bold"), _first_sentence(tool.description)) for tool in offered]
        output.table(("TOOL", "DESCRIPTION"), rows, "No server offers any tools.")


def _first_sentence(description: str) -> str:
    return description.strip().partition("\n")[0].partition(". ")[0][:160]
