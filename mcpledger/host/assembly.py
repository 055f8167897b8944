"""Puts the parts of a host together, and opens one."""

import itertools
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Literal, TypeVar, Unpack

import trio

from mcpledger.events.errors import ConfigError
from mcpledger.host.bridging import Bridging
from mcpledger.host.channels import Channels
from mcpledger.host.core import Core, suggestion
from mcpledger.host.leftovers import Leftovers
from mcpledger.host.offering import Offering
from mcpledger.host.options import HostOptions as HostOptions
from mcpledger.host.options import checked
from mcpledger.host.signin import SignIn
from mcpledger.host.upkeep import Upkeep
from mcpledger.toolbox.formats import FORMATS
from mcpledger.toolbox.toolbox import Toolbox

AnyHost = TypeVar("AnyHost", bound=Core)


class Host(Upkeep, Channels, Offering, SignIn, Bridging, Leftovers):
    """A running host. `open_host` makes one, and any task may use it."""

    def __init__(self, options: HostOptions) -> None:
        super().__init__(checked(options))
        self._toolbox_numbers = itertools.count(1)

    def toolbox(
        self,
        format: Literal["anthropic", "openai"] = "anthropic",
        *,
        search: bool | None = None,
        context_tokens: int = 200_000,
    ) -> Toolbox:
        """The tools for one conversation, in a model API's format. `search` overrides ENABLE_TOOL_SEARCH."""
        if format not in FORMATS:
            raise ConfigError(f'the format must be "anthropic" or "openai", not {format!r}')
        return Toolbox(self, next(self._toolbox_numbers), FORMATS[format], search, context_tokens)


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
