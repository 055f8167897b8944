"""From a server's bytes to JSON values, within limits."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec

from mcpledger.actors.codec.numbers import parse_float, parse_integer

_decode = msgspec.json.Decoder().decode
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_LEADING_ID = re.compile(rb'\s*\{\s*(?:%s\s*,\s*)?"id"\s*:\s*"?(\d{1,15})"?\s*,' % _VERSION)
_REQUEST = re.compile(rb'\s*\{\s*(?:"(?:jsonrpc|id)"\s*:[^,{]*,\s*)*"(?:method|params)"')
_TRAILING_ID = re.compile(rb'"id"\s*:\s*"?(\d{1,15})"?\s*(?:,\s*%s\s*)?\}\s*$' % _VERSION)
EDGE_BYTES = 256
SURROGATE = re.compile("[\ud800-\udfff]")
T = TypeVar("T")


class NotJson(Exception):
    pass


class TooDeep(Exception):
    pass


def decode_exactly(data: bytes) -> Any:
    """Decode JSON that we wrote or a user typed, keeping every value, or raise `ValueError`."""
    try:
        return _STRICT.decode(data.decode())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value != members[key]:
                raise ValueError(f"the key {key[:64]!r} appears twice, with different values")
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_STRICT = json.JSONDecoder(
    parse_float=parse_float,
    parse_int=parse_integer,
    parse_constant=_refuse_constant,
    object_pairs_hook=_unique_members,
)


def decode(data: bytes, nesting_max: int) -> Any:
    try:
        try:
            value = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            value = _decode_loosely(data)
    except RecursionError:
        raise TooDeep from None
    if len(data) > 2 * nesting_max and _is_deeper_than(value, nesting_max):
        raise TooDeep
    return value


def request_of(head: bytes, tail: bytes) -> int | None:
    """The id of a reply that cannot be decoded. Servers put it first or last."""
    if _REQUEST.match(head[:EDGE_BYTES]):
        return None  # The server's own ids may equal ours.
    found = _LEADING_ID.match(head[:EDGE_BYTES]) or _TRAILING_ID.search(tail[-EDGE_BYTES:])
    return int(found[1]) if found else None


def _decode_loosely(data: bytes) -> Any:
    """msgspec refuses `NaN`, a lone surrogate and a stray byte. The rest of such a message is still good."""
    try:
        value = json.loads(data.decode("utf-8-sig", errors="replace"), strict=False)
    except ValueError:
        raise NotJson from None
    text = json.dumps(value, ensure_ascii=False)
    return json.loads(text.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace"))


def _is_deeper_than(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node if type(node) is list else ())
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def valid_unicode(value: T) -> T:
    """Return text, or any JSON value, with U+FFFD for each lone surrogate, to show to a person or a model."""

    def repair(item: Any) -> Any:
        return SURROGATE.sub("\ufffd", item) if isinstance(item, str) and not item.isascii() else item

    return cast(T, map_scalars(value, repair))


def map_scalars(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a JSON value with `change` applied to each key and scalar."""
    if isinstance(value, dict):
        return {change(key): map_scalars(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [map_scalars(member, change) for member in value]
    return change(value)
