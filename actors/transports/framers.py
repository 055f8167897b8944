"""Cuts a byte stream into lines, and lines into server-sent events, in bounded memory."""

from typing import NamedTuple

from mcpledger.actors.codec.decoder import EDGE_BYTES

_ENDLESS = 4  # Times the limit: a line this long is taken to have no end.


class Oversize(NamedTuple):
    """A message past the limit. Its two ends are enough to find its id."""

    head: bytes = b""
    tail: bytes = b""


class MessageBuffer:
    """Collects the parts of one message. Past the size limit it keeps only the two ends."""

    def __init__(self, bytes_max: int) -> None:
        self.size = 0
        self._bytes_max = bytes_max
        self._kept = bytearray()

    @property
    def is_endless(self) -> bool:
        return self.size > _ENDLESS * self._bytes_max

    @property
    def is_over_limit(self) -> bool:
        return self.size > self._bytes_max

    def add(self, part: bytes) -> None:
        self.size += len(part)
        self._kept += part
        if self.is_over_limit:
            del self._kept[EDGE_BYTES:-EDGE_BYTES]

    def add_oversize(self, part: Oversize) -> None:
        self.size += self._bytes_max + 1
        self.add(part.head + part.tail)

    def finish(self) -> bytes | Oversize:
        kept, is_over_limit = bytes(self._kept), self.is_over_limit
        self._kept, self.size = bytearray(), 0
        return Oversize(kept[:EDGE_BYTES], kept[-EDGE_BYTES:]) if is_over_limit else kept


class LineFramer:
    """Splits chunks of bytes into lines."""

    def __init__(self, bytes_max: int) -> None:
        self.unfinished = MessageBuffer(bytes_max)

    def feed(self, chunk: bytes) -> list[bytes | Oversize]:
        *ended, rest = chunk.split(b"\n")
        lines = []
        for line in ended:
            self.unfinished.add(line)
            lines.append(self.unfinished.finish())
        self.unfinished.add(rest)
        return lines


class ServerEvent(NamedTuple):
    """One server-sent event."""

    name: bytes
    data: bytes | Oversize


class EventParser:
    """Parses server-sent events as the HTML standard defines them."""

    def __init__(self, bytes_max: int, last_id: bytes = b"") -> None:
        self.last_id = self._id = last_id
        self.retry_ms: int | None = None
        self._lines = LineFramer(bytes_max + len(b"\xef\xbb\xbfdata: "))
        self._data = MessageBuffer(bytes_max)
        self._has_data = False
        self._name = b""
        self._is_first_line, self._follows_return = True, False

    @property
    def is_endless(self) -> bool:
        return self._lines.unfinished.is_endless or self._data.is_endless

    @property
    def is_over_limit(self) -> bool:
        return self._lines.unfinished.is_over_limit or self._data.is_over_limit

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        if not chunk:
            return []
        if self._follows_return:
            chunk = chunk.removeprefix(b"\n")
        self._follows_return = chunk.endswith(b"\r")
        chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return [event for line in self._lines.feed(chunk) if (event := self._take(line)) is not None]

    def _take(self, line: bytes | Oversize) -> ServerEvent | None:
        is_first, self._is_first_line = self._is_first_line, False
        text = line.head if isinstance(line, Oversize) else line
        if is_first:
            text = text.removeprefix(b"\xef\xbb\xbf")
        if not text:
            return self._dispatch()
        field, _, value = text.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            if self._has_data:
                self._data.add(b"\n")
            self._has_data = True
            if isinstance(line, Oversize):
                self._data.add_oversize(Oversize(value, line.tail))
            else:
                self._data.add(value)
        elif isinstance(line, Oversize):
            return None
        elif field == b"event":
            self._name = value
        elif field == b"id" and b"\0" not in value:
            self._id = value
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_ms = int(value)
        return None

    def _dispatch(self) -> ServerEvent | None:
        # An id counts only once its event is complete, or a resumed stream would skip that event.
        self.last_id = self._id
        event = ServerEvent(self._name or b"message", self._data.finish()) if self._has_data else None
        self._name, self._has_data = b"", False
        return event
