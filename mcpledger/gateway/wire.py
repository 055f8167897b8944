"""What a server said, in the form that a client's revision of the protocol allows."""

import logging
from collections.abc import Mapping
from typing import Any

from mcp import MCPError, types
from mcp.types.methods import serialize_server_result
from pydantic import ValidationError

from mcpledger.actors.codec.decoder import valid_unicode
from mcpledger.actors.codec.encoder import dump_json, encode_exactly, quoted
from mcpledger.actors.codec.facts import object_at
from mcpledger.events.errors import HostError, ServerError, UnknownTool
from mcpledger.gateway.exchange import Context, Result, is_modern
from mcpledger.tools.values import ToolResult, text_block, text_result

# Lists change with every server's state, and the host has a cache of its own.
UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
# These are about the connection to the server, and a client would take them to be about its own.
_RESERVED_ERRORS = range(-32099, -32019)
_LEGACY_NOT_FOUND, _VISIT_REQUIRED = -32002, -32042
_BLOCKS_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_COMPLETIONS_MAX = 100
_SUBSTANCE = {"tools/call": "content", "resources/read": "contents", "prompts/get": "messages"}
_logger = logging.getLogger("mcpledger.gateway")


def passable(meta: Mapping[str, Any]) -> Result:
    """The part of `_meta` that is not about one connection."""
    return {
        key: value
        for key, value in meta.items()
        if key != "progressToken" and not key.startswith("io.modelcontextprotocol/")
    }


def listing(context: Context, key: str, definitions: list[Result]) -> Result:
    """A client refuses a whole list for one flawed item, so that item is left out."""
    if not is_modern(context):
        definitions = list(map(_without_modern_output, definitions))
    if _flaw(context, {key: definitions} | UNCACHED):
        flaws = [(one, _flaw(context, {key: [one]} | UNCACHED)) for one in definitions]
        definitions = [one for one, flaw in flaws if not flaw]
        for one, flaw in flaws:
            if flaw:
                _logger.warning("%s is left out of %s: %s", one.get("name"), context.method, flaw)
    return {key: definitions} | UNCACHED


def result(context: Context, raw: Result, server: str) -> Result:
    if reason := _unsendable(raw):
        if context.method != "tools/call":
            raise ServerError(f"its answer cannot be passed on exactly: {reason}", server=server)
        notice = f"The tool ran, but its result cannot be passed on exactly: {reason}. Its text, repaired:"
        raw = text_result(f"{notice}\n{ToolResult(raw).text}", is_error=True).raw
    shaped: Result = {key: value for key, value in raw.items() if key != "_meta"} | UNCACHED
    if meta := passable(object_at(raw, "_meta")):
        shaped["_meta"] = meta
    if context.method == "tools/call":
        shaped["content"] = shaped.get("content") or []
        if not is_modern(context) and not isinstance(shaped.get("structuredContent", {}), dict):
            structured = shaped.pop("structuredContent")
            if structured is not None and not shaped["content"]:
                shaped["content"] = [text_block(dump_json(structured))]
    if flaw := _flaw(context, shaped):
        raise ServerError(f"it answered, but not with a valid result: {flaw}", server=server)
    if context.method == "tools/call":
        shaped["content"] = [_known_block(context, block) for block in shaped["content"]]
    elif context.method == "prompts/get":
        shaped["messages"] = [
            one | {"content": _known_block(context, one["content"])} for one in shaped["messages"]
        ]
    return shaped


def completion(found: Result) -> Result:
    if reason := _unsendable(found):
        raise ServerError(f"the completions cannot be passed on exactly: {reason}")
    values, total = found["values"], found.get("total")
    has_more = found.get("hasMore") is True or len(values) > _COMPLETIONS_MAX
    shaped = {"values": values[:_COMPLETIONS_MAX], "hasMore": has_more}
    return {"resultType": "complete", "completion": shaped | ({"total": total} if type(total) is int else {})}


def not_found(context: Context, uri: str) -> MCPError:
    is_legacy_read = context.method.startswith("resources/") and not is_modern(context)
    return MCPError(
        _LEGACY_NOT_FOUND if is_legacy_read else types.INVALID_PARAMS, "Resource not found", {"uri": uri}
    )


def error(context: Context, failure: HostError) -> MCPError:
    message = valid_unicode(str(failure))
    if isinstance(failure, UnknownTool):
        return MCPError(types.INVALID_PARAMS, message)
    code = failure.code if isinstance(failure, ServerError) else None
    is_passable = code not in _RESERVED_ERRORS or (code, context.protocol_version) == (
        _VISIT_REQUIRED,
        "2025-11-25",
    )
    if not isinstance(failure, ServerError) or type(code) is not int or not is_passable:
        return MCPError(types.INTERNAL_ERROR, message)
    if code == _LEGACY_NOT_FOUND and is_modern(context):
        code = types.INVALID_PARAMS
    if reason := _unsendable({"data": failure.data}):
        return MCPError(code, f"{message} (its data is left out, because {reason})")
    return MCPError(code, message, quoted(failure.data))


def _unsendable(value: Result) -> str:
    """Say why a value is not valid JSON. A client that was sent it would drop the message, and wait."""
    try:
        encode_exactly(value)
    except ValueError as reason:
        return str(reason)
    return ""


def _known_block(context: Context, block: Result) -> Result:
    """The SDK treats all revisions of the handshake era alike, but a client refuses a kind that is newer."""
    if context.protocol_version >= _BLOCKS_SINCE.get(block.get("type", ""), ""):
        return block
    if block["type"] == "audio":
        return text_block(f"[{block['mimeType']} audio, which this client's protocol revision cannot carry]")
    return text_block(f"[resource {block['name']}: {block['uri']}]")


def _without_modern_output(definition: Result) -> Result:
    """Before revision 2026-07-28, structured output is always an object."""
    if "outputSchema" in definition and object_at(definition, "outputSchema").get("type") != "object":
        return {key: value for key, value in definition.items() if key != "outputSchema"}
    return definition


def _flaw(context: Context, shaped: Result) -> str:
    try:
        sieved = serialize_server_result(context.method, context.protocol_version, shaped)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    # The SDK takes what is no complete result for an `input_required` one, and drops its substance.
    substance = _SUBSTANCE.get(context.method)
    return f"{substance}: malformed" if substance and substance not in sieved else ""
