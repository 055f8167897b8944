"""Checks a value against a schema that a server wrote, without letting the schema harm the host."""

import contextvars
import functools
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

_STEPS_MAX = 20_000  # Checks run on the event loop, and a few nested references can describe billions.
_MISMATCHES_MAX = 100
# One step of these can take for ever: a server's regular expression, or every pair of a long list.
_UNBOUNDED = ("pattern", "patternProperties", "unevaluatedProperties", "unevaluatedItems", "uniqueItems")
_steps: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("steps")


class Mismatch(NamedTuple):
    """It never quotes the value, which may be private."""

    path: tuple[str | int, ...]
    problem: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'the value'} {self.problem}"


class Checker:
    def __init__(self, schema: dict[str, Any], *, formats: bool = False) -> None:
        import jsonschema
        import referencing

        named = {"$schema": str(schema.get("$schema"))}
        dialect = jsonschema.Draft202012Validator
        with suppress(ValueError):
            dialect = jsonschema.validators.validator_for(named, dialect)  # type: ignore[assignment]
        self._make = functools.partial(
            _guarded(dialect),
            _without_dialect(schema),
            registry=referencing.Registry(),  # Empty, so a reference to another document is not fetched.
            format_checker=jsonschema.FormatChecker(("email", "date")) if formats else None,
        )
        self._validator: Any = None

    def mismatches(self, value: Any) -> list[Mismatch]:
        """It stops, with what it has found, where the schema is broken, too costly or leads elsewhere."""
        found: dict[Mismatch, None] = {}
        _steps.set(iter(range(_STEPS_MAX, 0, -1)))
        with suppress(Exception):
            self._validator = self._validator or self._make()
            for error in islice(self._validator.iter_errors(value), _MISMATCHES_MAX):
                found |= dict.fromkeys(_describe(error))
        return list(found)


def _without_dialect(schema: Any) -> Any:
    """At each `$schema`, jsonschema would go back to its own, unguarded validator."""
    if isinstance(schema, list):
        return [_without_dialect(child) for child in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: child if key in ("const", "enum") and "properties" not in schema else _without_dialect(child)
        for key, child in schema.items()
        if not (key == "$schema" and isinstance(child, str))
    }


@functools.cache
def _guarded(dialect: Any) -> Any:
    import jsonschema

    def counted(keyword: str) -> Any:
        def check(validator: Any, expected: Any, value: Any, schema: Any) -> Any:
            if not next(_steps.get(), 0):
                raise OverflowError
            return dialect.VALIDATORS[keyword](validator, expected, value, schema)

        return check

    def additional(validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
        if "patternProperties" not in schema:
            yield from dialect.VALIDATORS["additionalProperties"](validator, allowed, value, schema)

    keywords = {key: counted(key) for key in dialect.VALIDATORS}
    keywords |= dict.fromkeys(_UNBOUNDED, lambda *_: ())
    return jsonschema.validators.extend(dialect, keywords | {"additionalProperties": additional})  # type: ignore[no-untyped-call]


_PROBLEMS = {
    "type": "must be of type {}",
    "enum": "must be one of {}",
    "const": "must be {}",
    "format": "must be a valid {}",
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "minLength": "must have at least {} characters",
    "maxLength": "must have at most {} characters",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "anyOf": "must be one of the choices",
    "oneOf": "must be one of the choices",
    "additionalProperties": "has a property that the schema does not allow",
}


def _describe(error: Any) -> list[Mismatch]:
    path, keyword, expected = tuple(error.absolute_path), error.validator, error.validator_value
    if keyword == "required":
        return [Mismatch((*path, name), "is required") for name in expected if name not in error.instance]
    wording = _PROBLEMS.get(keyword, f"breaks the rule `{keyword}`")
    shown = ", ".join(map(str, expected)) if isinstance(expected, list) else str(expected)
    return [Mismatch(path, wording.replace("{}", shown[:200]))]
