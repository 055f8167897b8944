"""What the host's own tools do when a model calls them."""

import re

import msgspec

from mcpledger.actors.machine.transitions import CONNECTING
from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.model import ToolsSearched
from mcpledger.events.specs import Verdict
from mcpledger.host.calling import Invocation
from mcpledger.host.core import suggestion
from mcpledger.toolbox.conversation import Conversation
from mcpledger.toolbox.loaded_tools import shortened
from mcpledger.tools.builtins import RESULTS_MAX
from mcpledger.tools.content import Resource, blocks_in
from mcpledger.tools.values import ToolResult, text_result

_SHORT_WAIT_S = 5  # For servers that are starting, before there is any reason to think that they are needed.
_LONG_WAIT_S = 30


async def search(outlook: Conversation, invocation: Invocation, _verdict: Verdict) -> ToolResult:
    host, query = outlook.host, text_argument(invocation, "query").strip()
    asked = str(invocation.arguments.get("max_results"))
    limit = min(int(asked), RESULTS_MAX) if re.fullmatch("[1-9][0-9]{0,8}", asked) else 5
    await host._bring_up(_unheard(outlook), _SHORT_WAIT_S)
    found, missing = await _find(outlook, query, limit)
    connecting = [name for name, one in host._standings.items() if one.state in CONNECTING]
    if (missing or not found) and connecting:
        await host._bring_up(connecting, _LONG_WAIT_S)
        found, missing = await _find(outlook, query, limit)
    shelf = outlook.shelf
    outlook.observe("", ToolsSearched(outlook.number, host._digester.handle(query.encode()), len(found)))
    shelf.load(found)
    loaded = [name for name in found if name in shelf.loaded]
    summaries = {name: shelf.offered[name].tool.description.strip().partition("\n")[0] for name in loaded}
    lines = ["These tools are loaded, and you can call them now:"] if loaded else []
    lines += [f"- {name}: {shortened(text, 160)}".removesuffix(": ") for name, text in summaries.items()]
    if left_out := ", ".join(name for name in found if name not in loaded):
        lines.append(f"This API takes {outlook.form.tools_max} tools, so there is no room for {left_out}.")
    lines += [explain_absence(outlook, name) for name in missing]
    if not found and not missing:
        lines.append("No tool matches. Try other or fewer words.")
    if missing or not found:
        lines.append(outlook.troubles())
    return text_result("\n".join(filter(None, lines)))


def explain_absence(outlook: Conversation, name: str) -> str:
    if flaw := outlook.shelf.withheld.get(name):
        return f"{name} cannot be used: {flaw}"
    return f"There is no tool named {name[:100]}{suggestion(name[:100], outlook.shelf.offered) or '.'}"


async def _find(outlook: Conversation, query: str, limit: int) -> tuple[list[str], list[str]]:
    host, shelf = outlook.host, outlook.shelf
    if query.lower().startswith("select:"):
        names = re.findall(r"[^,\s]+", query.partition(":")[2])[:RESULTS_MAX]
        hits = {name: await host._search(name, RESULTS_MAX, by_name=True) or [name] for name in names}
    else:
        hits = {"": await host._search(query, limit + len(shelf.withheld))}
    outlook.update()
    usable = {asked: [name for name in hits[asked] if name in shelf.offered][:limit] for asked in hits}
    found = dict.fromkeys(name for names in usable.values() for name in names)
    return list(found), [asked for asked in usable if asked and not usable[asked]]


def _unheard(outlook: Conversation) -> list[str]:
    """The servers whose lists are on their way, or that have never been started."""
    return [
        name
        for name, one in outlook.host._standings.items()
        if one.state == "pending" or (one.state == "idle" and not one.known.listings)
    ]


async def wait_for_servers(outlook: Conversation, _invocation: Invocation, _verdict: Verdict) -> ToolResult:
    connecting = [name for name, one in outlook.host._standings.items() if one.state in CONNECTING]
    await outlook.host._bring_up([*{*connecting, *_unheard(outlook)}], _LONG_WAIT_S)
    return text_result(outlook.troubles() or "Every server is available.")


async def list_resources(outlook: Conversation, invocation: Invocation, _verdict: Verdict) -> ToolResult:
    host, only = outlook.host, invocation.arguments.get("server")
    if only:
        await host._bring_up([host._server_named(text_argument(invocation, "server"))], _LONG_WAIT_S)
    else:
        await host._bring_up(_unheard(outlook), _SHORT_WAIT_S)
    servers = {server for server in ([only] if only else host._standings) if not host._bars(server)}
    listed = [
        _entry(resource, key)
        for key, resources in (("uri", host.resources()), ("uriTemplate", host.resource_templates()))
        for resource in resources
        if resource.server in servers
    ]
    lines = (msgspec.json.encode(listed).decode(), "" if listed else outlook.troubles())
    return text_result("\n".join(filter(None, lines)))


def _entry(resource: Resource, key: str) -> dict[str, str]:
    about = {"mimeType": resource.mime_type, "description": shortened(resource.description, 300)}
    given = {name: text for name, text in about.items() if text}
    return {key: resource.uri, "name": resource.name, **given, "server": resource.server}


async def read_resource(outlook: Conversation, invocation: Invocation, verdict: Verdict) -> ToolResult:
    server, uri = text_argument(invocation, "server"), text_argument(invocation, "uri")
    reading = Invocation(uri, {}, progress=invocation.progress, notes=invocation.notes)
    result = await outlook.host._read(server, reading, outlook.host._bars(server) or verdict)
    return ToolResult({"content": blocks_in(result)})


def text_argument(invocation: Invocation, name: str) -> str:
    value = invocation.arguments.get(name)
    if not isinstance(value, str):
        raise ConfigError(f"{invocation.name} needs the argument `{name}`, as text")
    return value
