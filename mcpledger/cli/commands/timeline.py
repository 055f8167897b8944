"""`timeline`: a log as a web page."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from mcpledger.audit.timeline import timeline
from mcpledger.cli import flags, output
from mcpledger.cli.commands.audit import open_walk
from mcpledger.cli.recordings import Bundle, source
from mcpledger.events.errors import ConfigError


def register(app: typer.Typer) -> None:
    app.command("timeline", rich_help_panel="Read the log")(write_timeline)


def write_timeline(
    bundle: Bundle = None,
    out: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file, or - for stdout.")
    ] = "timeline.html",
    servers: flags.Servers = None,
    since: flags.Since = None,
    until: flags.Until = None,
    run: flags.Run = None,
    log: flags.Log = None,
) -> None:
    """Write one self-contained web page: a lane for each server, with its states, calls and faults.

    Example: mcpledger timeline --since 1d -o report.html
    """
    with open_walk(source(bundle, log), run, servers, since, until) as walk:
        page = timeline(walk)
        if page.left_out:
            output.warn(f"the {page.left_out:,} oldest calls and events are left out; see them with --until")
        if not page.lanes:
            output.warn("nothing in the log matches")
        if out == "-":
            sys.stdout.buffer.write(page.html.encode())
        else:
            _save(Path(out).expanduser(), page.html)
            output.say(f"Wrote {out}.", stderr=True)


def _save(path: Path, html: str) -> None:
    try:
        # A mistyped -o must not overwrite a log or a bundle.
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"{path} exists and is not an .html file, so it is left as it is")
        if not path.exists():
            path.touch(0o600)
        path.write_bytes(html.encode())
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
