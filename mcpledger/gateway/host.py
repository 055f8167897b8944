"""The host behind a gateway: which servers it runs, who confirms calls, and its own two tools.

It does not import the SDK, so that its servers can start while that loads.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, cast

from msgspec import structs

from mcpledger.events.errors import ConfigError, HostError
from mcpledger.events.specs import Verdict
from mcpledger.gates.permissions import Ruling
from mcpledger.gates.planner import Plan, PlannedServer
from mcpledger.gateway.recursion import Identity, with_chain
from mcpledger.host.assembly import Host, HostOptions
from mcpledger.host.calling import Invocation
from mcpledger.host.core import suggestion
from mcpledger.tools.server_requests import ElicitAnswer, ElicitRequest
from mcpledger.tools.values import Tool

_ITSELF = Verdict(
    False,
    "config",
    reason="it names the gateway itself",
    fix="give the real server's command after --, or its entry in a file for --mcp-config",
)
_CLIENT_CONFIRMS = Verdict(
    True, "permission", who="client", reason="no rule concerns it; the client confirms"
)


class GatewayHost(Host):
    def __init__(self, options: HostOptions, identity: Identity, fronted: str | None = None) -> None:
        self.fronted, self.identity = fronted, identity
        self.ask_any_client: Callable[[ElicitRequest], Awaitable[ElicitAnswer] | None] = lambda _request: None

        async def mcpledger_status() -> dict[str, Any]:
            """Show each MCP server behind this gateway: its state, the reason, and how many tools it has."""
            shown = (one for name, one in self.status().items() if not self.is_built_in(name))
            return {"servers": [dataclasses.asdict(one) for one in shown]}

        async def mcpledger_why(name: str) -> dict[str, Any]:
            """Say why a server or a tool behind this gateway is missing or refused, and what mends it."""
            return dataclasses.asdict(self.why(name if name == fronted else self.full_name(name)))

        own: Mapping[str, Any] = {
            "functions": [mcpledger_status, mcpledger_why],
            "elicit": lambda request: self.ask_any_client(request),
            "ask": lambda _request: False,  # Never called. It tells `why` that there is somebody to ask.
        }
        super().__init__(cast(HostOptions, {**options, **own}))

    def is_built_in(self, server: str) -> bool:
        return not self._standings[server].spec.prefix

    def full_name(self, name: str) -> str:
        """A fronted server's tools go by their own names."""
        if self.fronted not in self._standings:
            return name
        for tool in self._registry.known(self.fronted).values():
            if tool.own_name == name:
                return tool.name
        return name if self._registry.find(name) else self._standings[self.fronted].spec.prefix + name

    def may_rewrite(self, tool: Tool) -> bool:
        """Whether a hook can put something else in the place of this tool's result."""
        return any(one.event == "PostToolUse" and one.matches(tool.name) for one in self._handlers())

    def _make_plan(self) -> Plan:
        plan = super()._make_plan()
        if self.fronted is not None:
            plan = self._narrowed(plan, self.fronted)
        servers = {name: self._adapted(name, one, plan) for name, one in plan.servers.items()}
        return dataclasses.replace(plan, servers=servers)

    def _narrowed(self, plan: Plan, fronted: str) -> Plan:
        if not self._is_open:
            if fronted not in plan.servers:
                raise ConfigError(f"no server is named {fronted!r}{suggestion(fronted, plan.servers)}")
            if self.identity.is_named_by(plan.servers[fronted], plan.project):
                raise ConfigError(f"{_ITSELF.reason}; {_ITSELF.fix}", server=fronted)
        servers = {name: one for name, one in plan.servers.items() if name == fronted or not one.spec.prefix}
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

    async def _put_question(self, ruling: Ruling, tool: Tool, invocation: Invocation) -> Verdict:
        asking = ruling.verdict
        if not asking.rule:
            return _CLIENT_CONFIRMS
        try:
            is_allowed = await invocation.notes["confirm"](tool.name, invocation.arguments, asking.reason)
        except HostError as error:
            return structs.replace(asking, reason=f"{asking.reason}, and {error.cause}")
        reason = "asked, and allowed" if is_allowed else "the client's user was asked, and refused it"
        return Verdict(is_allowed, "permission", asking.rule, asking.file, "client", reason)
