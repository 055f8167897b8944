"""Runs a short-lived command to its end, within a time and a size."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import trio

from mcpledger.actors import platforms

_LAST_OUTPUT_S = 0.5  # Something that it left running may hold the pipes open for good.


class Captured(NamedTuple):
    status: int | None  # None if it was killed, for its time or for printing too much.
    stdout: bytes  # Longer than the limit, if it printed too much.
    stderr: bytes


async def capture(
    command: str | Sequence[str],
    *,
    cwd: str,
    env: Mapping[str, str],
    seconds: float,
    bytes_max: int,
    stdin: bytes = b"",
) -> Captured:
    """A string goes to a shell. Raises `OSError` or `ValueError` if the command cannot start."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options: dict[str, Any] = {"shell": isinstance(command, str), "cwd": cwd, "env": env}
    options |= pipes | platforms.own_group()
    process: trio.Process = await trio.lowlevel.open_process(command, **options)
    assert process.stdin is not None and process.stdout is not None and process.stderr is not None
    printed, complaints = bytearray(), bytearray()

    async def write(stream: trio.abc.SendStream) -> None:
        async with stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(stdin)

    async def read(stream: trio.abc.ReceiveStream, into: bytearray) -> None:
        async for chunk in stream:
            into += chunk if len(into) <= bytes_max else b""
            if len(printed) > bytes_max:
                nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = seconds
            nursery.start_soon(write, process.stdin)
            nursery.start_soon(read, process.stdout, printed)
            nursery.start_soon(read, process.stderr, complaints)
            await process.wait()
            nursery.cancel_scope.relative_deadline = _LAST_OUTPUT_S
        return Captured(process.returncode, bytes(printed), bytes(complaints))
    finally:
        with trio.CancelScope(shield=True):
            if process.returncode is None:
                platforms.Tree(process.pid).stop(force=True)
                await process.wait()
            for stream in (process.stdin, process.stdout, process.stderr):
                await stream.aclose()
