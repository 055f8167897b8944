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
            (one.name, one.scope, one.transport, output.coloured(one.state), str(one.tools), one.reason)
            for one in statuses
        ]
        output.table(("SERVER", "SCOPE", "TRANSPORT", "STATE", "TOOLS", "REASON"), rows)
        for one in statuses:
            if command := _NEXT_STEP.get(one.state):
                output.say((f"next: {command_for(command, one.name)}", "dim"), stderr=True)
    else:
        output.say("No servers are configured. `mcpledger add` adds one.", stderr=True)
