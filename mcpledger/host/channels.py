"""The messages that opted-in servers push, kept until the embedder takes them."""

import re
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from trio.lowlevel import ParkingLot, checkpoint

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.events.kinds.model import ChannelOverflowed
from mcpledger.host.gating import Gating
from mcpledger.host.options import HostOptions
from mcpledger.tools.values import ChannelMessage

_UNTAKEN_MAX = 10_000
_UNTAKEN_CHARS_MAX = 64_000_000


class Channels(Gating):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._pushed: deque[tuple[ChannelMessage, int]] = deque()
        self._pushed_chars = 0
        self._is_overflowing = False
        self._has_pushed = ParkingLot()

    async def channel_messages(self) -> AsyncIterator[ChannelMessage]:
        """What the servers named in `channels=` push: each message once, in order, until the host closes."""
        while self._pushed or self._is_open:
            await checkpoint()
            if self._pushed:
                self._is_overflowing &= len(self._pushed) > 1
                yield self._take_pushed()
            elif self._is_open:
                await self._has_pushed.park()

    def _deliver(self, server: str, method: str, params: dict[str, Any]) -> None:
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
            if not self._is_overflowing:
                self._is_overflowing = True
                reason = "too many pushed messages wait for channel_messages(); the oldest are dropped"
                self._journal.observe(server, ChannelOverflowed(reason))
        self._has_pushed.unpark_all()

    def _take_pushed(self) -> ChannelMessage:
        message, size = self._pushed.popleft()
        self._pushed_chars -= size
        return message

    async def _stop(self) -> None:
        self._has_pushed.unpark_all()
        await super()._stop()
