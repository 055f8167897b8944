"""`ship`: copy the log to the fleet's, in PostgreSQL."""

import time
from contextlib import closing, suppress
from typing import Annotated

import typer

from mcpledger.cli import flags, output
from mcpledger.cli.logs import log_path
from mcpledger.events.errors import LogUnavailable
from mcpledger.events.kinds import counted
from mcpledger.store.postgres import check_url
from mcpledger.store.shipper import Shipper

_EVERY_S = 1


def ship(
    url: Annotated[str, typer.Argument(metavar="URL", help="postgresql://user@host/database")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on, through outages, until Ctrl-C.")
    ] = False,
    log: flags.LogFile = None,
    as_json: flags.Json = False,
) -> None:
    """Copy the records that the fleet's log lacks. It can be stopped and run again at any point.

    Example: mcpledger ship postgresql://audit@db.internal/fleet --follow
    """
    check_url(url)
    shipped, failure = 0, ""
    with closing(Shipper(log_path(log), url)) as shipper:
        shipper.announce()
        if not follow:
            shipped = sum(shipper.ship())
        with suppress(KeyboardInterrupt):
            while follow:
                try:
                    for count in shipper.ship():
                        shipped += count
                    if failure:
                        output.say("Shipping again.", stderr=True)
                    failure = ""
                except LogUnavailable as error:
                    if failure != error.cause:
                        output.warn(f"{error.cause}; trying again")
                    failure = error.cause
                time.sleep(_EVERY_S)
    if as_json:
        output.print_json({"shipped": shipped})
    else:
        output.say(f"Shipped {counted(shipped, 'record')}.")
