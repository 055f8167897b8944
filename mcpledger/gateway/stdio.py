"""A gateway on standard input and output."""

import os
from collections.abc import AsyncIterator
from io import BufferedReader
from typing import Any, cast

import trio
from mcp.server.stdio import stdio_server

from mcpledger.actors.codec.numbers import unquote_numbers
from mcpledger.gateway.codec import from_client
from mcpledger.gateway.server import Gateway

_LAST_ANSWERS_S = 5  # For requests that are open when the input ends, as when they come from a shell's pipe.
_POLL_S = 0.05


class _Pipes:
    """Standard input and output. Unlike the SDK's own files, a read from these can be cancelled."""

    def __init__(self, gateway: Gateway, stdin: BufferedReader, scope: trio.CancelScope) -> None:
        self._gateway, self._scope = gateway, scope
        self._input, self._output = stdin, os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # A stray `print` must not reach the client.

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := await trio.to_thread.run_sync(self._input.readline, abandon_on_cancel=True):
            if line.strip():
                yield from_client(line).decode("utf-8-sig", errors="replace")
        with trio.move_on_after(_LAST_ANSWERS_S):
            await trio.sleep(_POLL_S)
            while self._gateway.requests_open:
                await trio.sleep(_POLL_S)

    async def write(self, text: str) -> None:
        unsent = memoryview(unquote_numbers(text.encode()))
        try:
            while unsent:
                sent = await trio.to_thread.run_sync(self._output.write, unsent, abandon_on_cancel=True)
                unsent = unsent[sent:]
        except OSError:
            self._scope.cancel()  # The client has gone.

    async def flush(self) -> None:
        pass


async def serve_stdio(gateway: Gateway, stdin: BufferedReader) -> None:
    """Serve until the client closes either pipe."""
    with trio.CancelScope() as scope:
        pipes = cast(Any, _Pipes(gateway, stdin, scope))
        async with stdio_server(pipes, pipes) as (reader, writer):
            await gateway.run(reader, writer, gateway.create_initialization_options())
