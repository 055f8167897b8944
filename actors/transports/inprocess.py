"""Serves an SDK server object over a message channel. It uses anyio alone, so it runs on any event loop."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context, copy_context
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream
from mcp.server import Server
from mcp.server.mcpserver import MCPServer
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

_STOP_S = 1  # For the end of the server's lifespan.


class _Input(ObjectReceiveStream[SessionMessage | Exception]):
    """A server's input. The SDK runs each request's handler in the stream's `last_context`."""

    def __init__(self) -> None:
        self.last_context: Context | None = None
        self.writer, self.reader = anyio.create_memory_object_stream[tuple[Context, SessionMessage]](math.inf)

    async def receive(self) -> SessionMessage:
        self.last_context, message = await self.reader.receive()
        return message

    async def aclose(self) -> None:
        self.reader.close()


class ServerChannel:
    """A message channel whose other end is an SDK server in this process."""

    def __init__(self, server: Server[Any]) -> None:
        self.has_stopped = anyio.Event()
        self._server = server
        self._failure: BaseException | None = None
        self._input = _Input()
        self._output, self._from_server = anyio.create_memory_object_stream[SessionMessage](64)

    async def send(self, message: dict[str, Any], /) -> None:
        parsed = jsonrpc_message_adapter.validate_python(message, by_name=False)
        with suppress(anyio.BrokenResourceError):  # `receive` tells why the server has stopped.
            self._input.writer.send_nowait((copy_context(), SessionMessage(parsed)))

    async def receive(self) -> str | None:
        try:
            sent = await self._from_server.receive()
        except anyio.EndOfStream:
            await self.has_stopped.wait()
            if self._failure is not None:
                raise self._failure from None
            return None
        return sent.message.model_dump_json(by_alias=True, exclude_unset=True)

    async def serve(self) -> None:
        try:
            with self._input.reader, self._output:
                options = self._server.create_initialization_options()
                await self._server.run(self._input, self._output, options)
        except BaseException as error:
            _, failure = BaseExceptionGroup("", [error]).split(anyio.get_cancelled_exc_class())
            if failure is None:
                raise
            self._failure = failure
        finally:
            self.has_stopped.set()

    def close(self) -> None:
        self._input.writer.close()
        self._from_server.close()


@asynccontextmanager
async def serve_in_memory(server: object) -> AsyncIterator[ServerChannel]:
    """One connection to an `MCPServer` or a low-level `Server`, with a lifespan of its own."""
    # The SDK has no public way to run an `MCPServer` over streams, and its own client does the same.
    # The tests of in-process servers fail if this attribute goes.
    inner = server._lowlevel_server if isinstance(server, MCPServer) else server  # noqa: SLF001
    if not isinstance(inner, Server):
        raise TypeError(f"a {type(server).__name__} is neither an MCPServer nor a Server of the mcp package")
    channel = ServerChannel(inner)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(channel.serve)
        try:
            yield channel
        finally:
            channel.close()
            with anyio.move_on_after(_STOP_S):
                await channel.has_stopped.wait()
            tasks.cancel_scope.cancel()
