"""The real host, with played servers in place of real ones. It starts no process and opens no socket."""

import itertools
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, cast

from msgspec.structs import asdict, replace

from mcpledger.actors.endpoint import Endpoint
from mcpledger.actors.transports.base import Credentials, Transport, Wiring
from mcpledger.config.locations import Locations
from mcpledger.events import inputs
from mcpledger.events.limits import Limits
from mcpledger.events.names import server_prefixes
from mcpledger.events.specs import ServerSpec, Wire
from mcpledger.host.assembly import AnyHost, Host, opened
from mcpledger.host.options import HostOptions
from mcpledger.replay.standin.peer import Peer
from mcpledger.replay.standin.transport import PlayedCredentials, PlayedTransport, TrioAgenda
from mcpledger.store.clock import RunClock


class PlayedHost(Host):
    def __init__(
        self,
        options: HostOptions,
        peers: Mapping[str, Peer],
        entries: Mapping[str, inputs.Configure],
        epoch_ms: int,
    ) -> None:
        # The plan gets harmless entries, so that permission rules and `disable` work. `_post` swaps them.
        stubs = {name: {"command": "played", "args": [str(number)]} for number, name in enumerate(entries)}
        rules = [prefix.removesuffix("__") for prefix in server_prefixes(entries).values()]
        allowed = {} if options.get("ask") else {"allow": rules}
        super().__init__(cast(HostOptions, {**allowed, **options, "servers": stubs}))
        self._peers, self._entries = peers, entries
        self._agenda = TrioAgenda()
        self._epoch_ms = epoch_ms  # The wall clock when the agenda's was 0.
        self._line_numbers = itertools.count(1)

    async def _start(self) -> None:
        self._nursery.start_soon(self._agenda.run)
        await super()._start()

    async def _watch(self) -> None:
        """No other process shares this host's files."""

    def _make_clock(self) -> RunClock:
        return RunClock(lambda: (self._epoch_ms + self._agenda.time()) / 1000)

    def _post(self, server: str, given: inputs.Input, payload: Any = None) -> None:
        if isinstance(given, inputs.Configure):
            entry, payload = self._entries[server], Endpoint()
            for listing in entry.memory.listings.values():
                for digest in listing.pages:
                    self._journal.keep_page(self._peers[server].page(digest))
            is_disabled = given.blocked == "disabled"
            given = replace(entry, blocked=given.blocked, verdict=given.verdict) if is_disabled else entry
        super()._post(server, given, payload)

    def _credentials(self, server: str, spec: ServerSpec, endpoint: Endpoint) -> Credentials:
        return PlayedCredentials(self._peers[server])

    def _transport(self, wire: Wire, wiring: Wiring) -> Transport:
        return PlayedTransport(
            wire, wiring, self._peers[wiring.server], self._agenda, next(self._line_numbers)
        )


def with_limits(options: HostOptions, recorded: Limits) -> HostOptions:
    return {**options, "limits": asdict(recorded) | dict(options.get("limits", {}))}


@asynccontextmanager
async def in_scratch(make: Callable[[HostOptions], AnyHost], options: HostOptions) -> AsyncIterator[AnyHost]:
    """Opens a host that reads nobody's configuration, and leaves nothing behind but a `log` that is named."""
    with tempfile.TemporaryDirectory(prefix="mcpledger-played-") as name:
        folder = Path(name)
        places = Locations(
            state=folder, managed=folder / "managed", user_dir=folder, user_file=folder / "user.json"
        )
        async with opened(make({**options, "locations": places})) as host:
            yield host
