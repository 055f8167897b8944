"""The embedder's Python functions as a server, so that their calls take the same path as any other."""

import math
from collections.abc import Mapping
from contextvars import Context
from typing import Any

import trio

from mcpledger.actors.codec.decoder import decode_exactly
from mcpledger.actors.embedder import enter_context
from mcpledger.actors.transports.base import Outgoing, Transport, Wiring
from mcpledger.actors.transports.channel import deliver, name_failure
from mcpledger.events.version import __version__
from mcpledger.tools.functions import Function
from mcpledger.tools.values import text_result

_THREADS_MAX = 64


class FunctionTransport(Transport):
    """Answers MCP requests itself, and runs a function for each `tools/call`."""

    def __init__(self, wiring: Wiring, functions: Mapping[str, Function]) -> None:
        super().__init__(wiring)
        self._functions = functions
        self._queue, self._unread = trio.open_memory_channel[Outgoing](math.inf)
        self._running: dict[int, trio.CancelScope] = {}
        self._threads = trio.CapacityLimiter(_THREADS_MAX)

    def send(self, outgoing: Outgoing) -> None:
        self._queue.send_nowait(outgoing)

    async def run(self) -> None:
        self.sink.opened()
        async with trio.open_nursery() as nursery:
            async for outgoing in self._unread:
                message = decode_exactly(outgoing.body)
                method, params = message["method"], message.get("params", {})
                if method == "tools/call":
                    self._running[message["id"]] = trio.CancelScope()
                    nursery.start_soon(self._call, message["id"], params, outgoing.context)
                elif method == "notifications/cancelled" and params["requestId"] in self._running:
                    self._running[params["requestId"]].cancel()
                elif "id" in message:
                    self._reply(message["id"], self._answer_protocol(method, params))

    def _answer_protocol(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if method == "initialize":
            result = {
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "mcpledger", "version": __version__},
            }
            return {"result": result | {"protocolVersion": params["protocolVersion"]}}
        if method == "tools/list":
            return {"result": {"tools": [function.definition for function in self._functions.values()]}}
        return (
            {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}
        )

    async def _call(self, request: int, params: dict[str, Any], context: Context | None) -> None:
        await enter_context(context)
        with self._running[request]:
            try:
                result = await self._functions[params["name"]].run(params["arguments"], self._threads)
                self._reply(request, {"result": result.raw})
            except BaseException as error:
                # Even `sys.exit` in a function ends only its own call.
                cancellation, failure = BaseExceptionGroup("", [error]).split(trio.Cancelled)
                if failure is not None:
                    self._reply(request, {"result": text_result(name_failure(failure), is_error=True).raw})
                if cancellation is not None:
                    raise cancellation from None
        del self._running[request]

    def _reply(self, request: int, outcome: dict[str, Any]) -> None:
        deliver(self.sink, {"jsonrpc": "2.0", "id": request} | outcome, self.limits.message_bytes_max)
