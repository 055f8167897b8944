"""The messages that opted-in servers push, kept until the embedder takes them."""

import re
from collections import deque
from typing import Any

from trio.lowlevel import ParkingLot, checkpoint

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.events.kinds.model import ChannelOverflowed
from mcpledger.host.runtime import Runtime
from mcpledger.tools.values import ChannelMessage

_UNTAKEN_MAX = 10_000
_UNTAKEN_CHARS_MAX = 64_000_000


class Channels:
    """A bounded queue of pushed messages."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pushed: deque[tuple[ChannelMessage, int]] = deque()
        self._pushed_chars = 0
        self.is_overflowing = False
        self._has_pushed = ParkingLot()

    async def next_message(self) -> ChannelMessage | None:
        """None once the host has closed and every message has been taken."""
        await checkpoint()
        while not self._pushed and self._runtime.is_open:
            await self._has_pushed.park()
        self.is_overflowing &= len(self._pushed) > 1
        return self._take_pushed() if self._pushed else None

    def deliver(self, server: str, method: str, params: dict[str, Any]) -> None:
        meta = {
            key: str(value)
            for key, value in object_at(params, "meta").items()
            if re.fullmatch(r"[A-Za-z0-9_]+", key) and isinstance(value, str | int | float)
        }
        message = ChannelMessage(server, text_at(params, "content"), meta)
        size = sum(map(len, (message.content, *meta, *meta.values())))
        self._pushed.append((message, size))
        self._pushed_chars += size
        while len(self._pushed) > _UNTAKEN_MAX or self._pushed_chars > _UNTAKEN_CHARS_MAX:
            self._take_pushed()
            if not self.is_overflowing:
                self.is_overflowing = True
                reason = "too many pushed messages wait for channel_messages(); the oldest are dropped"
                self._runtime.observe(server, ChannelOverflowed(reason))
        self._has_pushed.unpark_all()

    def _take_pushed(self) -> ChannelMessage:
        message, size = self._pushed.popleft()
        self._pushed_chars -= size
        return message

    def close(self) -> None:
        self._has_pushed.unpark_all()
