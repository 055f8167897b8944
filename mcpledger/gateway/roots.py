"""Passes a client's roots to the servers that ask for them.

Only a gateway on stdio does this. Over HTTP all clients share each server, and a server keeps the roots that
it was last given, so one client's roots would govern another's calls.
"""

from contextlib import suppress
from typing import Any

import trio
from mcp import MCPError, types
from pydantic import BaseModel, ValidationError

from mcpledger.actors.services import Refusal, ServerRequest
from mcpledger.events import inputs
from mcpledger.gateway.exchange import Context, Exchange, Exchanges, Result
from mcpledger.host.call import CURRENT_CALL
from mcpledger.host.runtime import Runtime

_OPEN_CALLS_WAIT_S = 30


class _RootsResult(BaseModel):
    """The SDK's own model would rewrite each URI."""

    roots: list[dict[str, Any]]


class Roots:
    """Answers servers' `roots/list` with the client's answer, and never with a folder of the gateway's."""

    def __init__(self, runtime: Runtime, exchanges: Exchanges) -> None:
        self._runtime, self._exchanges = runtime, exchanges
        self._legacy_client: Context | None = None
        self._has_client = trio.Event()
        self._answered: dict[str, Result] = {}  # By server: the roots that it may be keeping.

    def client_arrived(self, legacy_client: Context | None) -> None:
        """A legacy client can be asked at any time, and a stateless one only during its own request."""
        self._legacy_client = legacy_client or self._legacy_client
        self._has_client.set()

    async def answer(self, request: ServerRequest) -> Result:
        await self._has_client.wait()  # Servers start before the client has finished its handshake.
        call = CURRENT_CALL.get(None)
        with suppress(MCPError, ValidationError):
            if self._legacy_client and _has_roots(self._legacy_client):
                roots = self._answered[request.server] = await _list_roots(self._legacy_client)
                return roots
            if call and isinstance(call.client, Exchange) and _has_roots(call.client.context):
                return _RootsResult.model_validate(
                    await call.client.ask_in_result("roots/list", {})
                ).model_dump()
        raise Refusal(types.METHOD_NOT_FOUND, "the gateway's client gives no roots for this request")

    async def changed(self, context: Context, _params: object) -> None:
        """Reconnect each server that has outdated roots, so that it asks again and loses a removed folder."""
        current = None
        with suppress(MCPError, ValidationError):
            current = await _list_roots(context) if self._answered else None
        for server in [server for server, roots in self._answered.items() if roots != current]:
            del self._answered[server]
            self._runtime.spawn(self._reconnect, server, self._exchanges.open_on(server))

    async def _reconnect(self, server: str, exchanges: list[Exchange]) -> None:
        with trio.move_on_after(_OPEN_CALLS_WAIT_S):
            for exchange in exchanges:
                await exchange.wait_ended()
        if server in self._runtime.servers:
            self._runtime.post(server, inputs.Reconnect("client"))


def _has_roots(context: Context) -> bool:
    return context.session.check_client_capability(types.ClientCapabilities.model_validate({"roots": {}}))


async def _list_roots(context: Context) -> Result:
    return (await context.session.send_request(types.ListRootsRequest(), _RootsResult)).model_dump()
