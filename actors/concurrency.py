"""Runs a function on several items concurrently."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

Item = TypeVar("Item")
Result = TypeVar("Result")


async def together(work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    """Return the results in the items' order. Ctrl-C is raised bare, not in an exception group."""
    results: dict[int, Result] = {}

    async def run(index: int) -> None:
        results[index] = await work(items[index])

    try:
        async with trio.open_nursery() as nursery:
            for index in range(len(items)):
                nursery.start_soon(run, index)
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    return [results[index] for index in range(len(items))]
