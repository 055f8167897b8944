"""Runs a command's work on a host, and ends every server however the command ends."""

import logging
import shlex
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
import typer

from mcpledger.actors.platforms import ENDING_SIGNALS
from mcpledger.cli import output
from mcpledger.cli.projects import print_warnings
from mcpledger.host.assembly import Host, opened
from mcpledger.host.options import HostOptions

T = TypeVar("T")


def on_host(
    options: HostOptions, work: Callable[[Any], Awaitable[T]], make: Callable[[HostOptions], Host] = Host
) -> T:
    """`work` is given the host that `make` makes."""

    async def hosted() -> T:
        async with opened(make(options)) as host:
            print_warnings(host._plan.notes)
            if left := await host._found_at_start():
                names = ", ".join(sorted({one.server for one in left}))
                where = f" --log {shlex.quote(str(options['log']))}" if options.get("log") else ""
                output.warn(
                    f"a killed host left {names} running; to end that: mcpledger leftovers --end{where}"
                )
            try:
                return await work(host)
            finally:
                for line in host._drift_warnings():
                    output.warn(line)

    return until_signalled(hosted)


def until_signalled(work: Callable[[], Awaitable[T]]) -> T:
    """A signal cancels the work, and further ones cannot interrupt its clean-up."""
    logging.getLogger("mcpledger.config").disabled = True  # Commands print these warnings themselves.
    results: list[T] = []
    failures: list[BaseException] = []

    async def watch(scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(*ENDING_SIGNALS) as signals:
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
