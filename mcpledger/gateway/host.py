"""The host behind a gateway: which servers it runs, who confirms calls, and its own two tools.

It does not import the SDK, so that its servers can start while that loads.
"""

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import trio
from msgspec import structs

from mcpledger.actors.services import ServerRequest
from mcpledger.events.errors import ConfigError
from mcpledger.events.names import suggestion
from mcpledger.events.specs import Verdict
from mcpledger.gates.planner import Plan, PlannedServer
from mcpledger.gateway.recursion import Identity, with_chain
from mcpledger.host.components import Components, open_components
from mcpledger.host.environment import Environment
from mcpledger.host.options import HostConfig, HostOptions
from mcpledger.tools.server_requests import ElicitAnswer, ElicitRequest
from mcpledger.tools.values import statuses

_ITSELF = Verdict(
    False,
    "config",
    reason="it names the gateway itself",
    fix="give the real server's command after --, or its entry in a file for --mcp-config",
)


class GatewayHost(Environment):
    """The environment of a gateway's host, and the components of that host once `open` has opened it."""

    components: Components

    def __init__(
        self,
        identity: Identity,
        fronted: str | None = None,
        *,
        passes_roots: bool = False,
        defers: bool = False,
    ) -> None:
        self.defers = defers  # Tools are behind a search.
        self.offers = ("roots",) if passes_roots else ()
        self.ask_roots: Callable[[ServerRequest], Awaitable[dict[str, Any]]]
        self.has_gateway = trio.Event()  # It has set `ask_roots`.
        self.fronted, self.identity = fronted, identity
        self.ask_any_client: Callable[[ElicitRequest], Awaitable[ElicitAnswer] | None] = lambda _request: None

    @asynccontextmanager
    async def open(self, options: HostOptions) -> AsyncIterator[Components]:
        own: HostOptions = {
            "functions": [self.mcpledger_status, self.mcpledger_why],
            "elicit": lambda request: self.ask_any_client(request),
            "ask": lambda _request: False,  # Never called. It tells `why` that there is somebody to ask.
        }
        async with open_components(HostConfig.parse(options | own), self) as self.components:
            yield self.components

    async def answer(self, request: ServerRequest) -> dict[str, Any]:
        await self.has_gateway.wait()
        return await self.ask_roots(request)

    async def mcpledger_status(self) -> dict[str, Any]:
        """Show each MCP server behind this gateway: its state, the reason, and how many tools it has."""
        servers = self.components.runtime.servers
        shown = (status for name, status in statuses(servers).items() if servers[name].spec.prefix)
        return {"servers": [dataclasses.asdict(status) for status in shown]}

    async def mcpledger_why(self, name: str) -> dict[str, Any]:
        """Say why a server or a tool behind this gateway is missing or refused, and how to fix that."""
        subject = name if name == self.fronted else self.full_name(name)
        return dataclasses.asdict(self.components.authorizer.why(subject))

    def full_name(self, name: str) -> str:
        """Return the host's name for a tool that the client knows by the fronted server's own name."""
        view, servers = self.components.view, self.components.runtime.servers
        if self.fronted not in servers:
            return name
        for tool in view.known(self.fronted).values():
            if tool.own_name == name:
                return tool.name
        return name if view.find(name) else servers[self.fronted].spec.prefix + name

    def adapt_plan(self, plan: Plan, *, is_first: bool) -> Plan:
        if self.fronted is not None:
            plan = self._narrowed(plan, self.fronted, is_first)
        servers = {name: self._adapted(name, server, plan) for name, server in plan.servers.items()}
        return dataclasses.replace(plan, servers=servers)

    def _narrowed(self, plan: Plan, fronted: str, is_first: bool) -> Plan:
        if is_first:
            if fronted not in plan.servers:
                raise ConfigError(f"no server is named {fronted!r}{suggestion(fronted, plan.servers)}")
            if self.identity.is_named_by(plan.servers[fronted], plan.project):
                raise ConfigError(f"{_ITSELF.reason}; {_ITSELF.fix}", server=fronted)
        servers = {
            name: server for name, server in plan.servers.items() if name == fronted or not server.spec.prefix
        }
        notes = [(server, note) for server, note in plan.notes if not server or server in servers]
        return dataclasses.replace(plan, servers=servers, notes=notes)

    def _adapted(self, name: str, server: PlannedServer, plan: Plan) -> PlannedServer:
        if self.identity.is_named_by(server, plan.project):
            # With no entry left to judge, no later approval can start it.
            return dataclasses.replace(server, blocked="invalid", verdict=_ITSELF, resolved=None)
        entry = server.resolved and server.resolved.source.raw
        if server.endpoint.command and isinstance(entry, Mapping) and "restart" not in entry:
            # A client can only restart the whole gateway, and cannot tell that it should.
            server = dataclasses.replace(server, spec=structs.replace(server.spec, restart=True))
        return with_chain(name, server, plan.project)
