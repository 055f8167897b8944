"""The thread in which a host's Trio loop runs, and the jobs that other threads give it."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import trio

from mcpledger.actors.embedder import CALLERS_LOOP, CallersLoop
from mcpledger.events.errors import ServerUnavailable


def running_future() -> "Future[Any]":
    """Return a future that a waiter cannot cancel, so that it can always be completed."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Job:
    """An async function to run as one Trio task, with the context variables of the code that made the job."""

    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        self.context = contextvars.copy_context()
        self.outcome = running_future()
        self._function = function
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """Cancel the job, from any thread and at any time. Its result is then None."""
        self._is_cancelled = True
        if self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)

    async def run(self) -> None:
        self._token, result = trio.lowlevel.current_trio_token(), None
        if self._is_cancelled:
            self._scope.cancel()
        try:
            with self._scope:
                result = await self._function()
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(result)


class HostThread(trio.abc.Instrument):
    """A Trio loop in a thread that runs only while there are jobs.

    An open host is one long job. After it closes, a later job such as `status()` starts the thread again.
    """

    callers_loop: CallersLoop

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A signal handler or a finalizer may submit while it is held.
        self._submitted: deque[Job] = deque()
        self._running = 0
        self.after_each_turn: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self._token: trio.lowlevel.TrioToken | None = None

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def submit(self, job: Job, *, wake: bool = True) -> None:
        """Without `wake`, the job may not start until somebody calls that method."""
        if self.is_forked:
            raise ServerUnavailable("a host does not survive a fork. To fix: open one in each process")
        self._submitted.append(job)
        if wake:
            self.wake()

    def wake(self) -> None:
        with self._lock:
            if not self._submitted:
                return
            if self._thread is None:
                self._thread = threading.Thread(
                    target=trio.run, args=[self._main], name="mcpledger", daemon=True
                )
                self._thread.start()
            elif self._token is not None:
                self._token.run_sync_soon(self._start_jobs)

    def before_io_wait(self, timeout: float) -> None:
        self.after_each_turn()

    async def _main(self) -> None:
        trio.lowlevel.add_instrument(self)
        CALLERS_LOOP.set(self.callers_loop)
        is_idle = self._is_idle = trio.Event()
        with self._lock:
            self._token = trio.lowlevel.current_trio_token()
        self._start_jobs()
        await is_idle.wait()

    def _start_jobs(self) -> None:
        # A late wake-up may reach a loop that is ending, when the jobs belong to the next thread.
        while self.is_current and self._submitted:
            job = self._submitted.popleft()
            self._running += 1
            trio.lowlevel.spawn_system_task(self._run_job, job, context=job.context)

    async def _run_job(self, job: Job) -> None:
        await job.run()
        self._running -= 1
        if not self._running:
            with self._lock:
                self._start_jobs()
                if not self._running:
                    self._thread = self._token = None
                    self._is_idle.set()
