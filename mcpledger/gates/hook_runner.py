"""Runs hooks side by side. Whatever one does, it yields an answer and no exception."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import trio

from mcpledger.actors.concurrency import together
from mcpledger.actors.embedder import callers_loop
from mcpledger.actors.processes import describe_exit
from mcpledger.actors.subprocesses import capture
from mcpledger.events.limits import MIB
from mcpledger.gates.hooks import Handler, HookResult, failed, interpret

_OUTPUT_BYTES_MAX = 64 * MIB
_BLOCKS = 2


async def run_hooks(
    handlers: Sequence[Handler], given: Mapping[str, Any], cwd: str, env: Mapping[str, str]
) -> list[HookResult]:
    """The answers are in the order of the handlers. A command that two files name runs once."""
    commands = [one.action for one in handlers]
    distinct = [one for at, one in enumerate(handlers) if one.action not in commands[:at]]
    encoded = msgspec.json.encode(given)

    async def run(handler: Handler) -> HookResult:
        if callable(handler.action):
            return await _run_function(handler, handler.action, encoded)
        return await _run_command(handler, handler.action, encoded, cwd, env)

    return await together(run, distinct)


async def _run_function(
    handler: Handler, function: Callable[[dict[str, Any]], Any], given: bytes
) -> HookResult:
    """Through JSON both ways: no hook shares an object with another, or returns what cannot be sent."""
    with trio.move_on_after(handler.timeout):
        try:
            output = await callers_loop().consult(function, msgspec.json.decode(given))
            return interpret(handler, msgspec.json.decode(msgspec.json.encode(output)))
        except (Exception, SystemExit) as error:
            logging.getLogger("mcpledger").exception("the hook %s raised", handler.name)
            # Only its type: the text could hold the call's arguments, which stay out of the log.
            return failed(handler, f"it raised {type(error).__name__}")
    return failed(handler, f"it did not end within {handler.timeout:g} s")


async def _run_command(
    handler: Handler, command: str | tuple[str, ...], given: bytes, cwd: str, env: Mapping[str, str]
) -> HookResult:
    if not isinstance(command, str):  # No shell will expand it.
        command = tuple(re.sub(r"\$\{CLAUDE_PROJECT_DIR\}", lambda _: cwd, part) for part in command)
    try:
        status, stdout, stderr = await capture(
            command,
            cwd=cwd,
            env={**env, "CLAUDE_PROJECT_DIR": cwd},
            seconds=handler.timeout,
            bytes_max=_OUTPUT_BYTES_MAX,
            stdin=given + b"\n",
        )
    except (OSError, ValueError) as error:
        return failed(handler, f"it cannot start: {getattr(error, 'strerror', None) or error}")
    if len(stdout) > _OUTPUT_BYTES_MAX:
        return failed(handler, f"it printed more than {_OUTPUT_BYTES_MAX} bytes")
    if status is None:
        return failed(handler, f"it did not end within {handler.timeout:g} s")
    printed, complaint = (
        stdout.decode("utf-8-sig", "replace").strip(),
        stderr.decode(errors="replace").strip(),
    )
    try:
        output = msgspec.json.decode(printed) if printed.startswith("{") else None
    except (msgspec.DecodeError, RecursionError):
        if status != _BLOCKS:
            return failed(handler, "what it printed is not valid JSON")
        output = None
    if status not in (0, _BLOCKS) and output is None:
        last_line = complaint.rpartition("\n")[2]
        return failed(handler, describe_exit(status) + (last_line and f": {last_line}"))
    return interpret(handler, output, complaint if status == _BLOCKS else None)
