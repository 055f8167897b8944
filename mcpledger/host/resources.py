"""Resources, prompts and the completion of their arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.actors.codec.listings import definition_of
from mcpledger.actors.machine.diagnosis import METHOD_NOT_FOUND
from mcpledger.events import errors, inputs
from mcpledger.events.names import renamed_tools, suggestion
from mcpledger.events.specs import ListKind
from mcpledger.host.call import Call
from mcpledger.host.calls import Calls
from mcpledger.host.registry import Registry
from mcpledger.host.runtime import Runtime
from mcpledger.store.views import OFFERING_STATES, known_items
from mcpledger.tools.content import Prompt, PromptResult, Resource, ResourceResult


@dataclass
class Resources:
    """What servers offer beside tools."""

    runtime: Runtime
    registry: Registry
    calls: Calls

    def definitions(self, server: str, kind: ListKind) -> list[dict[str, Any]]:
        """What the server last listed, whether or not it is connected."""
        items = known_items(self.runtime.servers[server], kind, self.runtime.journal.page)
        return [definition_of(item, self.runtime.redactor.restore) for item in items.values()]

    def listed(self, kind: ListKind) -> list[Resource]:
        """The "resources" or the "templates" of the servers that offer theirs now."""
        keys = ("uri" if kind == "resources" else "uriTemplate", "name", "description", "mimeType")
        found = []
        for server in self._offering_servers():
            for definition in self.definitions(server, kind):
                uri, name, description, mime_type = (text_at(definition, key) for key in keys)
                found.append(Resource(server, uri, name or uri, description, mime_type, definition))
        return found

    async def read(self, server: str, call: Call) -> ResourceResult:
        """The call's name is the URI."""
        call.method = "resources/read"
        return await self.calls.logged(call, lambda call: self.read_for(call, server, call.name))

    async def read_for(self, call: Call, server: str, uri: str) -> ResourceResult:
        """Read as the work of a call that is logged already."""
        call.server, call.own_name, call.method = self.runtime.require_server(server), uri, "resources/read"
        return ResourceResult(await self.calls.request(call, {"uri": uri}))

    async def subscribe(self, server: str, uri: str, *, wanted: bool) -> None:
        runtime = self.runtime
        runtime.post(runtime.require_server(server), inputs.Subscribe(runtime.redactor.redact(uri), wanted))
        await runtime.supervisor.settle([server])

    def prompts(self) -> list[Prompt]:
        return [prompt for server in self._offering_servers() for prompt in self.prompts_of(server)]

    def prompts_of(self, server: str) -> list[Prompt]:
        listed = {definition["name"]: definition for definition in self.definitions(server, "prompts")}
        prefix = self.runtime.servers[server].spec.prefix
        renamed = renamed_tools(prefix, listed)
        return [
            Prompt(
                renamed.get(name, prefix + name), server, text_at(definition, "description"), name, definition
            )
            for name, definition in listed.items()
        ]

    async def find_prompt(self, name: str, timeout: float | None = None) -> Prompt:
        server = self.registry.view.owner(name)

        def find() -> Prompt | None:
            known = self.prompts_of(server) if server in self.runtime.servers else []
            return next((prompt for prompt in known if prompt.name == name), None)

        if server and find() is None:
            await self.runtime.bring_up([server], timeout)
        if prompt := find():
            return prompt
        if server in self.runtime.servers and self.runtime.servers[server].state != "connected":
            error = self.registry.unavailable(Call(name, server=server), name)
            raise errors.ServerUnavailable(error.cause, server=server)
        near = suggestion(name, (prompt.name for prompt in self.prompts()))
        raise errors.UnknownTool(f"no prompt is named {name!r}{near}", server=server)

    async def get_prompt(self, call: Call) -> PromptResult:
        async def get(call: Call) -> PromptResult:
            prompt = await self.find_prompt(call.name, call.timeout)
            call.server, call.own_name = prompt.server, prompt.own_name
            params = {"name": prompt.own_name, "arguments": dict(call.arguments)}
            return PromptResult(await self.calls.request(call, params))

        call.method = "prompts/get"
        return await self.calls.logged(call, get)

    async def complete(
        self,
        target: Prompt | Resource | str,
        argument: str,
        value: str,
        chosen: Mapping[str, str] | None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """The protocol's `completion` object, whose `values` are strings."""
        if isinstance(target, str):
            target = await self.find_prompt(target, timeout)
        server = self.runtime.require_server(target.server)
        await self.runtime.bring_up([server], timeout)
        state = self.runtime.servers.get(server)
        # Revision 2024-11-05 has completion, but no capability that declares it.
        is_declarable = state and state.state == "connected" and state.revision != "2024-11-05"
        if state and is_declarable and "completions" not in state.capabilities:
            return {"values": []}
        if isinstance(target, Prompt):
            reference = {"type": "ref/prompt", "name": target.own_name}
        else:
            reference = {"type": "ref/resource", "uri": target.uri}
        params: dict[str, Any] = {"ref": reference, "argument": {"name": argument, "value": value}}
        if chosen:
            params["context"] = {"arguments": dict(chosen)}
        call = Call("", timeout=timeout, method="completion/complete", server=server)
        try:
            result = await self.calls.logged(call, lambda call: self.calls.request(call, params))
        except errors.ServerError as error:
            if error.code == METHOD_NOT_FOUND:
                return {"values": []}
            raise
        completion = object_at(result, "completion")
        values = completion["values"] if isinstance(completion.get("values"), list) else []
        return completion | {"values": [value for value in values if isinstance(value, str)]}

    def _offering_servers(self) -> list[str]:
        self.runtime.refresh_lists()
        return sorted(
            name for name, server in self.runtime.servers.items() if server.state in OFFERING_STATES
        )
