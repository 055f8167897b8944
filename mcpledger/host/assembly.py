"""Puts the parts of a host together, and opens one."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeVar, Unpack

import trio

from mcpledger.host.agent import Agent, AgentOptions
from mcpledger.host.answering import Answering, AnsweringOptions
from mcpledger.host.bridging import Bridging
from mcpledger.host.core import Core, CoreOptions, suggestion
from mcpledger.host.leftovers import Leftovers
from mcpledger.host.signin import SignIn, SignInOptions
from mcpledger.host.upkeep import Upkeep, UpkeepOptions

AnyHost = TypeVar("AnyHost", bound=Core)


class HostOptions(CoreOptions, AnsweringOptions, AgentOptions, SignInOptions, UpkeepOptions, total=False):
    """The keyword arguments of `open_host`."""


class Host(Upkeep, Agent, Answering, SignIn, Bridging, Leftovers):
    """A running host. `open_host` makes one, and any task may use it."""


def open_host(**options: Unpack[HostOptions]) -> AbstractAsyncContextManager[Host]:
    """Open a host for the length of an `async with` block. Its servers connect in the background."""
    check_names(options)
    return opened(Host(options))


def check_names(options: Mapping[str, object]) -> None:
    known = HostOptions.__optional_keys__
    for name in options.keys() - known:
        raise TypeError(f"open_host() got an unexpected keyword argument {name!r}{suggestion(name, known)}")


@asynccontextmanager
async def opened(host: AnyHost) -> AsyncIterator[AnyHost]:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("open_host needs Trio; use mcpledger.aio.open_host or mcpledger.sync.open_host")
    await host._open()
    try:
        yield host
    finally:
        await host._close()
