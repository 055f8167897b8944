"""Repairs the mistakes that models make in a call's arguments, where only one meaning is possible.

A value is changed only if its schema rules it out as it is. This happens before hooks and rules see the call,
so they judge what is sent.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mcpledger.actors.codec.decoder import decode_exactly
from mcpledger.toolbox.loaded_tools import AdaptedTool
from mcpledger.toolbox.schemas import Schema, resolve
from mcpledger.tools.validation import Checker

_DEPTH_MAX = 32
_BRANCHES_MAX = 64
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)', re.DOTALL)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}


def as_object(arguments: Any) -> Mapping[str, Any] | None:
    """The arguments, which may be missing or be JSON text, even twice over. None if they are no object."""
    for _ in range(2):
        if isinstance(arguments, str):
            arguments = _parsed(arguments.strip() or "{}")
    arguments = {} if arguments is None else arguments
    return arguments if isinstance(arguments, Mapping) else None


def for_server(arguments: Mapping[str, Any], adapted: AdaptedTool) -> dict[str, Any]:
    """A model's arguments under their real names, and repaired if the server's own schema refuses them."""
    written, repaired = (
        {adapted.aliases.get(name, name): value for name, value in version.items()}
        for version in (arguments, repair(arguments, adapted.schema))
    )
    # The adapted schema can be stricter, since it merges the alternatives at the root.
    is_allowed = repaired != written and not Checker(adapted.tool.input_schema).mismatches(written)
    return written if is_allowed else repaired


def repair(arguments: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """`schema` is one that `schemas.adapt` made."""
    return dict(_Repairer(schema).repair(dict(arguments), schema, 0))


class _Repairer:
    """Walks a value and its schema together."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, list[tuple[set[str], Schema]]] = {}  # Else each item of an array repeats it.

    def repair(self, value: Any, schema: Any, depth: int) -> Any:
        branches = self._branches(schema)
        allowed = {name for types, _ in branches for name in types}
        if not allowed or depth > _DEPTH_MAX:
            return value
        if _type_of(value) not in allowed:
            candidate = _converted(value, allowed)
            value = candidate if _type_of(candidate) in allowed else value
        fitting = [branch for types, branch in branches if _type_of(value) in types]
        if len(fitting) != 1:
            return value
        (branch,) = fitting
        if isinstance(value, list) and "prefixItems" not in branch:
            return [self.repair(item, branch.get("items"), depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        properties = branch.get("properties", {})
        others = None if "patternProperties" in branch else branch.get("additionalProperties")
        return {
            name: self.repair(member, properties.get(name, others), depth + 1)
            for name, member in value.items()
            if member is not None
            or name in branch.get("required", ())
            or self._takes_null(properties.get(name))
        }

    def _takes_null(self, schema: Any) -> bool:
        branches = self._branches(schema)
        return not branches or any("null" in types for types, _ in branches)

    def _branches(self, schema: Any) -> list[tuple[set[str], Schema]]:
        """A schema's alternatives, each with its types. Empty if any type may be right."""
        if not isinstance(schema, dict):
            return []
        if id(schema) not in self._known:
            found = [(_types_of(branch), branch) for branch in self._alternatives(schema)]
            self._known[id(schema)] = found if all(types for types, _ in found) else []
        return self._known[id(schema)]

    def _alternatives(self, schema: Schema) -> Iterator[Schema]:
        pending = [schema]
        for _ in range(_BRANCHES_MAX):
            if not pending:
                return
            branch = pending.pop()
            if branch.get("nullable") is True:  # OpenAPI's spelling.
                yield {"type": "null"}
            if "type" in branch:
                yield branch
            elif "$ref" in branch:
                pending.append(resolve(self._root, branch["$ref"]) or {})
            elif len(branch.get("allOf", ())) == 1:
                pending += branch["allOf"]
            elif listed := branch.get("anyOf") or branch.get("oneOf"):
                pending += listed
            else:
                yield branch
        yield {}  # The rest is unknown, so anything may be right.


def _types_of(schema: Schema) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    named = schema.get("type") or [_type_of(value) for value in values]
    types = {named} if isinstance(named, str) else set(named)
    return types | {"integer"} if "number" in types else types


def _type_of(value: Any) -> str:
    return next((name for kind, name in _TYPE_NAMES.items() if isinstance(value, kind)), "")


def _converted(value: Any, allowed: set[str]) -> Any:
    if isinstance(value, str):
        value = _parsed(_PYTHON_WORDS.get(value, value))
    if type(value) is float and value.is_integer() and abs(value) < 2**53 and "number" not in allowed:
        return int(value)  # Gemini's arguments pass through a format that has only floats.
    return str(value) if type(value) is int and "integer" not in allowed and abs(value) < 2**64 else value


def _parsed(text: str) -> Any:
    """The JSON value in the text, or else the text. Line breaks in strings and a code fence are forgiven."""
    fenced = _FENCED.fullmatch(text.strip())
    escaped = _STRING.sub(lambda string: string[0].translate(_ESCAPES), fenced[1] if fenced else text)
    try:
        return decode_exactly(escaped.encode())
    except ValueError:
        return text
