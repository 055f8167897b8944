"""What the host's own tools do when a model calls them."""

import re
from dataclasses import dataclass

import msgspec

from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.model import ToolsSearched
from mcpledger.events.names import suggestion
from mcpledger.host.call import Call
from mcpledger.toolbox.conversation import Conversation
from mcpledger.toolbox.loaded_tools import AdaptedTool, shortened
from mcpledger.tools.builtins import RESULTS_MAX
from mcpledger.tools.content import Resource, blocks_in
from mcpledger.tools.values import ToolResult, text_block, text_result

_SHORT_WAIT_S = 5  # For servers that are starting, before there is any reason to think that they are needed.
_LONG_WAIT_S = 30


@dataclass(frozen=True)
class SearchResult(ToolResult):
    """A search's result, whose first block describes the tools that it loaded."""

    loaded: list[str]


async def search(conversation: Conversation, call: Call) -> ToolResult:
    runtime, query = conversation.host.runtime, text_argument(call, "query").strip()
    limit = result_limit(call)
    await runtime.bring_up(_unlisted(conversation), _SHORT_WAIT_S)
    found, missing = await _find(conversation, query, limit)
    if (missing or not found) and (connecting := _connecting(conversation)):
        await runtime.bring_up(connecting, _LONG_WAIT_S)
        found, missing = await _find(conversation, query, limit)
    searched = ToolsSearched(conversation.number, runtime.digester.handle(query.encode()), len(found))
    conversation.observe("", searched)
    loaded = conversation.load(found)
    remarks = [explain_absence(conversation, name) for name in missing]
    if left_out := ", ".join(name for name in found if name not in conversation.tools.loaded):
        remarks.append(
            f"This API takes {conversation.form.tools_max} tools, so there is no room for {left_out}."
        )
    if not found and not missing:
        remarks.append("No tool matches. Try other words.")
    if missing or not found:
        remarks.append(conversation.unavailable_servers())
    texts = (_describe_loaded(conversation, loaded), "\n".join(filter(None, remarks)))
    content = [text_block(text) for text in texts if text]
    return SearchResult({"content": content, "isError": False}, [adapted.name for adapted in loaded])


def result_limit(call: Call) -> int:
    max_results = str(call.arguments.get("max_results"))
    return min(int(max_results), RESULTS_MAX) if re.fullmatch("[1-9][0-9]{0,8}", max_results) else 5


def _describe_loaded(conversation: Conversation, loaded: list[AdaptedTool]) -> str:
    lines = ["These tools are loaded, and you can call them now:"] if loaded else []
    for adapted in loaded:
        summary = shortened(adapted.tool.description.strip().partition("\n")[0], 160)
        lines.append(f"- {adapted.name}: {summary}".removesuffix(": "))
    if conversation.fixed and loaded:
        lines.append(conversation.fixed.describe(loaded))
    return "\n".join(lines)


def explain_absence(conversation: Conversation, name: str) -> str:
    if problem := conversation.tools.withheld.get(name):
        return f"{name} cannot be used: {problem}"
    return f"There is no tool named {name[:100]}{suggestion(name[:100], conversation.tools.offered) or '.'}"


async def _find(conversation: Conversation, query: str, limit: int) -> tuple[list[str], list[str]]:
    """The tools found, and the names after `select:` that no tool has."""
    catalog, servers, tools = conversation.host.catalog, conversation.options.servers, conversation.tools
    if query.lower().startswith("select:"):
        names = re.findall(r"[^,\s]+", query.partition(":")[2])[:RESULTS_MAX]
        hits = {
            name: await catalog.search(name, RESULTS_MAX, servers, by_name=True) or [name] for name in names
        }
    else:
        hits = {"": await catalog.search(query, limit + len(tools.withheld), servers)}
    conversation.update()
    usable = {term: [name for name in hits[term] if name in tools.offered][:limit] for term in hits}
    found = dict.fromkeys(name for names in usable.values() for name in names)
    return list(found), [term for term in usable if term and not usable[term]]


def _unlisted(conversation: Conversation) -> list[str]:
    """The servers whose lists are on their way, or that have never been started."""
    return [
        name
        for name, server in conversation.servers().items()
        if server.state == "pending" or (server.state == "idle" and not server.known.listings)
    ]


def _connecting(conversation: Conversation) -> list[str]:
    return list(filter(conversation.includes, conversation.host.runtime.connecting()))


async def wait_for_servers(conversation: Conversation, _call: Call) -> ToolResult:
    awaited = sorted({*_connecting(conversation), *_unlisted(conversation)})
    await conversation.host.runtime.bring_up(awaited, _LONG_WAIT_S)
    return text_result(conversation.unavailable_servers() or "Every server is available.")


async def list_resources(conversation: Conversation, call: Call) -> ToolResult:
    host = conversation.host
    if call.arguments.get("server"):
        servers = [conversation.require_server(text_argument(call, "server"))]
        await host.runtime.bring_up(servers, _LONG_WAIT_S)
    else:
        await host.runtime.bring_up(_unlisted(conversation), _SHORT_WAIT_S)
        servers = list(conversation.servers())
    allowed = {server for server in servers if not host.authorizer.denies_server(server)}
    kinds = (("uri", host.resources.listed("resources")), ("uriTemplate", host.resources.listed("templates")))
    listed = [_entry(item, key) for key, resources in kinds for item in resources if item.server in allowed]
    lines = (msgspec.json.encode(listed).decode(), "" if listed else conversation.unavailable_servers())
    return text_result("\n".join(filter(None, lines)))


def _entry(resource: Resource, key: str) -> dict[str, str]:
    about = {"mimeType": resource.mime_type, "description": shortened(resource.description, 300)}
    present = {name: text for name, text in about.items() if text}
    return {key: resource.uri, "name": resource.name, **present, "server": resource.server}


async def read_resource(conversation: Conversation, call: Call) -> ToolResult:
    server, uri = conversation.require_server(text_argument(call, "server")), text_argument(call, "uri")
    call.verdict = conversation.host.authorizer.denies_server(server) or call.verdict
    result = await conversation.host.resources.read_for(call, server, uri)
    return ToolResult({"content": blocks_in(result)})


def text_argument(call: Call, name: str) -> str:
    value = call.arguments.get(name)
    if not isinstance(value, str):
        raise ConfigError(f"{call.name} needs the argument `{name}`, as text")
    return value
