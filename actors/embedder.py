"""Where the embedding program's code runs: its callbacks, its functions and its in-process servers."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from trio.lowlevel import RunVar

T = TypeVar("T")
Args = TypeVarTuple("Args")


class CallersLoop:
    """For a Trio program, the host's own loop. `mcpledger.aio` and `mcpledger.sync` put another here."""

    async def run(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Await an async function there. Cancelling this cancels it."""
        return await function(*args)

    async def consult(self, callback: Callable[[*Args], Awaitable[T] | T], *args: *Args) -> T:
        """As `run`, for a callback that may also be a plain function."""
        result = callback(*args)
        return await result if inspect.isawaitable(result) else result

    def soon(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Call a function there without waiting, after those given earlier. It must not block or raise."""
        function(*args)

    async def back(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """For code that runs there: await an async function on the host's loop."""
        return await function(*args)


CALLERS_LOOP = RunVar("callers_loop", CallersLoop())


def callers_loop() -> CallersLoop:
    """Ask on the host's loop. The answer can then be used on either side."""
    return CALLERS_LOOP.get()
