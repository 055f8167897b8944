"""Prompts on the terminal."""

import sys

import trio
import typer

from mcpledger.cli import output
from mcpledger.config.options import ApprovalRequest

YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_LINE_BYTES_MAX = 1024 * 1024


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, yes: bool) -> None:
    """Ask for confirmation on a terminal. A script is taken to have confirmed."""
    if not yes and is_interactive():
        typer.confirm(output.one_line(question), abort=True, err=True)


async def read_line(prompt: str = "") -> str:
    """Read a line in a thread, so that the host keeps running. Raises `EOFError`."""
    print(prompt, end="", file=sys.stderr, flush=True)
    # Unbuffered: a thread that is left waiting here must hold no lock when the program exits.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        line = await trio.to_thread.run_sync(stdin.readline, _LINE_BYTES_MAX, abandon_on_cancel=True)
    if not line:
        raise EOFError
    if prompt and not sys.stdin.isatty():
        print(file=sys.stderr)
    return line.decode(sys.stdin.encoding, "replace").strip()


async def ask_approval(request: ApprovalRequest) -> bool | None:
    """Ask whether to start a project's server. This is the CLI's `approve=` callback."""
    output.section(f"{request.server}, from {request.file}: {request.reason}", request.summary, stderr=True)
    try:
        return YES_OR_NO.get((await read_line("Start it? [y]es, [n]o, or Enter to decide later: ")).lower())
    except EOFError:
        return None
