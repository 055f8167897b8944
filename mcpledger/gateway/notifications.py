"""Notifies legacy and stateless clients that a list or a resource has changed."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import trio
from mcp import MCPError, types
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared import subscriptions
from mcp.shared.subscriptions import ResourceUpdated, ServerEvent

from mcpledger.events.errors import HostError
from mcpledger.events.kinds import traffic
from mcpledger.events.names import is_within
from mcpledger.events.records import Record
from mcpledger.events.specs import ListKind
from mcpledger.gateway.catalogue import Catalogue
from mcpledger.gateway.exchange import Context, Result, session_of
from mcpledger.gateway.host import GatewayHost

_GATHER_S = 0.05  # Servers that connect together cause one notification.
_CHANGED: dict[ListKind, ServerEvent] = {
    "tools": subscriptions.ToolsListChanged(),
    "prompts": subscriptions.PromptsListChanged(),
    "resources": subscriptions.ResourcesListChanged(),
    "templates": subscriptions.ResourcesListChanged(),
}


class Notifications:
    """Watches the host's log for changes, and tracks the resources that clients subscribe to."""

    def __init__(self, host: GatewayHost, catalogue: Catalogue) -> None:
        self._host, self._catalogue = host.components, catalogue
        self._bus = InMemorySubscriptionBus()
        self._listen = ListenHandler(self._bus)
        self._watchers: Counter[str] = Counter()  # By the URI that clients use.
        self._watched: dict[str, tuple[str, str]] = {}  # That URI's server, and the server's URI.
        self._sessions: dict[str, set[str]] = {}
        self._updated: set[tuple[str, str]] = set()
        self._has_changes = trio.Event()
        self._seen_version = -1

    async def run(self) -> None:
        self._host.runtime.journal.observers.append(self._on_record)
        await self._catalogue.settle()
        announced = {kind: self._catalogue.version(kind) for kind in _CHANGED}
        while True:
            await self._has_changes.wait()
            await trio.sleep(_GATHER_S)
            self._has_changes, updated, self._updated = trio.Event(), self._updated, set()
            now = {kind: self._catalogue.version(kind) for kind in _CHANGED}
            events = [event for kind, event in _CHANGED.items() if now[kind] != announced[kind]]
            events += (
                ResourceUpdated(uri)
                for uri, (server, own) in self._watched.items()
                if any(source == server and is_within(changed, own) for source, changed in updated)
            )
            announced = now
            for event in dict.fromkeys(events):
                await self._bus.publish(event)

    async def listen(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        async with self._watching() as watched:
            for uri in params.notifications.resource_subscriptions or ():
                with suppress(MCPError):  # A resource that does not exist never changes.
                    await self._watch(context, uri, watched)
            return await self._listen(context, params)

    async def serve_session(self, context: Context, _params: object) -> None:
        """Send notifications to a legacy session until the session ends and cancels this."""
        session = session_of(context)
        if session in self._sessions:
            return
        unsent: dict[ServerEvent, None] = {}
        wake, woken = trio.open_memory_channel[ServerEvent](math.inf)

        def offer(event: ServerEvent) -> None:
            if event not in unsent and (not isinstance(event, ResourceUpdated) or event.uri in watched):
                unsent[event] = None
                wake.send_nowait(event)

        async with self._watching() as watched:
            self._sessions[session] = watched
            stop = self._bus.subscribe(offer)
            try:
                async for event in woken:
                    del unsent[event]
                    await context.session.send_notification(subscriptions.event_to_notification(event, {}))
            finally:
                stop()
                del self._sessions[session]

    async def subscribe(self, context: Context, params: types.SubscribeRequestParams) -> Result:
        await self._watch(context, params.uri, self._watched_by(context))
        return {}

    async def unsubscribe(self, context: Context, params: types.UnsubscribeRequestParams) -> Result:
        await self._release([params.uri], self._watched_by(context))
        return {}

    def _watched_by(self, context: Context) -> set[str]:
        if session_of(context) not in self._sessions:
            raise MCPError(types.INVALID_REQUEST, "notifications/initialized must come first")
        return self._sessions[session_of(context)]

    @asynccontextmanager
    async def _watching(self) -> AsyncIterator[set[str]]:
        watched: set[str] = set()
        try:
            yield watched
        finally:
            with trio.CancelScope(shield=True):
                await self._release(list(watched), watched)

    async def _watch(self, context: Context, uri: str, watched: set[str]) -> None:
        await self._catalogue.settle()
        if uri not in watched:
            target = self._watched.get(uri) or self._catalogue.locate(context, uri)
            if denial := self._host.authorizer.denies_server(target[0]):
                raise MCPError(types.INVALID_PARAMS, f"{target[0]}: {denial.reason}")
            self._watched[uri] = target
            watched.add(uri)
            self._watchers[uri] += 1
            with suppress(HostError):
                await self._host.resources.subscribe(*target, wanted=True)

    async def _release(self, uris: Iterable[str], watched: set[str]) -> None:
        for uri in watched.intersection(uris):
            watched.discard(uri)
            self._watchers[uri] -= 1
            if not self._watchers[uri]:
                del self._watchers[uri]
                if (target := self._watched.pop(uri)) not in self._watched.values():
                    with suppress(HostError):
                        await self._host.resources.subscribe(*target, wanted=False)

    def _on_record(self, record: Record) -> None:
        for event in record.events:
            if type(event) is traffic.ResourceUpdated:
                self._updated.add((record.server, self._host.runtime.redactor.restore(event.uri)))
        if self._updated or self._seen_version != self._host.runtime.journal.view.version:
            self._seen_version = self._host.runtime.journal.view.version
            self._has_changes.set()
