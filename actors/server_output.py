"""Keeps what a server says on the side from flooding the log: it is gathered, scrubbed and rationed."""

import codecs
from collections.abc import Callable, Hashable
from typing import NamedTuple

import trio

from mcpledger.events.kinds.traffic import Noise, ServerLogged, ServerOutput, Stderr
from mcpledger.events.limits import Limits
from mcpledger.events.redaction import Redactor

_WINDOW_S = 0.2
_EVENT_BYTES = 128  # What a record costs beside its text.


class Coalescer:
    """Runs the first action for a key at once, and of those that follow within a window only the last."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._due: dict[Hashable, Callable[[], None] | None] = {}

    def offer(self, key: Hashable, action: Callable[[], None]) -> None:
        if key in self._due:
            self._due[key] = action
            return
        if not self._due:
            self._nursery.start_soon(self._run_windows)
        self._due[key] = None
        action()

    def drop(self, key: Hashable) -> None:
        if key in self._due:
            self._due[key] = None

    def __len__(self) -> int:
        return len(self._due)

    async def _run_windows(self) -> None:
        while self._due:
            await trio.sleep(_WINDOW_S)
            due = {key: action for key, action in self._due.items() if action is not None}
            self._due = dict.fromkeys(due)
            for action in due.values():
                action()


class RateLimiter:
    """A server's allowance of bytes in the log. It outlasts its connections."""

    def __init__(self, bytes_per_minute: int) -> None:
        self._full = self._left = float(bytes_per_minute)
        self._refilled_at = trio.current_time()

    def take(self, size: int) -> bool:
        now = trio.current_time()
        self._left = min(self._full, self._left + self._full * (now - self._refilled_at) / 60)
        self._refilled_at = now
        if size + _EVENT_BYTES > self._left:
            return False
        self._left -= size + _EVENT_BYTES
        return True


class RateLimiters(NamedTuple):
    text: RateLimiter
    messages: RateLimiter  # Those that nobody asked for.


class OutputRecorder:
    def __init__(
        self,
        record: Callable[[ServerOutput], None],
        coalescer: Coalescer,
        ration: RateLimiter,
        redactor: Redactor,
        limits: Limits,
    ) -> None:
        self.stderr_tail = ""
        self._record, self._coalescer, self._ration = record, coalescer, ration
        self._redactor, self._chars_max = redactor, limits.text_chars_max
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._undecided = ""  # The end of stderr so far, which may be the start of a secret.
        self._gathered: dict[type[ServerOutput], str] = {Stderr: "", Noise: ""}
        self._dropped: dict[type[ServerOutput], int] = {Stderr: 0, Noise: 0, ServerLogged: 0}

    def stderr(self, chunk: bytes) -> None:
        """An empty chunk ends the stream."""
        text = self._undecided + self._decoder.decode(chunk, final=not chunk)
        clean, self._undecided = self._redactor.split(text) if chunk else (self._redactor.redact(text), "")
        self.stderr_tail = (self.stderr_tail + clean)[-self._chars_max :]
        self._gather(Stderr, clean)

    def noise(self, scrubbed: str) -> None:
        self._gather(Noise, scrubbed + "\n")

    def logged(self, level: str, scrubbed: str) -> None:
        if self._ration.take(len(scrubbed)):
            self._record(ServerLogged(scrubbed, self._dropped[ServerLogged], level))
            self._dropped[ServerLogged] = 0
        else:
            self._dropped[ServerLogged] += len(scrubbed)

    def flush(self) -> None:
        for kind in self._gathered:
            self._emit(kind)

    def _gather(self, kind: type[ServerOutput], text: str) -> None:
        gathered = self._gathered[kind] + text
        self._gathered[kind] = gathered[: self._chars_max]
        self._dropped[kind] += max(0, len(gathered) - self._chars_max)
        self._coalescer.offer(kind, lambda: self._emit(kind))

    def _emit(self, kind: type[ServerOutput]) -> None:
        text, self._gathered[kind] = self._gathered[kind], ""
        if not text.strip():
            return
        if self._ration.take(len(text)):
            self._record(kind(text, self._dropped[kind]))
            self._dropped[kind] = 0
        else:
            self._dropped[kind] += len(text)
