"""The host for asyncio programs: `async with mcpledger.aio.open_host(...) as host`."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

from mcpledger.host.host import Host as TrioHost
from mcpledger.host.options import HostOptions, check_names
from mcpledger.loops.asyncio_loop import AsyncioLoop, settle, soon_on
from mcpledger.loops.thread import HostThread
from mcpledger.loops.wrapper import (
    HostLifetime,
    HostWrapper,
    Relay,
    ToolboxWrapper,
    Wrapper,
    faced,
    reroute_progress,
)
from mcpledger.toolbox.toolbox import Toolbox as TrioToolbox

__all__ = ["Host", "Toolbox", "open_host"]

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")


def _awaited(
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
) -> Callable[Concatenate[Wrapper[Inner], P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def crossing(face: Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if kwargs:
            reroute_progress(kwargs, functools.partial(soon_on, asyncio.get_running_loop()))
        return await face._thread.callers_loop.back(functools.partial(method, face._inner, *args, **kwargs))

    return crossing


def _iterated(
    method: Callable[Concatenate[TrioHost, P], AsyncIterator[T]], *, consumes: bool = False
) -> Callable[Concatenate[HostWrapper, P], AsyncGenerator[T, None]]:
    @functools.wraps(method)
    async def crossing(face: HostWrapper, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        source = method(face._inner, *args, **kwargs)
        with closing(Relay(face._thread, source, face._unclaimed if consumes else deque())) as relay:
            while await face._thread.callers_loop.back(relay.fetch):
                for item in relay.claim():
                    yield item

    return crossing


class Toolbox(ToolboxWrapper):
    """`mcpledger.Toolbox` for asyncio. `Host.toolbox` makes one."""

    expand = _awaited(TrioToolbox.expand)
    respond = _awaited(TrioToolbox.respond)
    call = _awaited(TrioToolbox.call)
    wait = _awaited(TrioToolbox.wait)


class Host(HostWrapper):
    """`mcpledger.Host` for asyncio. `open_host` makes one, and any task may use it."""

    wait_ready = _awaited(TrioHost.wait_ready)
    reconnect = _awaited(TrioHost.reconnect)
    call = _awaited(TrioHost.call)
    read_resource = _awaited(TrioHost.read_resource)
    subscribe = _awaited(TrioHost.subscribe)
    unsubscribe = _awaited(TrioHost.unsubscribe)
    get_prompt = _awaited(TrioHost.get_prompt)
    complete = _awaited(TrioHost.complete)
    approve = _awaited(TrioHost.approve)
    decline = _awaited(TrioHost.decline)
    enable = _awaited(TrioHost.enable)
    disable = _awaited(TrioHost.disable)
    reload = _awaited(TrioHost.reload)
    login = _awaited(TrioHost.login)
    logout = _awaited(TrioHost.logout)
    events = _iterated(TrioHost.events)
    channel_messages = _iterated(TrioHost.channel_messages, consumes=True)
    toolbox = faced(TrioHost.toolbox, Toolbox)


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
    life = HostLifetime(thread, options, functools.partial(soon_on, loop, settle, opening))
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
