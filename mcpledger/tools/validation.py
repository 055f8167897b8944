"""Checks a value against a schema that a server wrote, without letting the schema harm the host.

A check runs on the event loop, so it has a budget of CPU time. That is why it uses jsonschema: a compiled
validator cannot be interrupted. A keyword that is broken or too costly is skipped, and so is every verdict
that depends on it, so a valid value is never refused.
"""

import contextvars
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from mcpledger.actors.codec.decoder import valid_unicode
from mcpledger.actors.codec.numbers import ExactFloat

_CPU_S_MAX = 0.25
_MISMATCHES_MAX = 100
_MEMBERS_MAX = 50_000  # Of a list or an object; one keyword goes through them all without a pause.
_MATCHED_CHARS_MAX = 10_000
# Under these, a skipped keyword, which passes, could turn a valid value into an invalid one.
_NEGATING = ("oneOf", "not", "if", "contains")
# jsonschema follows references and runs Python's backtracking patterns for these, outside the budget.
_UNBOUNDED = ("unevaluatedProperties", "unevaluatedItems")
_SENSITIVE_TO_ROUNDING = ("exclusiveMinimum", "exclusiveMaximum")


class Mismatch(NamedTuple):
    """One way in which a value breaks a schema. It never quotes the value, which may be private."""

    path: tuple[str | int, ...]
    problem: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'the value'} {self.problem}"


class Checker:
    """Checks values against one schema. References to other documents are never fetched."""

    def __init__(self, schema: dict[str, Any], *, formats: bool = False) -> None:
        import jsonschema
        import referencing

        declared = {"$schema": str(schema.get("$schema"))}
        dialect = jsonschema.Draft202012Validator
        with suppress(ValueError):
            dialect = jsonschema.validators.validator_for(declared, dialect)  # type: ignore[assignment]
        self._make_validator = functools.partial(
            _guarded(dialect),
            _without_dialect(schema),
            registry=referencing.Registry(),
            format_checker=jsonschema.FormatChecker(("email", "date")) if formats else None,
        )
        self._validator: Any = None

    def mismatches(self, value: Any) -> list[Mismatch]:
        """Return the mismatches that were found within the budget."""
        found: dict[Mismatch, None] = {}
        _check.set(_Check(time.thread_time() + _CPU_S_MAX))
        with suppress(Exception):
            self._validator = self._validator or self._make_validator()
            for error in islice(self._validator.iter_errors(value), _MISMATCHES_MAX):
                found |= dict.fromkeys(_describe(error))
        return list(found)


@dataclass
class _Check:
    """The state of one call of `mismatches`."""

    deadline: float
    skipped: int = 0
    enums: dict[int, set[Hashable]] = field(default_factory=dict)  # By the id of the schema's list.

    def require_time(self) -> None:
        if time.thread_time() > self.deadline:
            raise TimeoutError


_check: contextvars.ContextVar[_Check] = contextvars.ContextVar("check")


def _without_dialect(schema: Any) -> Any:
    """Remove each `$schema`, at which jsonschema would go back to its own, unguarded validator."""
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

    def failing_unless(holds: Callable[[Any, Any], bool]) -> Any:
        return lambda _v, expected, value, _s: (
            [] if holds(expected, value) else [jsonschema.ValidationError("")]
        )

    def additional_properties(validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {key: value[key] for key in value if not any(_matches(each, key) for each in patterns)}
            schema = {"properties": schema.get("properties", {})}
        return dialect.VALIDATORS["additionalProperties"](validator, allowed, value, schema)

    keywords = dialect.VALIDATORS | {
        "additionalProperties": additional_properties,
        "patternProperties": _pattern_properties,
        "pattern": failing_unless(_matches),
        "enum": failing_unless(_is_among),
        "uniqueItems": failing_unless(_is_unique),
        "multipleOf": failing_unless(_is_multiple),
    }
    guarded = {name: functools.partial(_apply, name, keyword) for name, keyword in keywords.items()}
    return jsonschema.validators.extend(dialect, guarded)  # type: ignore[no-untyped-call]


def _apply(name: str, keyword: Any, validator: Any, expected: Any, value: Any, schema: Any) -> Iterator[Any]:
    check = _check.get()
    check.require_time()
    skipped_before = check.skipped
    if _cannot_judge(name, value):
        check.skipped += 1
        return
    try:
        errors: Iterable[Any] = keyword(validator, expected, value, schema) or ()
        if name in _NEGATING:
            errors = list(islice(errors, _MISMATCHES_MAX))
            if check.skipped > skipped_before:
                return
        yield from errors
    except TimeoutError:
        raise
    except Exception:  # The schema is broken here, or leads to another document.
        check.skipped += 1


def _cannot_judge(name: str, value: Any) -> bool:
    if type(value) is ExactFloat:
        return name in _SENSITIVE_TO_ROUNDING or math.isinf(value)
    is_large = isinstance(value, list | dict) and len(value) > _MEMBERS_MAX
    return name in _UNBOUNDED or (is_large and name != "type")


def _pattern_properties(validator: Any, schemas: Any, value: Any, _schema: Any) -> Iterator[Any]:
    for pattern, schema in schemas.items():
        for key in value if isinstance(value, dict) else ():
            if _matches(pattern, key):
                yield from validator.descend(value[key], schema, path=key)


def _matches(pattern: str, value: Any) -> bool:
    _check.get().require_time()
    if not isinstance(value, str):
        return True
    if len(value) > _MATCHED_CHARS_MAX or (matcher := _compile(pattern)) is None:
        raise ValueError("this pattern cannot be matched in bounded time")
    if not value.isascii() and any(f"\\{letter}" in pattern for letter in "wWdDbBsS"):
        raise ValueError("regular expression dialects disagree on these classes beyond ASCII")
    return bool(matcher.isinstance_python(valid_unicode(value)))


@functools.lru_cache(maxsize=128)
def _compile(pattern: str) -> Any:
    """pydantic's engine matches in linear time, and refuses look-around and backreferences."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    return None


def _is_among(choices: list[Any], value: Any) -> bool:
    enums = _check.get().enums
    if id(choices) not in enums:
        enums[id(choices)] = set(map(_hashable, choices))
    return _hashable(value) in enums[id(choices)]


def _is_unique(required: bool, value: Any) -> bool:
    return not (required and isinstance(value, list)) or len(set(map(_hashable, value))) == len(value)


def _is_multiple(divisor: float, value: Any) -> bool:
    """Divide as decimals, since among floats 19.99 is no multiple of 0.01."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return not is_number or not Decimal(repr(value)) % Decimal(repr(divisor))


def _hashable(value: Any) -> Hashable:
    """Return a key under which 1 equals 1.0 but not true. Numbers are text, whose hashes cannot be aimed."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    if isinstance(value, list | tuple):
        return "list", *map(_hashable, value)
    if isinstance(value, float):
        value = int(value) if value.is_integer() else float(value)
    return value if isinstance(value, str) else (repr(value),)


_PROBLEMS = {
    "type": "must be of type {}",
    "enum": "must be one of {}",
    "const": "must be {}",
    "format": "must be a valid {}",
    "pattern": "must match the pattern {}",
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
