"""Resources, prompts and the completion of their arguments."""

import math
from collections.abc import Mapping
from typing import Any

import trio

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.actors.codec.listings import definition_of
from mcpledger.actors.machine.diagnosis import METHOD_NOT_FOUND
from mcpledger.actors.machine.transitions import CONNECTING
from mcpledger.events import errors, inputs
from mcpledger.events.names import renamed_tools
from mcpledger.events.specs import ListKind, Verdict
from mcpledger.host.calling import Invocation, Request
from mcpledger.host.core import suggestion
from mcpledger.host.gating import Gating
from mcpledger.store.views import OFFERING_STATES, known_items
from mcpledger.tools.content import Prompt, PromptResult, Resource, ResourceResult


class Browsing(Gating):
    def resources(self) -> list[Resource]:
        """Every resource that a server lists now, by server."""
        return self._resources("resources", "uri")

    def resource_templates(self) -> list[Resource]:
        """The patterns of URIs that can be read though no list has them."""
        return self._resources("templates", "uriTemplate")

    async def read_resource(self, server: str, uri: str, *, timeout: float | None = None) -> ResourceResult:
        """Read a resource, listed or not."""
        return await self._read(server, Invocation(uri, {}, timeout), Verdict())

    async def subscribe(self, server: str, uri: str) -> None:
        """Have `resource-updated` events for this URI, across reconnections, until `unsubscribe`."""
        await self._set_subscription(server, uri, wanted=True)

    async def unsubscribe(self, server: str, uri: str) -> None:
        await self._set_subscription(server, uri, wanted=False)

    def prompts(self) -> list[Prompt]:
        """Every prompt that a server lists now, by server."""
        return [prompt for server in self._offering() for prompt in self._prompts_of(server)]

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None, *, timeout: float | None = None
    ) -> PromptResult:
        """Fill in a prompt, named as `prompts` names it."""
        return await self._get_prompt(Invocation(name, arguments or {}, timeout))

    async def complete(
        self,
        target: Prompt | Resource | str,
        argument: str,
        value: str = "",
        *,
        given: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Suggestions for an argument of a template or a prompt. `given` holds those already chosen."""
        if isinstance(target, str):
            target = await self._find_prompt(target, timeout)
        values: list[str] = (await self._complete(target, argument, value, given, timeout))["values"]
        return values

    async def _complete(
        self,
        target: Prompt | Resource,
        argument: str,
        value: str,
        given: Mapping[str, str] | None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """The protocol's `completion` object, whose `values` are strings."""
        server = self._server_named(target.server)
        await self._bring_up([server], timeout)
        standing = self._standings.get(server)
        # Revision 2024-11-05 has completion, but no capability that declares it.
        is_declarable = standing and standing.state == "connected" and standing.revision != "2024-11-05"
        if standing and is_declarable and "completions" not in standing.capabilities:
            return {"values": []}
        if isinstance(target, Prompt):
            reference = {"type": "ref/prompt", "name": target.own_name}
        else:
            reference = {"type": "ref/resource", "uri": target.uri}
        params: dict[str, Any] = {"ref": reference, "argument": {"name": argument, "value": value}}
        if given:
            params["context"] = {"arguments": dict(given)}
        invocation = Invocation("", {}, timeout)
        try:
            result = await self._request(Request(server, "completion/complete", "", params, invocation))
        except errors.ServerError as error:
            if error.code == METHOD_NOT_FOUND:
                return {"values": []}
            raise
        found = object_at(result, "completion")
        values = found["values"] if isinstance(found.get("values"), list) else []
        return found | {"values": [one for one in values if isinstance(one, str)]}

    async def _read(self, server: str, invocation: Invocation, verdict: Verdict) -> ResourceResult:
        """The invocation's name is the URI."""
        uri, server = invocation.name, self._server_named(server)
        return ResourceResult(
            await self._request(Request(server, "resources/read", uri, {"uri": uri}, invocation, verdict))
        )

    async def _get_prompt(self, invocation: Invocation) -> PromptResult:
        prompt = await self._find_prompt(invocation.name, invocation.timeout)
        params = {"name": prompt.own_name, "arguments": dict(invocation.arguments)}
        return PromptResult(
            await self._request(Request(prompt.server, "prompts/get", prompt.own_name, params, invocation))
        )

    async def _find_prompt(self, name: str, timeout: float | None = None) -> Prompt:
        def find() -> Prompt | None:
            known = (prompt for server in self._prompters(name) for prompt in self._prompts_of(server))
            return next((prompt for prompt in known if prompt.name == name), None)

        if find() is None:
            await self._bring_up(self._prompters(name), timeout)
        if prompt := find():
            return prompt
        server = "".join(self._prompters(name)[:1])
        if server and (standing := self._standings[server]).state != "connected":
            cause = f"{standing.state}: {standing.reason}" if standing.reason else standing.state
            raise errors.ServerUnavailable(cause + self._advice(server, Verdict()), server=server)
        near = suggestion(name, (prompt.name for prompt in self.prompts()))
        raise errors.UnknownTool(f"no prompt is named {name!r}{near}", server=server)

    def _prompters(self, name: str) -> list[str]:
        return [server for server in self._registry.owners(name) if self._standings[server].spec.prefix]

    async def _bring_up(self, servers: list[str], timeout: float | None = None) -> None:
        """Start those that are idle, and wait for all that are connecting."""
        if any(self._standings[server].state in ("idle", "failed", *CONNECTING) for server in servers):
            with trio.move_on_after(math.inf if timeout is None else max(timeout, 0)):
                await self._await_listings(servers)

    async def _set_subscription(self, server: str, uri: str, *, wanted: bool) -> None:
        self._post(self._server_named(server), inputs.Subscribe(self._redactor.redact(uri), wanted))
        await self._supervisor.settle([server])

    def _offering(self) -> list[str]:
        self._refresh_lists()
        return sorted(name for name, one in self._standings.items() if one.state in OFFERING_STATES)

    def _listed(self, server: str, kind: ListKind) -> list[dict[str, Any]]:
        items = known_items(self._standings[server], kind, self._journal.page)
        return [definition_of(item, self._redactor.restore) for item in items.values()]

    def _resources(self, kind: ListKind, key: str) -> list[Resource]:
        return [
            Resource._of(server, definition, key)
            for server in self._offering()
            for definition in self._listed(server, kind)
        ]

    def _prompts_of(self, server: str) -> list[Prompt]:
        listed = {definition["name"]: definition for definition in self._listed(server, "prompts")}
        prefix = self._standings[server].spec.prefix
        renamed = renamed_tools(prefix, listed)
        return [
            Prompt(renamed.get(own, prefix + own), server, text_at(one, "description"), own, one)
            for own, one in listed.items()
        ]
