"""The table of servers that `list` and `status` print."""

import dataclasses

from mcpledger.cli import output
from mcpledger.gates.approval import command_for
from mcpledger.tools.values import ServerStatus

_NEXT_STEP = {"needs-auth": "login", "needs-approval": "approve"}


def print_statuses(statuses: list[ServerStatus], as_json: bool, **extra: str) -> None:
    if as_json:
        output.print_json([dataclasses.asdict(status) | extra for status in statuses])
    elif statuses:
        rows = [
            (
                status.name,
                status.scope,
                status.transport,
                output.coloured(status.state),
                str(status.tools),
                status.reason,
            )
            for status in statuses
        ]
        output.table(("SERVER", "SCOPE", "TRANSPORT", "STATE", "TOOLS", "REASON"), rows)
        for status in statuses:
            if command := _NEXT_STEP.get(status.state):
                output.say((f"next: {command_for(command, status.name)}", "dim"), stderr=True)
    else:
        output.say("No servers are configured. `mcpledger add` adds status.", stderr=True)
