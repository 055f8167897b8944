"""The thread in which a host's Trio loop runs."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing

import trio

from mcpledger.actors.embedder import CALLERS_LOOP, CallersLoop
from mcpledger.events.errors import ServerUnavailable
from mcpledger.loops.jobs import Job, Standby

_SPARES_MAX = 64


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
            if self._standby is not None and self._standby.spares:
                self._standby.call_up(job)
            else:
                trio.lowlevel.spawn_system_task(self._work, job, name="job", context=job.context)

    async def _work(self, job: Job) -> None:
        token, standby = self._token, self._standby
        assert token is not None and standby is not None
        with trio.CancelScope() as scope:
            while True:
                await job.run(token, scope)
                self._running -= 1
                has_ended = not self._running and self._ends(standby)
                if has_ended or scope.cancel_called or len(standby.spares) >= _SPARES_MAX:
                    return
                del job  # It holds its arguments and its result.
                if standby.task is None:
                    job = await standby.wait_at_the_bell()
                    self._running += 1
                else:
                    job = await standby.wait_as_spare()  # `_admit` counts it.

    def _ends(self, standby: Standby) -> bool:
        with self._lock:
            self._admit()
            if self._running or standby.job is not None:
                return False
            self._idle.set()
            self._thread = self._token = self._standby = None
            return True
