"""Cuts a byte stream into lines, and lines into server-sent events, in bounded memory."""

from typing import NamedTuple

_EDGE_BYTES = 256
_ENDLESS = 4  # Times the limit: a line this long is taken to have no end.


class Oversize(NamedTuple):
    """A message past the limit. Its two ends are enough to find its id."""

    head: bytes
    tail: bytes


class Gatherer:
    """One message, from its parts. Past the limit it keeps only the two ends."""

    def __init__(self, bytes_max: int) -> None:
        self.size = 0
        self._bytes_max = bytes_max
        self._parts: list[bytes] = []
        self._oversize: Oversize | None = None

    @property
    def is_endless(self) -> bool:
        return self.size > _ENDLESS * self._bytes_max

    @property
    def is_over_limit(self) -> bool:
        return self._oversize is not None

    def add(self, part: bytes) -> None:
        self.size += len(part)
        if self._oversize is not None:
            head, tail = self._oversize
            self._oversize = Oversize((head + part[:_EDGE_BYTES])[:_EDGE_BYTES], (tail + part)[-_EDGE_BYTES:])
            return
        self._parts.append(part)
        if self.size > self._bytes_max:
            self.overflow(b"")

    def overflow(self, tail: bytes) -> None:
        """Skip to the end of a part that was itself past the limit."""
        if self._oversize is None:
            head = b"".join(part[:_EDGE_BYTES] for part in self._parts[:_EDGE_BYTES])
            ending = b"".join(part[-_EDGE_BYTES:] for part in self._parts[-_EDGE_BYTES:])
            self._parts, self._oversize = [], Oversize(head[:_EDGE_BYTES], ending[-_EDGE_BYTES:])
        if tail:
            self._oversize = Oversize(self._oversize.head, tail)

    def finish(self) -> bytes | Oversize:
        message = self._oversize or b"".join(self._parts)
        self._parts, self.size, self._oversize = [], 0, None
        return message


class LineFramer:
    def __init__(self, bytes_max: int) -> None:
        self.unfinished = Gatherer(bytes_max)
        self._bytes_max = bytes_max

    def feed(self, chunk: bytes) -> list[bytes | Oversize]:
        *ended, rest = chunk.split(b"\n")
        lines: list[bytes | Oversize] = []
        for line in ended:
            if self.unfinished.size or len(line) > self._bytes_max:
                self.unfinished.add(line)
                lines.append(self.unfinished.finish())
            else:
                lines.append(line)
        if rest:
            self.unfinished.add(rest)
        return lines


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes | Oversize


class EventParser:
    """Server-sent events, as the HTML standard has them."""

    def __init__(self, bytes_max: int, last_id: bytes = b"") -> None:
        self.last_id = self._id = last_id
        self.retry_ms: int | None = None
        self._lines = LineFramer(bytes_max + len(b"\xef\xbb\xbfdata: "))
        self._data = Gatherer(bytes_max)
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
        if b"\r" in chunk:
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
            self._data.add(value)
            if isinstance(line, Oversize):
                self._data.overflow(line.tail)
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
