"""What the host's own tools do when a model calls them."""

import re

import msgspec

from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.model import ToolsSearched
from mcpledger.events.names import suggestion
from mcpledger.host.call import Call
from mcpledger.toolbox.conversation import Conversation
from mcpledger.toolbox.loaded_tools import shortened
from mcpledger.tools.builtins import RESULTS_MAX
from mcpledger.tools.content import Resource, blocks_in
from mcpledger.tools.values import ToolResult, text_result

_SHORT_WAIT_S = 5  # For servers that are starting, before there is any reason to think that they are needed.
_LONG_WAIT_S = 30


async def search(conversation: Conversation, call: Call) -> ToolResult:
    host, query = conversation.host, text_argument(call, "query").strip()
    asked = str(call.arguments.get("max_results"))
    limit = min(int(asked), RESULTS_MAX) if re.fullmatch("[1-9][0-9]{0,8}", asked) else 5
    await host.runtime.bring_up(_unheard(conversation), _SHORT_WAIT_S)
    found, missing = await _find(conversation, query, limit)
    connecting = host.runtime.connecting()
    if (missing or not found) and connecting:
        await host.runtime.bring_up(connecting, _LONG_WAIT_S)
        found, missing = await _find(conversation, query, limit)
    shelf = conversation.shelf
    conversation.observe(
        "", ToolsSearched(conversation.number, host.runtime.digester.handle(query.encode()), len(found))
    )
    shelf.load(found)
    loaded = [name for name in found if name in shelf.loaded]
    summaries = {name: shelf.offered[name].tool.description.strip().partition("\n")[0] for name in loaded}
    lines = ["These tools are loaded, and you can call them now:"] if loaded else []
    lines += [f"- {name}: {shortened(text, 160)}".removesuffix(": ") for name, text in summaries.items()]
    if left_out := ", ".join(name for name in found if name not in loaded):
        lines.append(
            f"This API takes {conversation.form.tools_max} tools, so there is no room for {left_out}."
        )
    lines += [explain_absence(conversation, name) for name in missing]
    if not found and not missing:
        lines.append("No tool matches. Try other or fewer words.")
    if missing or not found:
        lines.append(conversation.troubles())
    return text_result("\n".join(filter(None, lines)))


def explain_absence(conversation: Conversation, name: str) -> str:
    if flaw := conversation.shelf.withheld.get(name):
        return f"{name} cannot be used: {flaw}"
    return f"There is no tool named {name[:100]}{suggestion(name[:100], conversation.shelf.offered) or '.'}"


async def _find(conversation: Conversation, query: str, limit: int) -> tuple[list[str], list[str]]:
    host, shelf = conversation.host, conversation.shelf
    if query.lower().startswith("select:"):
        names = re.findall(r"[^,\s]+", query.partition(":")[2])[:RESULTS_MAX]
        hits = {name: await host.catalog.search(name, RESULTS_MAX, by_name=True) or [name] for name in names}
    else:
        hits = {"": await host.catalog.search(query, limit + len(shelf.withheld))}
    conversation.update()
    usable = {asked: [name for name in hits[asked] if name in shelf.offered][:limit] for asked in hits}
    found = dict.fromkeys(name for names in usable.values() for name in names)
    return list(found), [asked for asked in usable if asked and not usable[asked]]


def _unheard(conversation: Conversation) -> list[str]:
    """The servers whose lists are on their way, or that have never been started."""
    return [
        name
        for name, one in conversation.host.runtime.servers.items()
        if one.state == "pending" or (one.state == "idle" and not one.known.listings)
    ]


async def wait_for_servers(conversation: Conversation, _call: Call) -> ToolResult:
    connecting = conversation.host.runtime.connecting()
    await conversation.host.runtime.bring_up([*{*connecting, *_unheard(conversation)}], _LONG_WAIT_S)
    return text_result(conversation.troubles() or "Every server is available.")


async def list_resources(conversation: Conversation, call: Call) -> ToolResult:
    host, only = conversation.host, call.arguments.get("server")
    if only:
        await host.runtime.bring_up(
            [host.runtime.require_server(text_argument(call, "server"))], _LONG_WAIT_S
        )
    else:
        await host.runtime.bring_up(_unheard(conversation), _SHORT_WAIT_S)
    servers = {
        server
        for server in ([only] if only else host.runtime.servers)
        if not host.authorizer.denies_server(server)
    }
    listed = [
        _entry(resource, key)
        for key, resources in (
            ("uri", host.resources.listed("resources")),
            ("uriTemplate", host.resources.listed("templates")),
        )
        for resource in resources
        if resource.server in servers
    ]
    lines = (msgspec.json.encode(listed).decode(), "" if listed else conversation.troubles())
    return text_result("\n".join(filter(None, lines)))


def _entry(resource: Resource, key: str) -> dict[str, str]:
    about = {"mimeType": resource.mime_type, "description": shortened(resource.description, 300)}
    given = {name: text for name, text in about.items() if text}
    return {key: resource.uri, "name": resource.name, **given, "server": resource.server}


async def read_resource(conversation: Conversation, call: Call) -> ToolResult:
    server, uri = text_argument(call, "server"), text_argument(call, "uri")
    call.verdict = conversation.host.authorizer.denies_server(server) or call.verdict
    result = await conversation.host.resources.read_for(call, server, uri)
    return ToolResult({"content": blocks_in(result)})


def text_argument(call: Call, name: str) -> str:
    value = call.arguments.get(name)
    if not isinstance(value, str):
        raise ConfigError(f"{call.name} needs the argument `{name}`, as text")
    return value
