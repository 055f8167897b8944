"""A run's time, and work that must not hold up the event loop."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")


class RunClock:
    """A run's wall clock, and its monotonic clock, which starts at 0 whatever Trio's random offset."""

    def __init__(self, wall: Callable[[], float] = time.time) -> None:
        self._wall = wall
        self._now = trio.lowlevel.current_clock().current_time
        self._start = self._now()

    def wall_ms(self) -> int:
        return int(self._wall() * 1000)

    def mono_ms(self) -> int:
        return int((self._now() - self._start) * 1000)

    def deadline(self, mono_ms: int) -> float:
        """Trio's time at which `mono_ms()` has surely reached this value."""
        return self._start + (mono_ms + 0.001) / 1000


def is_time_virtual() -> bool:
    """Whether Trio's clock jumps ahead whenever all tasks wait."""
    return getattr(trio.lowlevel.current_clock(), "autojump_threshold", math.inf) < math.inf


async def off_loop(work: Callable[[], T]) -> T:
    """Run blocking work in a thread. A virtual clock would jump while it waits, so there it runs in place."""
    if is_time_virtual():
        return work()
    return await trio.to_thread.run_sync(work)
