"""Runs a short-lived command to its end, with limits on its time and output."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import trio

from mcpledger.actors import platforms

_DRAIN_S = 0.5  # A child that the command left running may keep the pipes open.


class Captured(NamedTuple):
    """How a command ended, and what it printed."""

    """A command's exit status and output."""

    status: int | None  # None if it was killed, for timing out or printing too much.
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
    """Run a command; a string runs in a shell. Raises `OSError` or `ValueError` if it cannot start."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options: dict[str, Any] = {"shell": isinstance(command, str), "cwd": cwd, "env": env}
    options |= pipes | platforms.own_group()
    process: trio.Process = await trio.lowlevel.open_process(command, **options)
    assert process.stdin is not None and process.stdout is not None and process.stderr is not None
    stdout, stderr = bytearray(), bytearray()

    async def write(stream: trio.abc.SendStream) -> None:
        async with stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(stdin)

    async def read(stream: trio.abc.ReceiveStream, into: bytearray) -> None:
        async for chunk in stream:
            into += chunk if len(into) <= bytes_max else b""
            if len(stdout) > bytes_max:
                nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = seconds
            nursery.start_soon(write, process.stdin)
            nursery.start_soon(read, process.stdout, stdout)
            nursery.start_soon(read, process.stderr, stderr)
            await process.wait()
            nursery.cancel_scope.relative_deadline = _DRAIN_S
        return Captured(process.returncode, bytes(stdout), bytes(stderr))
    finally:
        with trio.CancelScope(shield=True):
            if process.returncode is None:
                platforms.Tree(process.pid).stop(force=True)
                await process.wait()
            for stream in (process.stdin, process.stdout, process.stderr):
                await stream.aclose()
