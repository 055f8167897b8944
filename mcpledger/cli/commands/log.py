"""`log`: the events, oldest first."""

import math
import sys
import time
from typing import Annotated

import typer

from mcpledger.cli import completion, flags, output
from mcpledger.cli.logs import find_run, open_log
from mcpledger.events.names import suggestion
from mcpledger.events.records import EVENT_TYPES
from mcpledger.store import history
from mcpledger.store.follower import Follower
from mcpledger.store.sqlite import SqliteLog

_POLL_S = 0.1


def log(
    part: flags.Filter,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing new events.")] = False,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="Only this type.", autocompletion=completion.event_types),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Show the events in the log, oldest first.

    Example: mcpledger log --server db --type expired --type failed --since 2h
    """
    wanted = [name for names in types or () for name in names.split(",")]
    for name in wanted:
        if name not in EVENT_TYPES:
            output.warn(f"no event type is named {name!r}{suggestion(name, EVENT_TYPES)}")
    since, until, position = part.since or 0, math.inf if part.until is None else part.until, 0

    def is_selected(event: history.Event) -> bool:
        is_of_server = not part.servers or event.server in part.servers
        return since <= event.time <= until and is_of_server and (not wanted or event.type in wanted)

    with open_log(part.log) as opened:
        chosen = find_run(opened, part.run) if part.run else None
        follower = Follower(opened, chosen) if follow and isinstance(opened, SqliteLog) else None
        while True:
            for row in follower.read(chosen) if follower else opened.rows(chosen, position):
                position = row.seq
                for event in filter(is_selected, history.events_of([row])):
                    if as_json:
                        output.print_json(history.as_json(event), as_line=True)
                    else:
                        output.print_event(event)
            sys.stdout.flush()
            if not follow:
                return
            time.sleep(_POLL_S)
