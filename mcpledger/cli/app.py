"""The `mcpledger` program: its commands, and how their errors become an exit status."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated

import typer

from mcpledger.cli import commands, output
from mcpledger.events.errors import ConfigError, HostError, LogUnavailable
from mcpledger.events.version import __version__

_FIRST = ("servers", "call", "status", "log")  # The rest follow by name.


def build() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_overview)
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in dict.fromkeys([*_FIRST, *found]):
        importlib.import_module(f"{commands.__name__}.{name}").register(app)
    return app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        build()(prog_name="mcpledger")
    except HostError as error:
        output.complain(str(error))
        sys.exit(2 if isinstance(error, ConfigError | LogUnavailable) else 1)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mcpledger {__version__}")
        raise typer.Exit


def _overview(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Connect to MCP servers, keep a log of all that happens, and replay it.

    Commands work on the project in the current folder. Try `mcpledger demo`.
    """
