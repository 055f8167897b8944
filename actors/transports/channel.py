"""A server reached through an object that carries whole messages: the embedder's own, or one in memory."""

import contextvars
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import trio

from mcpledger.actors.codec.decoder import decode_exactly
from mcpledger.actors.codec.encoder import dump_json
from mcpledger.actors.embedder import callers_loop, enter_context
from mcpledger.actors.transports.base import Outgoing, Sink, Transport, Wiring
from mcpledger.actors.transports.framers import Oversize
from mcpledger.events.text import clean_text

_CLOSED = "the server closed its channel"
_LAST_MESSAGES_S = 0.1  # On closing, for the cancellations that are still queued.


class MessageChannel(Protocol):
    """One connection to a server. An exception from either method ends it.

    The host has one `send` and one `receive` under way at most, and may cancel either.
    """

    async def send(self, message: dict[str, Any], /) -> None:
        """Take one JSON-RPC message. Return without waiting for its answer."""

    async def receive(self) -> Mapping[str, Any] | str | bytes | None:
        """The server's next message, decoded or as JSON. `None` means that the server has gone."""


Connect = Callable[[], AbstractAsyncContextManager[MessageChannel]]


class ChannelTransport(Transport):
    """Connects through a `MessageChannel`, whose methods run on the embedder's loop."""

    def __init__(self, wiring: Wiring, connect: Connect) -> None:
        super().__init__(wiring)
        self._connect, self._callers_loop = connect, callers_loop()
        self._queue, self._unsent = trio.open_memory_channel[Outgoing](math.inf)
        self._relay_scope = trio.CancelScope()
        self._is_open = False

    async def run(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        # The channel's own clean-up may have to wait for something, so it gets time before it is cancelled.
        open_scope = trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_open, open_scope)
            try:
                await trio.sleep_forever()
            finally:
                self._queue.close()
                self._relay_scope.relative_deadline = _LAST_MESSAGES_S
                grace_s = _LAST_MESSAGES_S + self.limits.stop_grace_ms / 1000
                open_scope.relative_deadline = grace_s if self._is_open else 0

    def send(self, outgoing: Outgoing) -> None:
        self._queue.send_nowait(outgoing)

    async def _keep_open(self, scope: trio.CancelScope) -> None:
        async def use_channel() -> None:
            async with self._connect() as channel:
                await self._callers_loop.run_on_host(self._relay, channel)

        with scope:
            try:
                await self._callers_loop.run(use_channel)
                if not self._relay_scope.cancel_called:
                    self.sink.lost(_CLOSED)  # A cancel scope of the channel's own has ended the block.
            except BaseException as error:
                self._report(error, "it failed" if self._is_open else "it could not be opened")

    async def _relay(self, channel: MessageChannel) -> None:
        self._is_open = True
        self.sink.opened()
        with self._relay_scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, channel)
                nursery.start_soon(self._write, channel)

    async def _write(self, channel: MessageChannel) -> None:
        own_context = contextvars.copy_context()
        try:
            async for outgoing in self._unsent:
                await enter_context(own_context if outgoing.context is None else outgoing.context)
                await self._callers_loop.run(channel.send, decode_exactly(outgoing.body))
        except BaseException as error:
            self._report(error, "a message could not be sent")
        self._relay_scope.cancel()

    async def _read(self, channel: MessageChannel) -> None:
        try:
            while (message := await self._callers_loop.run(channel.receive)) is not None:
                deliver(self.sink, message, self.limits.message_bytes_max)
                await self.sink.room()
                await trio.lowlevel.checkpoint()  # A channel that always has a message need not yield.
            self.sink.lost(_CLOSED)
        except BaseException as error:
            self._report(error, "it failed")

    def _report(self, error: BaseException, prefix: str) -> None:
        """Report a failure of the embedder's code. Even `sys.exit` there ends only this connection."""
        cancellation, failure = BaseExceptionGroup("", [error]).split((trio.Cancelled, KeyboardInterrupt))
        if failure is not None:
            self.sink.lost(f"{prefix}: {name_failure(failure)}")
        if cancellation is not None:
            raise cancellation.exceptions[0]


def deliver(sink: Sink, message: object, bytes_max: int, exchange: int | None = None) -> bool:
    """Report a message that arrived whole, and return whether it ended the exchange."""
    if isinstance(message, str):
        data = clean_text(message).encode()  # A lone surrogate becomes its JSON escape.
    else:
        data = message if isinstance(message, bytes) else _encode(message)
    return sink.message(data if len(data) <= bytes_max else Oversize(data, data), exchange)


def name_failure(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return clean_text(f"{type(error).__name__}: {error}".removesuffix(": "))


def _encode(message: object) -> bytes:
    return dump_json(message, separators=(",", ":"), default=_as_dict).encode()


def _as_dict(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"a message holds a {type(value).__name__}, which JSON cannot carry")
    return dict(value)
