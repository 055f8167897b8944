"""Arguments and options that several commands share."""

import functools
import inspect
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

import typer

from mcpledger.cli import completion
from mcpledger.host.options import HostOptions

_UNIT_S = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def duration_s(text: str) -> float | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text.strip())
    return float(found[1]) * _UNIT_S[found[2]] if found else None


def moment(text: str) -> float:
    """Parse a time ago, or a date and time, which is local unless it names its zone."""
    ago = duration_s(text)
    try:
        return datetime.fromisoformat(text.strip()).timestamp() if ago is None else time.time() - ago
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is not a time. To fix: use a form such as 90s, 2h, 7d, 2026-03-01 or 2026-03-01T09:30"
        ) from None


Name = Annotated[str, typer.Argument(help="The server.", autocompletion=completion.servers)]
Log = Annotated[
    str | None,
    typer.Option("--log", metavar="PATH", help="Use this log file, bundle or URL, not the project's."),
]
LogFile = Annotated[
    str | None, typer.Option("--log", metavar="PATH", help="Use this log file, not the project's.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Capture = Annotated[bool, typer.Option("--capture-full", help="Store arguments and results in the log too.")]
Servers = Annotated[
    list[str] | None,
    typer.Option("--server", metavar="NAME", help="Only this server.", autocompletion=completion.any_servers),
]
Run = Annotated[
    str | None,
    typer.Option(
        "--run", metavar="ID", help="Only this run; `last` is the newest.", autocompletion=completion.runs
    ),
]
Since = Annotated[
    float | None,
    typer.Option("--since", parser=moment, metavar="TIME", help="Start at this time: 2h, 2026-03-01."),
]
Until = Annotated[
    float | None, typer.Option("--until", parser=moment, metavar="TIME", help="End at this time.")
]

_config_option = functools.partial(typer.Option, rich_help_panel="Configuration")
McpConfig = Annotated[
    list[str] | None,
    _config_option("--mcp-config", metavar="FILE", help="More servers: a file or JSON text."),
]
_Strict = Annotated[bool, _config_option("--strict-mcp-config", help="Use only the servers of --mcp-config.")]
_TrustProject = Annotated[
    bool,
    _config_option("--trust-project", help="Start the project's servers without approval, and log that."),
]
_Settings = Annotated[
    list[str] | None, _config_option("--settings", metavar="FILE", help="More settings: a file or JSON text.")
]


def project_options(
    mcp_config: McpConfig = None,
    strict: _Strict = False,
    trust_project: _TrustProject = False,
    settings: _Settings = None,
    log: LogFile = None,
) -> HostOptions:
    """Return the options of a host for the current folder, which starts servers only when needed."""
    return HostOptions(
        project=".",
        connect=False,
        log=log,
        mcp_config=mcp_config or [],
        strict_mcp_config=strict,
        trust_project=trust_project,
        settings=settings or [],
    )


def log_option(options: HostOptions) -> str | None:
    return str(options["log"]) if options["log"] else None


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `project_options`, and pass their result as its first argument."""
    shared = inspect.signature(project_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(project_options(**{name: values.pop(name) for name in shared}), **values)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run
