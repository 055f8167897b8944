"""Converts a server's results and errors to what the client's protocol revision allows."""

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
from mcpledger.host.call import Call
from mcpledger.tools.values import ToolResult, text_block, text_result

# Lists change with every server's state, and the host has a cache of its own.
UNCACHED = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
# These are about the connection to the server, and a client would take them to be about its own.
_RESERVED_ERRORS = range(-32099, -32019)
_LEGACY_NOT_FOUND, _VISIT_REQUIRED = -32002, -32042
_BLOCKS_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_COMPLETIONS_MAX = 100
_PAYLOAD_KEYS = {"tools/call": "content", "resources/read": "contents", "prompts/get": "messages"}
_logger = logging.getLogger("mcpledger.gateway")


def forwarded_meta(meta: Mapping[str, Any]) -> Result:
    """Return the part of `_meta` that is not specific to a connection."""
    return {
        key: value
        for key, value in meta.items()
        if key != "progressToken" and not key.startswith("io.modelcontextprotocol/")
    }


def listing(context: Context, key: str, definitions: list[Result]) -> Result:
    """Build a list result without invalid items, since a client would refuse the whole list."""
    if not is_modern(context):
        definitions = list(map(_without_modern_output, definitions))
    if _validation_error(context, {key: definitions} | UNCACHED):
        checked = [(item, _validation_error(context, {key: [item]} | UNCACHED)) for item in definitions]
        definitions = [item for item, problem in checked if not problem]
        for item, problem in checked:
            if problem:
                _logger.warning("%s is left out of %s: %s", item.get("name"), context.method, problem)
    return {key: definitions} | UNCACHED


def result(context: Context, raw: Result, call: Call) -> Result:
    """Convert a result for the client. If that gives the client an error, the call's `failure` says why."""
    if reason := _unsendable(raw):
        call.failure = "its result cannot be passed on exactly"
        if context.method != "tools/call":
            raise ServerError(f"its answer cannot be passed on exactly: {reason}", server=call.server)
        notice = f"The tool ran, but its result cannot be passed on exactly: {reason}. Its text, repaired:"
        raw = text_result(f"{notice}\n{ToolResult(raw).text}", is_error=True).raw
    converted: Result = {key: value for key, value in raw.items() if key != "_meta"} | UNCACHED
    if meta := forwarded_meta(object_at(raw, "_meta")):
        converted["_meta"] = meta
    if context.method == "tools/call":
        converted["content"] = converted.get("content") or []
        if not is_modern(context) and not isinstance(converted.get("structuredContent", {}), dict):
            structured = converted.pop("structuredContent")
            if structured is not None and not converted["content"]:
                converted["content"] = [text_block(dump_json(structured))]
    if problem := _validation_error(context, converted):
        call.failure = "it answered, but not with a valid result"
        raise ServerError(f"{call.failure}: {problem}", server=call.server)
    if context.method == "tools/call":
        converted["content"] = [_known_block(context, block) for block in converted["content"]]
    elif context.method == "prompts/get":
        converted["messages"] = [
            message | {"content": _known_block(context, message["content"])}
            for message in converted["messages"]
        ]
    return converted


def completion(found: Result) -> Result:
    if reason := _unsendable(found):
        raise ServerError(f"the completions cannot be passed on exactly: {reason}")
    values, total = found["values"], found.get("total")
    has_more = found.get("hasMore") is True or len(values) > _COMPLETIONS_MAX
    converted = {"values": values[:_COMPLETIONS_MAX], "hasMore": has_more}
    return {
        "resultType": "complete",
        "completion": converted | ({"total": total} if type(total) is int else {}),
    }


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
    is_visit = code == _VISIT_REQUIRED and context.protocol_version == "2025-11-25"
    can_forward = is_visit or code not in _RESERVED_ERRORS
    if not isinstance(failure, ServerError) or type(code) is not int or not can_forward:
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
    """Replace a block with text if its type is newer than the client's revision."""
    if context.protocol_version >= _BLOCKS_SINCE.get(block.get("type", ""), ""):
        return block
    if block["type"] == "audio":
        return text_block(f"[{block['mimeType']} audio, which this client's protocol revision cannot carry]")
    return text_block(f"[resource {block['name']}: {block['uri']}]")


def _without_modern_output(definition: Result) -> Result:
    """Drop an `outputSchema` that is not for an object, which only revision 2026-07-28 allows."""
    if "outputSchema" in definition and object_at(definition, "outputSchema").get("type") != "object":
        return {key: value for key, value in definition.items() if key != "outputSchema"}
    return definition


def _validation_error(context: Context, converted: Result) -> str:
    try:
        validated = serialize_server_result(context.method, context.protocol_version, converted)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    # The SDK reads a malformed result as an `input_required` one, and drops its payload.
    payload_key = _PAYLOAD_KEYS.get(context.method)
    return f"{payload_key}: malformed" if payload_key and payload_key not in validated else ""
