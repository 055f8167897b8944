"""The thread in which a host's Trio loop runs, and the jobs that other threads give it."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from mcpledger.actors.embedder import CALLERS_LOOP, CallersLoop
from mcpledger.events.errors import ServerUnavailable

Work = Callable[[], Awaitable[Any]]
Delivery = Callable[[Any, BaseException | None], None]  # A result, or else an error. It must not raise.


class Job:
    """Work that runs as a task of its own, with the context variables of whoever made it."""

    __slots__ = ("_deliver", "_is_cancelled", "_scope", "_token", "_work", "context")

    def __init__(self, work: Work, deliver: Delivery) -> None:
        self.context = contextvars.copy_context()
        self._work, self._deliver = work, deliver
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """From any thread, at any time. A cancelled job delivers None."""
        self._is_cancelled = True
        if self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)

    async def run(self, token: trio.lowlevel.TrioToken) -> None:
        self._token, result = token, None
        if self._is_cancelled:
            self._scope.cancel()
        try:
            with self._scope:
                result = await self._work()
        except BaseException as error:
            self._deliver(None, error)
        else:
            self._deliver(result, None)


class HostThread(trio.abc.Instrument):
    """It runs while it has a job, and an open host is one. A closed host can therefore still be read."""

    callers_loop: CallersLoop

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A signal handler or a finalizer may submit while it is held.
        self._waiting: deque[Job] = deque()
        self._thread: threading.Thread | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._running = 0
        self._is_woken = False
        self.after_each_turn: Callable[[], None] = lambda: None

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def submit(self, job: Job) -> None:
        self.enqueue(job)
        self.wake()

    def enqueue(self, job: Job) -> None:
        """It may not start before `wake`."""
        if self.is_forked:
            raise ServerUnavailable("a host does not survive a fork; open one in each process")
        self._waiting.append(job)

    def wake(self) -> None:
        with self._lock:
            if not self._waiting or self._is_woken:
                return
            if self._thread is None:
                self._thread = threading.Thread(
                    target=trio.run, args=(self._main,), name="mcpledger", daemon=True
                )
                self._thread.start()
            elif self._token is not None:
                self._is_woken = True
                try:
                    self._token.run_sync_soon(self._admit)
                except BaseException:
                    self._is_woken = False  # Ctrl-C must not leave the host deaf.
                    raise

    def before_io_wait(self, timeout: float) -> None:
        self.after_each_turn()

    async def _main(self) -> None:
        trio.lowlevel.add_instrument(self)
        CALLERS_LOOP.set(self.callers_loop)
        idle = self._idle = trio.Event()
        with self._lock:
            self._token = trio.lowlevel.current_trio_token()
        self._admit()
        await idle.wait()

    def _admit(self) -> None:
        self._is_woken = False
        # A late wake-up may reach a loop that is ending, whose successor has the jobs.
        while self._waiting and self.is_current:
            job = self._waiting.popleft()
            self._running += 1
            trio.lowlevel.spawn_system_task(self._run, job, name="job", context=job.context)

    async def _run(self, job: Job) -> None:
        assert self._token is not None
        await job.run(self._token)
        self._running -= 1
        if not self._running:
            with self._lock:
                self._admit()
                if not self._running:
                    self._idle.set()
                    self._thread = self._token = None
