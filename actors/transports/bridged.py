"""A server behind the SDK bridge: each message is a control request, and its answer a control response."""

import itertools
from collections.abc import Callable
from typing import Any

import trio

from mcpledger.actors.codec.decoder import decode_exactly
from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.actors.transports.base import Outgoing, Transport, Unusable, Wiring
from mcpledger.actors.transports.channel import deliver, name_failure


class ControlChannel:
    """Routes the messages of one control channel to and from its servers."""

    def __init__(self, write: Callable[[dict[str, Any]], None], prefix: str) -> None:
        self.write = write
        self.request_ids = (f"{prefix}{number}" for number in itertools.count(1))
        self.transports: list[BridgedTransport] = []
        self.ending = ""  # Why the channel closed, once it has.

    def answered(self, response: dict[str, Any]) -> None:
        for transport in self.transports:
            transport.answered(response)

    def pushed(self, name: str, message: object) -> bool:
        """Deliver a server's own request or notification. Return whether that server is connected."""
        named = [transport for transport in self.transports if transport.name == name]
        for transport in named:
            transport.take(message)
        return bool(named)

    def end(self, cause: str) -> None:
        self.ending = self.ending or cause
        for transport in self.transports:
            transport.sink.lost(self.ending, permanent=True)


class BridgedTransport(Transport):
    """Connects to one server over a control channel."""

    def __init__(self, wiring: Wiring, channel: ControlChannel) -> None:
        super().__init__(wiring)
        self.name = wiring.endpoint.peer_name
        self._channel = channel
        self._exchanges: dict[str, int] = {}  # By control request.

    async def run(self) -> None:
        if self._channel.ending:
            raise Unusable(self._channel.ending, permanent=True)
        self._channel.transports.append(self)
        try:
            self.sink.opened()
            await trio.sleep_forever()
        finally:
            self._channel.transports.remove(self)
            for request_id in list(self._exchanges):
                self._cancel(request_id)

    def send(self, outgoing: Outgoing) -> None:
        request_id, message = next(self._channel.request_ids), decode_exactly(outgoing.body)
        if outgoing.expects_reply and outgoing.exchange is not None:
            self._exchanges[request_id] = outgoing.exchange
        request = {"subtype": "mcp_message", "server_name": self.name, "message": message}
        self._channel.write({"type": "control_request", "request_id": request_id, "request": request})

    def abandon(self, exchange: int) -> None:
        for request_id in [key for key, number in self._exchanges.items() if number == exchange]:
            self._cancel(request_id)

    def answered(self, response: dict[str, Any]) -> None:
        """Deliver a control response, unless it is a mere acknowledgement or nobody waits for it."""
        exchange = self._exchanges.pop(response["request_id"], None)
        if exchange is None:
            return
        if response.get("subtype") != "success":
            self.sink.broken(exchange, f"the bridge reported: {text_at(response, 'error') or 'an error'}")
        elif not self.take(object_at(object_at(response, "response"), "mcp_response"), exchange):
            self.sink.broken(exchange, "the bridge's response holds no answer to the request")

    def take(self, message: object, exchange: int | None = None) -> bool:
        try:
            return deliver(self.sink, message, self.limits.message_bytes_max, exchange)
        except Exception as error:
            # This runs in a callback of the event loop, which an exception would bring down.
            self.sink.lost(f"it failed: {name_failure(error)}")
            return True

    def _cancel(self, request_id: str) -> None:
        del self._exchanges[request_id]
        self._channel.write({"type": "control_cancel_request", "request_id": request_id})
