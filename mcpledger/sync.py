"""The host for plain code: `with mcpledger.sync.open_host(...) as host`."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Concatenate, ParamSpec, TypeVar, Unpack

from mcpledger.faces.blocking_side import NoLoop, Waiter
from mcpledger.faces.face import Face, Life, Relay, reroute_progress
from mcpledger.faces.thread import HostThread
from mcpledger.host.assembly import Host as TrioHost
from mcpledger.host.assembly import HostOptions, check_names

__all__ = ["Host", "open_host"]

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(method: Callable[Concatenate[TrioHost, P], Awaitable[T]]) -> Callable[Concatenate[Face, P], T]:
    @functools.wraps(method)
    def crossing(face: Face, /, *args: P.args, **kwargs: P.kwargs) -> T:
        waiter = Waiter(face._thread)
        reroute_progress(kwargs, waiter.soon)
        return waiter.run(functools.partial(method, face._host, *args, **kwargs))

    return crossing


def _iterated(
    method: Callable[Concatenate[TrioHost, P], AsyncIterator[T]],
) -> Callable[Concatenate[Face, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def crossing(face: Face, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        with closing(Relay(face._thread, method(face._host, *args, **kwargs))) as relay:
            while taken := Waiter(face._thread).run(relay.take):
                yield taken[0]

    return crossing


class Host(Face):
    """`mcpledger.Host` with methods that block. `open_host` makes one, and any thread may use it."""

    wait_ready = _blocking(TrioHost.wait_ready)
    reconnect = _blocking(TrioHost.reconnect)
    call = _blocking(TrioHost.call)
    events = _iterated(TrioHost.events)


def open_host(**options: Unpack[HostOptions]) -> AbstractContextManager[Host]:
    """As `mcpledger.open_host`, for the length of a `with` block."""
    check_names(options)
    return _opened(options)


@contextmanager
def _opened(options: HostOptions) -> Iterator[Host]:
    thread = HostThread()
    side = thread.callers_loop = NoLoop(thread)
    waiter = Waiter(thread)
    life = Life(thread, options, waiter.deliver)
    try:
        yield Host(waiter.wait_for(life.job), thread)
    finally:
        with closing(side):
            _despite_interruption(life.close())


def _despite_interruption(future: "Future[None]") -> None:
    """Servers must have ended before the block is left, so Ctrl-C takes effect afterwards."""
    interruption = None
    while not future.done():
        try:
            future.exception()
        except KeyboardInterrupt as error:
            interruption = error
    future.result()
    if interruption is not None:
        raise interruption
