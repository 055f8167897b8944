"""The crossing between an asyncio loop and a host's thread, in both directions."""

import asyncio
import concurrent.futures
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import trio

from mcpledger.actors.embedder import CallersLoop
from mcpledger.loops.jobs import Job
from mcpledger.loops.thread import HostThread

T = TypeVar("T")
Args = TypeVarTuple("Args")

CLEAN_UP_S = 2  # For a cancelled callback, once its host has closed.


Outcome = tuple["asyncio.Future[Any]", Any, BaseException | None]


class AsyncioLoop(CallersLoop):
    """Each side wakes the other once a turn of its loop, since every wake-up hands over Python's lock."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: HostThread) -> None:
        self._loop, self._thread = loop, thread
        self._tasks: set[asyncio.Task[Any]] = set()
        self._outcomes: deque[Outcome] = deque()
        self._jobs = 0
        self._waker: asyncio.AbstractEventLoop | None = None
        thread.after_each_turn = self._hand_over

    async def run(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        errand = self._tracked(function, *args)
        try:
            future = asyncio.run_coroutine_threadsafe(errand, self._loop)
        except RuntimeError:
            errand.close()
            raise
        await wait_on_trio(future)
        return result_of(future)

    async def consult(self, callback: Callable[[*Args], Awaitable[T] | T], *args: *Args) -> T:
        return await self.run(super().consult, callback, *args)

    def soon(self, function: Callable[[*Args], object], *args: *Args) -> None:
        soon_on(self._loop, function, *args)

    async def back(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        job = Job(partial(function, *args), partial(self._keep, future))
        if self._jobs:
            self._thread.enqueue(job)
            if self._waker is not loop:  # One wake-up takes all the jobs of this turn along.
                self._waker = loop
                loop.call_soon(self._wake)
        else:
            self._thread.submit(job)
        self._jobs += 1
        try:
            return await future
        except asyncio.CancelledError:
            job.cancel()
            raise
        finally:
            self._jobs -= 1

    async def let_tasks_end(self) -> None:
        """The host never waits for a task that it has cancelled, since this loop might be blocked or gone."""
        if tasks := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=CLEAN_UP_S)

    def _wake(self) -> None:
        self._waker = None
        self._thread.wake()

    def _keep(self, future: "asyncio.Future[Any]", result: Any, error: BaseException | None) -> None:
        self._outcomes.append((future, result, error))

    def _hand_over(self) -> None:
        if self._outcomes:
            by_loop = defaultdict(list)
            with suppress(IndexError):
                while outcome := self._outcomes.popleft():
                    by_loop[outcome[0].get_loop()].append(outcome)
            for loop, outcomes in by_loop.items():
                soon_on(loop, _settle_all, outcomes)

    async def _tracked(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            return await function(*args)
        except SystemExit:
            raise RuntimeError("it was ended by SystemExit") from None  # asyncio would end the program.
        finally:
            self._tasks.discard(task)


def soon_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    with suppress(RuntimeError):  # The loop is closed, so nobody is waiting.
        loop.call_soon_threadsafe(function, *args)


def _settle_all(outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        settle(*outcome)


def settle(future: "asyncio.Future[Any]", result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


async def wait_on_trio(future: "concurrent.futures.Future[Any]") -> None:
    is_done, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake(_future: object) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(is_done.set)

    future.add_done_callback(wake)
    try:
        await is_done.wait()
    finally:
        future.cancel()


def result_of(future: "concurrent.futures.Future[T]") -> T:
    """Whatever ends the embedder's code is an ordinary failure to the host."""
    if future.cancelled():
        raise RuntimeError("it was cancelled")
    error = future.exception()
    if error is not None and not isinstance(error, Exception):
        raise RuntimeError(f"it was ended by {type(error).__name__}")
    return future.result()
