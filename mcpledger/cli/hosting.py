"""Runs a command's work on a host, and ends every server however the command ends."""

import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
import typer

from mcpledger.cli import output
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.host.assembly import Host, HostOptions, open_host

T = TypeVar("T")
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def project_options(
    log: str | None,
    mcp_config: list[str] | None = None,
    strict: bool = False,
    trust_project: bool = False,
    settings: list[str] | None = None,
) -> HostOptions:
    return HostOptions(
        project=".",
        log=log,
        mcp_config=mcp_config or [],
        strict_mcp_config=strict,
        trust_project=trust_project,
        settings=settings or [],
    )


def on_host(options: HostOptions, work: Callable[[Host], Awaitable[T]]) -> T:
    async def hosted() -> T:
        async with open_host(**options) as host:
            for server, note in host._plan.notes:
                if isinstance(note, ConfigWarning):
                    output.warn(f"{server}: {note.describe()}" if server else note.describe())
            return await work(host)

    return until_signalled(hosted)


def until_signalled(work: Callable[[], Awaitable[T]]) -> T:
    """A signal cancels the work, and further ones cannot interrupt its clean-up."""
    results: list[T] = []
    failures: list[BaseException] = []

    async def watch(scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(*_ENDING_SIGNALS) as signals:
            task_status.started()
            async for number in signals:
                failures.append(typer.Exit(128 + number))
                scope.cancel()

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                await nursery.start(watch, scope)
                try:
                    results.append(await work())
                except (Exception, SystemExit) as error:
                    failures.append(error)  # Raised outside, where no nursery wraps it.
            nursery.cancel_scope.cancel()

    trio.run(main)
    if failures:
        raise failures[0]
    return results[0]
