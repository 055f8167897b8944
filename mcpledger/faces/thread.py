"""The thread in which a host's Trio loop runs, and the jobs that other threads give it."""

import contextvars
import os
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

import trio

from mcpledger.actors.embedder import CALLERS_LOOP, CallersLoop
from mcpledger.events.errors import ServerUnavailable

Work = Callable[[], Awaitable[Any]]
Delivery = Callable[[Any, BaseException | None], None]  # A result, or else an error. It must not raise.


class Job:
    """Work that has a task to itself while it runs, with the context variables of whoever made it."""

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


class Standby:
    """A task that has done its job waits here for another. Making a task would double a lone call's cost."""

    def __init__(self) -> None:
        self.task: trio.lowlevel.Task | None = None
        self.job: Job | None = None
        self._bell, self._ear = socket.socketpair()

    def hand(self, task: trio.lowlevel.Task, job: Job) -> None:
        try:
            task.context, self.job = job.context, job
        finally:
            self._bell.send(b"!")

    async def next_job(self) -> Job:
        task = trio.lowlevel.current_task()
        task.context = contextvars.Context()  # Lets go of the last caller's variables.
        self.task = task
        while True:
            await trio.lowlevel.wait_readable(self._ear)
            self._ear.recv(1)
            # With no lock: a signal handler that waits for a job of its own may be holding it.
            if (job := self.job) is not None:
                self.task, self.job = None, None
                return job

    def close(self) -> None:
        self._bell.close()
        self._ear.close()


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
        self._standby: Standby | None = None
        self.after_each_turn: Callable[[], None] = lambda: None

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def submit(self, job: Job) -> None:
        if not self.is_forked:
            with self._lock:
                standby = self._standby
                if standby is not None and standby.job is None and (task := standby.task) is not None:
                    standby.hand(task, job)
                    return
        self.enqueue(job)
        self._is_woken = False  # This may be a signal handler, in the middle of another wake-up.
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
                self._thread = threading.Thread(target=self._run_loop, name="mcpledger", daemon=True)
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

    def _run_loop(self) -> None:
        with closing(Standby()) as standby:
            trio.run(self._main, standby)

    async def _main(self, standby: Standby) -> None:
        trio.lowlevel.add_instrument(self)
        CALLERS_LOOP.set(self.callers_loop)
        idle = self._idle = trio.Event()
        with self._lock:
            self._token, self._standby = trio.lowlevel.current_trio_token(), standby
        self._admit()
        await idle.wait()

    def _admit(self) -> None:
        self._is_woken = False
        # A late wake-up may reach a loop that is ending, whose successor has the jobs.
        while self._waiting and self.is_current:
            job = self._waiting.popleft()
            self._running += 1
            trio.lowlevel.spawn_system_task(self._work, job, name="job", context=job.context)

    async def _work(self, job: Job) -> None:
        token, standby = self._token, self._standby
        assert token is not None and standby is not None
        while True:
            await job.run(token)
            self._running -= 1
            if (not self._running and self._ends(standby)) or standby.task is not None:
                return
            del job  # It holds its arguments and its result.
            job = await standby.next_job()
            self._running += 1

    def _ends(self, standby: Standby) -> bool:
        with self._lock:
            self._admit()
            if self._running or standby.job is not None:
                return False
            self._idle.set()
            self._thread = self._token = self._standby = None
            return True
