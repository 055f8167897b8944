"""Work that runs side by side in a caller's own task."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

Item = TypeVar("Item")
Result = TypeVar("Result")


async def together(work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    """The results are in the order of the items. Ctrl-C reaches the caller as itself, in no group."""
    results: dict[int, Result] = {}

    async def run(at: int) -> None:
        results[at] = await work(items[at])

    try:
        async with trio.open_nursery() as nursery:
            for at in range(len(items)):
                nursery.start_soon(run, at)
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    return [results[at] for at in range(len(items))]
