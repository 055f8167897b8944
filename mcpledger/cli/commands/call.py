"""`call`: one call, starting only its server."""

import os
import sys
from typing import Annotated, Any

import typer

from mcpledger.actors.codec.decoder import decode_exactly
from mcpledger.actors.codec.encoder import encode_received
from mcpledger.cli import completion, flags, output
from mcpledger.cli.blocks import show_blocks
from mcpledger.cli.forms import Terminal
from mcpledger.events import advice
from mcpledger.events.errors import ConfigError, ServerError, UnknownTool
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.tools.values import ToolResult, text_block


def call(
    options: HostOptions,
    tool: Annotated[
        str,
        typer.Argument(help="Its full name, as `mcpledger tools` shows it.", autocompletion=completion.tools),
    ],
    arguments: Annotated[str, typer.Argument(metavar="JSON", help="An object, or - to read stdin.")] = "{}",
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Give up after this.")
    ] = None,
    capture_full: flags.Capture = False,
    as_json: flags.Json = False,
) -> None:
    """Call one tool. Typing the command is your consent; deny rules still hold.

    If the server has questions, you answer them here. Images and other binary parts are saved to files.

    Example: mcpledger call mcp__db__query '{"sql": "select 1"}'
    """

    async def work(host: Host) -> ToolResult:
        result = await host.call(tool, parsed, timeout=timeout, progress=terminal.progress)
        if host.components.sign_in_tool.pending:  # Its URL works only while this host listens.
            _show(result, as_json)
            sys.stdout.flush()
            await host.components.sign_in_tool.wait_for_pending()
            raise typer.Exit
        server = host.components.runtime.servers.get(host.why(tool).server) if result.is_error else None
        if fix := server and advice.tool_error_fix(server, result.text):
            output.hint(f"To fix: {fix}")
        return result

    terminal = Terminal()
    parsed = _parse(sys.stdin.buffer.read() if arguments == "-" else os.fsencode(arguments))
    options.update({"ask": lambda _request: True, "capture": "full" if capture_full else "facts"})
    try:
        result = terminal.run(options, work)
    except UnknownTool as error:
        output.complain(str(error))
        output.hint("`mcpledger tools` shows the names")
        raise typer.Exit(1) from None
    except ServerError as error:
        if error.code is None and isinstance(error.data, dict):  # It ran, but broke its own outputSchema.
            _show(ToolResult(error.data), as_json)
        raise
    _show(result, as_json)
    if result.is_error:
        raise typer.Exit(1)


def _parse(data: bytes) -> dict[str, Any]:
    try:
        arguments = decode_exactly(data)
    except ValueError as error:
        raise ConfigError(f"the arguments must be a JSON object: {error}") from None
    if not isinstance(arguments, dict):
        raise ConfigError("""the arguments must be a JSON object, such as '{"name": "value"}'""")
    return arguments


def _show(result: ToolResult, as_json: bool) -> None:
    if as_json:
        output.print_json(result.raw)
    elif result.structured_content is None or any(block.get("text") for block in result.content):
        show_blocks(result.content)
    else:
        show_blocks([text_block(encode_received(result.structured_content).decode()), *result.content])
