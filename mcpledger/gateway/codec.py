"""Carries exact values through the SDK, which rounds numbers and repairs text without saying so.

The transports pass what a client sends through `from_client`, and what it gets through `unquote_numbers`.
In between, a number that a float cannot hold travels as a marked string.
"""

import json
from typing import Any

from mcp import MCPError, types

from mcpledger.actors.codec.decoder import decode_exactly, valid_unicode
from mcpledger.actors.codec.encoder import encode_exactly, quoted
from mcpledger.actors.codec.facts import object_at
from mcpledger.actors.codec.numbers import ExactFloat

_REFUSAL = "mcpledger/refusal"  # In a request's params: why it must be refused.


def from_client(data: bytes) -> bytes:
    """Return a client's message as the SDK should read it."""
    try:
        message = decode_exactly(data)
        return encode_exactly(quoted(message))
    except (ValueError, RecursionError) as error:
        return _refused(data, f"it cannot be passed on exactly: {error}")


def refusal(params: Any) -> MCPError | None:
    """Return the error for a request that `from_client` has marked."""
    reason = (params or {}).get(_REFUSAL)
    return MCPError(types.INVALID_PARAMS, f"The request was not sent, because {reason}") if reason else None


def restored(rebuilt: Any, original: Any) -> Any:
    """Put back what the SDK rounded or dropped when it rebuilt a result from its models.

    A protocol field that is null stays out, because strict clients refuse it.
    """
    if isinstance(rebuilt, list) and isinstance(original, list):
        return list(map(restored, rebuilt, original))
    if not (isinstance(rebuilt, dict) and isinstance(original, dict)):
        return original if type(original) is ExactFloat else rebuilt
    merged = dict(rebuilt)
    for key, value in original.items():
        if key == "_meta" and isinstance(value, dict):
            merged[key] = object_at(rebuilt, key) | value
        elif key == "structuredContent":  # Where the client's revision forbids null, it has already gone.
            merged[key] = value
        elif value is not None:
            merged[key] = restored(rebuilt.get(key, value), value)
    return merged


def _refused(data: bytes, reason: str) -> bytes:
    """Mark a request for refusal, so that the SDK answers it as usual. A response becomes an error."""
    try:
        message = valid_unicode(json.loads(data.decode("utf-8-sig", errors="replace")))
    except (ValueError, RecursionError):
        return data  # The SDK reports a parse error.
    if not isinstance(message, dict):
        return data
    if "method" in message:
        message["params"] = object_at(message, "params") | {_REFUSAL: valid_unicode(reason)}
    else:
        error = {"code": types.INVALID_PARAMS, "message": valid_unicode(reason)}
        message = {"jsonrpc": "2.0", "id": message.get("id"), "error": error}
    return json.dumps(message).encode()
