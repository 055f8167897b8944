"""The host for asyncio programs: `async with mcpledger.aio.open_host(...) as host`."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from mcpledger.faces.asyncio_side import AsyncioLoop, settle, soon_on
from mcpledger.faces.face import Face, Life, Relay, reroute_progress
from mcpledger.faces.thread import HostThread
from mcpledger.host.assembly import Host as TrioHost
from mcpledger.host.assembly import HostOptions, check_names

__all__ = ["Host", "open_host"]

P = ParamSpec("P")
T = TypeVar("T")


def _awaited(
    method: Callable[Concatenate[TrioHost, P], Awaitable[T]],
) -> Callable[Concatenate[Face, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def crossing(face: Face, /, *args: P.args, **kwargs: P.kwargs) -> T:
        reroute_progress(kwargs, functools.partial(soon_on, asyncio.get_running_loop()))
        return await face._thread.callers_loop.back(functools.partial(method, face._host, *args, **kwargs))

    return crossing


def _iterated(
    method: Callable[Concatenate[TrioHost, P], AsyncIterator[T]],
) -> Callable[Concatenate[Face, P], AsyncGenerator[T, None]]:
    @functools.wraps(method)
    async def crossing(face: Face, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        with closing(Relay(face._thread, method(face._host, *args, **kwargs))) as relay:
            while taken := await face._thread.callers_loop.back(relay.take):
                yield taken[0]

    return crossing


class Host(Face):
    """`mcpledger.Host` for asyncio. `open_host` makes one, and any task may use it."""

    wait_ready = _awaited(TrioHost.wait_ready)
    reconnect = _awaited(TrioHost.reconnect)
    call = _awaited(TrioHost.call)
    events = _iterated(TrioHost.events)


def open_host(**options: Unpack[HostOptions]) -> AbstractAsyncContextManager[Host]:
    """As `mcpledger.open_host`. Callbacks and in-process servers run on the loop that enters the block."""
    check_names(options)
    return _opened(options)


@asynccontextmanager
async def _opened(options: HostOptions) -> AsyncIterator[Host]:
    loop = asyncio.get_running_loop()
    thread = HostThread()
    side = thread.callers_loop = AsyncioLoop(loop, thread)
    opening = loop.create_future()
    life = Life(thread, options, functools.partial(soon_on, loop, settle, opening))
    thread.submit(life.job)
    try:
        yield Host(await opening, thread)
    finally:
        await _despite_cancellation(asyncio.wrap_future(life.close()))
        await side.let_tasks_end()


async def _despite_cancellation(future: "asyncio.Future[None]") -> None:
    """Servers must have ended before the block is left, so a cancellation takes effect afterwards."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    future.result()
    if cancellation is not None:
        raise cancellation
