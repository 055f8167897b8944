"""Options that several commands share."""

import re
import time
from datetime import datetime
from typing import Annotated

import typer

_UNIT_S = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def duration_s(text: str) -> float | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text.strip())
    return float(found[1]) * _UNIT_S[found[2]] if found else None


def moment(text: str) -> float:
    """A time ago, or a date and time, which is local unless it names its zone."""
    ago = duration_s(text)
    try:
        return datetime.fromisoformat(text.strip()).timestamp() if ago is None else time.time() - ago
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is no time; try 90s, 2h, 7d, 2026-03-01 or 2026-03-01T09:30"
        ) from None


Log = Annotated[
    str | None,
    typer.Option(
        "--log", metavar="PATH", help="The log, if not this project's. Readers also take a bundle or a URL."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
McpConfig = Annotated[
    list[str] | None, typer.Option("--mcp-config", metavar="FILE", help="More servers: a file or JSON text.")
]
Strict = Annotated[bool, typer.Option("--strict-mcp-config", help="Use only the servers of --mcp-config.")]
TrustProject = Annotated[
    bool, typer.Option("--trust-project", help="Start the project's servers without approval, on record.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--settings", metavar="FILE", help="More settings: a file or JSON text.")
]
Capture = Annotated[bool, typer.Option("--capture-full", help="Store arguments and results in the log too.")]
Servers = Annotated[list[str] | None, typer.Option("--server", metavar="NAME", help="Only this server.")]
Run = Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run; `last` is the newest.")]
Since = Annotated[
    float | None, typer.Option("--since", parser=moment, metavar="TIME", help="From then: 2h, 2026-03-01.")
]
Until = Annotated[float | None, typer.Option("--until", parser=moment, metavar="TIME", help="Up to then.")]
