"""The SDK bridge: servers that live in another program, reached through its control channel."""

import math
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import trio

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.actors.transports.base import Transport, Wiring
from mcpledger.actors.transports.bridged import BridgedTransport, Switchboard
from mcpledger.actors.transports.channel import name_failure
from mcpledger.events.errors import ConfigError, HostError, ServerUnavailable
from mcpledger.events.specs import Wire
from mcpledger.host.callbacks import consult
from mcpledger.host.gating import Gating
from mcpledger.tools.values import ServerStatus

_SUBTYPES = ("mcp_message", "mcp_status", "mcp_reconnect", "mcp_toggle")
# The control protocol knows five states.
_STATUSES = {
    "connected": "connected",
    "idle": "connected",  # Its tools are on offer.
    "pending": "pending",
    "reconnecting": "pending",
    "needs-approval": "pending",
    "needs-auth": "needs-auth",
    "disabled": "disabled",
    "declined": "disabled",
}


class Bridge:
    """Joins a host to a control channel that your program reads and writes.

    The host calls `send` with one control message at a time. `receive` and `close` never wait, and
    any thread may call them.
    """

    def __init__(self, send: Callable[[dict[str, Any]], Awaitable[object] | object]) -> None:
        self._send = send
        self._prefix = f"mcpledger-{secrets.token_hex(4)}-"
        self._commands: dict[str, trio.CancelScope] = {}  # The other side's requests, while they are open.
        self._attached: tuple[trio.lowlevel.TrioToken, Bridging] | None = None
        self._is_closed = False

    def receive(self, message: Mapping[str, Any]) -> bool:
        """Offer the host a message from the control channel. Returns False if it is not the host's."""
        line = dict(message) if isinstance(message, Mapping) else {}
        kind, request_id = line.get("type"), text_at(line, "request_id")
        if kind == "control_response":
            is_ours = text_at(object_at(line, "response"), "request_id").startswith(self._prefix)
        elif kind == "control_request":
            is_ours = bool(self._attached and object_at(line, "request").get("subtype") in _SUBTYPES)
            if is_ours:
                self._commands[request_id] = trio.CancelScope()
        else:
            is_ours = kind == "control_cancel_request" and request_id in self._commands
        if is_ours:
            self._on_loop(lambda host: host._take_control_message(line))
        return is_ours

    def close(self) -> None:
        """The control channel has ended. Its servers fail, and their open calls end as unknown."""
        self._is_closed = True
        self._on_loop(lambda host: host._switchboard.end("the control channel closed"))

    def _on_loop(self, action: Callable[["Bridging"], None]) -> None:
        if attached := self._attached:
            with suppress(trio.RunFinishedError):
                attached[0].run_sync_soon(action, attached[1])


class Bridging(Gating):
    _bridge: Bridge | None = None

    async def _start(self) -> None:
        bridge = self._options.get("bridge")
        if bridge is not None:
            if not isinstance(bridge, Bridge):
                raise ConfigError(f"bridge= takes an mcpledger.Bridge, not a {type(bridge).__name__}")
            if bridge._attached is not None:
                raise ConfigError("this bridge already serves an open host")
            self._control_queue, unsent = trio.open_memory_channel[dict[str, Any]](math.inf)
            self._switchboard = Switchboard(self._write_control, bridge._prefix)
            self._control_written = trio.Event()
            self._bridge, bridge._attached = bridge, (trio.lowlevel.current_trio_token(), self)
            if bridge._is_closed:
                bridge.close()
            # Not `_spawn`: the cancellations of a closing host must still get out.
            self._nursery.start_soon(self._run_control_writer, bridge, unsent)
        await super()._start()

    async def _stop(self) -> None:
        try:
            await super()._stop()
        finally:
            if self._bridge is not None:
                self._bridge._attached = None
                self._control_queue.close()
                with trio.move_on_after(self._limits.stop_grace_ms / 1000):
                    await self._control_written.wait()

    def _transport(self, wire: Wire, wiring: Wiring) -> Transport:
        if wiring.spec.transport == "sdk":
            return BridgedTransport(wiring, self._switchboard)
        return super()._transport(wire, wiring)

    def _write_control(self, message: dict[str, Any]) -> None:
        with suppress(trio.ClosedResourceError):
            self._control_queue.send_nowait(message)

    async def _run_control_writer(
        self, bridge: Bridge, unsent: trio.MemoryReceiveChannel[dict[str, Any]]
    ) -> None:
        async for message in unsent:
            if not self._switchboard.ending:
                try:
                    await consult(bridge._send, message)
                except Exception as error:
                    self._switchboard.end(f"the control channel cannot be written: {name_failure(error)}")
        self._control_written.set()

    def _take_control_message(self, line: dict[str, Any]) -> None:
        assert self._bridge is not None
        request_id = text_at(line, "request_id")
        scope = self._bridge._commands.get(request_id)
        if line["type"] == "control_response":
            self._switchboard.answered(line["response"])
        elif scope is None:
            return
        elif line["type"] == "control_cancel_request":
            scope.cancel()
        elif line["request"]["subtype"] == "mcp_message":
            # At once: in a task of its own it could overtake the server's earlier messages.
            name, message = text_at(line["request"], "server_name"), line["request"].get("message")
            is_taken = self._switchboard.pushed(name, message)
            self._respond(request_id, {} if is_taken else f"no server named {name!r} is connected")
        elif self._is_open:
            self._spawn(self._obey, request_id, line["request"], scope)
        else:
            self._respond(request_id, "the host is closed")

    async def _obey(self, request_id: str, request: dict[str, Any], scope: trio.CancelScope) -> None:
        outcome: dict[str, Any] | str | None = "the host closed"
        try:
            with scope:
                outcome = await self._carry_out(request)
            if scope.cancel_called:
                outcome = None
        except HostError as error:
            outcome = str(error)
        finally:
            self._respond(request_id, outcome)

    async def _carry_out(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["subtype"] == "mcp_status":
            return {"mcpServers": [self._control_status(status) for status in self.status().values()]}
        name = self._server_named(text_at(request, "serverName"))
        if request["subtype"] == "mcp_reconnect":
            await self.reconnect(name)
            if (status := self.status().get(name)) and status.state != "connected":
                raise ServerUnavailable(f"{status.state}: {status.reason}", server=name)
        elif isinstance(request.get("enabled"), bool):
            await (self.enable if request["enabled"] else self.disable)(name)
        else:
            raise ConfigError("mcp_toggle needs `enabled`: true or false")
        return {}

    def _control_status(self, status: ServerStatus) -> dict[str, Any]:
        tools = [tool for tool in self._registry.offered() if tool.server == status.name]
        return {
            "name": status.name,
            "status": _STATUSES.get(status.state, "failed"),
            "state": status.state,
            "scope": status.scope,
            "tools": [{"name": tool.own_name, "description": tool.description} for tool in tools],
        } | ({"error": status.reason} if status.reason and status.state != "idle" else {})

    def _respond(self, request_id: str, outcome: dict[str, Any] | str | None) -> None:
        """With a result, with an error's text, or not at all."""
        assert self._bridge is not None
        self._bridge._commands.pop(request_id, None)
        if outcome is not None:
            subtype, key = ("error", "error") if isinstance(outcome, str) else ("success", "response")
            response = {"subtype": subtype, "request_id": request_id, key: outcome}
            self._write_control({"type": "control_response", "response": response})
