"""A host in its thread, from opening to closing, and the members that are alike in both faces."""

import atexit
import functools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import trio

from mcpledger.host.call import require_plain
from mcpledger.host.host import Host, open_host
from mcpledger.host.options import HostOptions
from mcpledger.loops.jobs import Delivery, Job
from mcpledger.loops.no_loop import Waiter
from mcpledger.loops.thread import HostThread
from mcpledger.toolbox.toolbox import Toolbox

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")
Outer = TypeVar("Outer")
Held = TypeVar("Held", covariant=True)  # A method of `Host` may come from any of its bases.

_EXIT_WAIT_S = 30


class HostLifetime:
    """The job that keeps a host open until it is cancelled.

    `on_open` gets the host, or why it did not open. `close` gives a future of its servers' end.
    """

    def __init__(self, thread: HostThread, options: HostOptions, on_open: Delivery) -> None:
        self.job = Job(self._live, self._end)
        self._ending: futures.Future[None] = futures.Future()
        self._thread, self._options, self._on_open = thread, options, on_open
        self._was_open = False

    async def _live(self) -> None:
        atexit.register(self._close_at_exit)
        async with open_host(**self._options) as host:
            self._was_open = True
            self._on_open(host, None)
            await trio.sleep_forever()

    def _end(self, _result: None, error: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        if not self._was_open:
            self._on_open(None, error)
        if self._was_open and error is not None:
            self._ending.set_exception(error)
        else:
            self._ending.set_result(None)

    def close(self) -> "futures.Future[None]":
        """In a forked child there is no thread to wait for, and the servers are the parent's."""
        if not self._thread.is_forked:
            self.job.cancel()
        elif not self._ending.done():
            self._ending.set_result(None)
        return self._ending

    def close_and_wait(self, timeout: float | None = None) -> None:
        """Ctrl-C takes effect once the servers have ended."""
        interruption = None
        while True:
            try:
                failure = self.close().exception(timeout)
                break
            except KeyboardInterrupt as error:
                interruption = error
        if raised := interruption or failure:
            raise raised

    def _close_at_exit(self) -> None:
        """The program ends inside the `with` block: in a daemon thread, or with its loop stopped."""
        with suppress(KeyboardInterrupt, TimeoutError):
            self.close_and_wait(_EXIT_WAIT_S)


class Relay(Generic[T]):
    """One of the host's iterators, advanced a job at a time. It keeps the thread alive until `close`."""

    def __init__(self, thread: HostThread, source: AsyncIterator[T], fetched: deque[T]) -> None:
        self._source, self._fetched, self._turn = source, fetched, trio.Lock()
        holding = Job(self._hold, lambda _result, _error: None)
        self.close = holding.cancel
        thread.submit(holding)

    async def fetch(self) -> bool:
        """False at the end. The item waits in `fetched`, so a reader that is cancelled now loses nothing."""
        async with self._turn:
            if not self._fetched:
                async for item in self._source:
                    self._fetched.append(item)
                    return True
        return bool(self._fetched)

    def claim(self) -> list[T]:
        """The item, unless another reader was quicker."""
        try:
            return [self._fetched.popleft()]
        except IndexError:
            return []

    async def _hold(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                async with self._turn:
                    if isinstance(self._source, AsyncGenerator):
                        await self._source.aclose()


def reroute_progress(options: dict[str, Any], soon: Callable[..., None]) -> None:
    """Makes a call's `progress` callback run where its caller is."""
    if report := options.get("progress"):
        require_plain(report)

        def report_quietly(progress: object) -> None:
            with suppress(Exception):  # As on Trio, a broken progress bar does not cost the call.
                report(progress)

        options["progress"] = functools.partial(soon, report_quietly)


class Wrapper(Generic[Held]):
    """Stands for an object that lives in the host's thread."""

    def __init__(self, inner: Held, thread: HostThread) -> None:
        self._inner, self._thread = inner, thread


def immediate(method: Callable[Concatenate[Inner, P], T]) -> Callable[Concatenate[Wrapper[Inner], P], T]:
    """A method that never waits. It still runs on the host's loop, where no state is ever half changed."""

    @functools.wraps(method)
    def crossing(face: Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        async def work() -> T:
            return method(face._inner, *args, **kwargs)

        if face._thread.is_current:
            return method(face._inner, *args, **kwargs)
        return Waiter(face._thread).run(work)

    return crossing


def faced(
    method: Callable[Concatenate[Inner, P], T], make_face: Callable[[T, HostThread], Outer]
) -> Callable[Concatenate[Wrapper[Inner], P], Outer]:
    """As `immediate`, for a method whose result needs a face too."""

    @functools.wraps(method)
    def crossing(face: Wrapper[Inner], /, *args: P.args, **kwargs: P.kwargs) -> Outer:
        return make_face(immediate(method)(face, *args, **kwargs), face._thread)

    return crossing


class HostWrapper(Wrapper[Host]):
    def __init__(self, inner: Host, thread: HostThread) -> None:
        super().__init__(inner, thread)
        self._unclaimed: deque[Any] = deque()  # Channel messages whose reader was cancelled as they crossed.

    @property
    def run(self) -> str:
        """The name of this opening of the host in the log."""
        return self._inner.run

    @property
    def log_path(self) -> Path:
        return self._inner.log_path

    status = immediate(Host.status)
    why = immediate(Host.why)
    tools = immediate(Host.tools)
    resources = immediate(Host.resources)
    resource_templates = immediate(Host.resource_templates)
    prompts = immediate(Host.prompts)


class ToolboxWrapper(Wrapper[Toolbox]):
    definitions = immediate(Toolbox.definitions)
    instructions = immediate(Toolbox.instructions)
    withheld = immediate(Toolbox.withheld)
    notices = immediate(Toolbox.notices)
    tasks = immediate(Toolbox.tasks)
    cancel = immediate(Toolbox.cancel)
