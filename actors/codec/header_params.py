"""`x-mcp-header`: tool arguments that revision 2026-07-28 repeats in HTTP headers."""

from typing import Any

from mcpledger.actors.endpoint import HEADER_NAME

Mirrored = dict[str, tuple[str, ...]]  # A header's name to the path of its argument.

KEYWORD = "x-mcp-header"
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_INSTANCES = ("const", "default", "enum", "examples")


class InvalidHeaderParam(Exception):
    """An `x-mcp-header` annotation breaks the specification."""


def find_mirrored(schema: Any) -> Mirrored:
    """Return the annotated arguments, or raise for an annotation that the specification forbids."""
    found: Mirrored = {}
    _visit(schema, (), found)
    return found


def mirrored_values(mirrored: Mirrored, arguments: Any) -> dict[str, str]:
    values = {}
    for header, path in mirrored.items():
        value = arguments
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, bool):
            values[header] = str(value).lower()
        elif isinstance(value, str | int | float):
            values[header] = str(int(value) if type(value) is float and value.is_integer() else value)
    return values


def _visit(node: Any, path: tuple[str, ...] | None, found: Mirrored) -> None:
    """`path` is None once the path from the root has left `properties`."""
    if isinstance(node, list):
        for child in node:
            _visit(child, None, found)
    elif isinstance(node, dict):
        if KEYWORD in node:
            _take(node, path, found)
        for keyword, child in node.items():
            if keyword in _NAMED_SCHEMAS and isinstance(child, dict):
                for name, schema in child.items():
                    is_reachable = keyword == "properties" and path is not None
                    _visit(schema, (*(path or ()), name) if is_reachable else None, found)
            elif keyword not in _INSTANCES:
                _visit(child, None, found)


def _take(node: dict[str, Any], path: tuple[str, ...] | None, found: Mirrored) -> None:
    header, declared = node[KEYWORD], node.get("type")
    types = [name for name in declared if name != "null"] if isinstance(declared, list) else [declared]
    if not isinstance(header, str) or not HEADER_NAME.fullmatch(header):
        raise InvalidHeaderParam(f"its {KEYWORD} {header!r} is no header name")
    if not path:
        raise InvalidHeaderParam(f"its {KEYWORD} {header!r} is not on a plain property")
    if not types or any(name not in ("string", "integer", "boolean") for name in types):
        raise InvalidHeaderParam(
            f"its {KEYWORD} {header!r} is on a property that is no string, integer or boolean"
        )
    if header.lower() in map(str.lower, found):
        raise InvalidHeaderParam(f"its {KEYWORD} {header!r} is used twice")
    found[header] = path
