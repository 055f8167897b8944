"""Work for a host's thread, and the tasks that wait there for it."""

import contextvars
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

Work = Callable[[], Awaitable[Any]]
Delivery = Callable[[Any, BaseException | None], None]  # A result, or else an error. It must not raise.


class Job:
    """Work that has a task to itself while it runs, with the context variables of whoever made it."""

    __slots__ = ("_deliver", "_is_cancelled", "_scope", "_token", "_work", "context")

    def __init__(self, work: Work, deliver: Delivery) -> None:
        self.context = contextvars.copy_context()
        self._work, self._deliver = work, deliver
        self._scope: trio.CancelScope | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """From any thread, at any time. A cancelled job delivers None."""
        self._is_cancelled = True
        if self._token is not None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._cancel_scope)

    async def run(self, token: trio.lowlevel.TrioToken, scope: trio.CancelScope) -> None:
        """`scope` is its task's, and serves further jobs unless this one is cancelled."""
        self._scope, self._token, result = scope, token, None
        if self._is_cancelled:
            scope.cancel()
        try:
            try:
                result = await self._work()
            except* trio.Cancelled:
                if not scope.cancel_called:
                    raise
        except BaseException as error:
            self._deliver(None, error)
        else:
            self._deliver(result, None)
        self._scope = None

    def _cancel_scope(self) -> None:
        if self._scope is not None:
            self._scope.cancel()


class Standby:
    """Tasks that have done a job wait here for another, since making one costs a good part of a call."""

    def __init__(self) -> None:
        self.task: trio.lowlevel.Task | None = None
        self.job: Job | None = None
        # These wait behind `task`, each with a place for its job. Only their own thread can wake them.
        self.spares: list[tuple[trio.lowlevel.Task, list[Job]]] = []
        self._bell, self._ear = socket.socketpair()

    def hand(self, task: trio.lowlevel.Task, job: Job) -> None:
        try:
            task.context, self.job = job.context, job
        finally:
            self._bell.send(b"!")

    def call_up(self, job: Job) -> None:
        task, jobs = self.spares.pop()
        task.context = job.context
        jobs.append(job)
        trio.lowlevel.reschedule(task)

    async def wait_as_spare(self) -> Job:
        jobs: list[Job] = []
        self.spares.append((_emptied_task(), jobs))
        # It is cancelled only as its loop ends.
        await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.SUCCEEDED)
        return jobs[0]

    async def wait_at_the_bell(self) -> Job:
        self.task = _emptied_task()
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


def _emptied_task() -> trio.lowlevel.Task:
    """The current one, without its last caller's context variables."""
    task = trio.lowlevel.current_task()
    task.context = contextvars.Context()
    return task
