"""Checks a value against a schema that a server wrote, without letting the schema harm the host."""

import contextvars
import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

_REFERENCES_MAX = 200_000  # A few nested references can describe billions of checks.
_MISMATCHES_MAX = 10
_references: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("references")


class Mismatch(NamedTuple):
    """It never quotes the value, which may be private."""

    path: tuple[str | int, ...]
    problem: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'the value'} {self.problem}"


class Uncheckable(Exception):
    """The schema is broken, too costly, or refers to a document elsewhere."""


def mismatches(schema: dict[str, Any], value: Any, *, formats: bool = False) -> list[Mismatch]:
    import jsonschema
    import referencing

    _references.set(iter(range(_REFERENCES_MAX, 0, -1)))
    try:
        dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        checker = jsonschema.FormatChecker(("email", "date")) if formats else None
        # With an empty registry, a reference to another document fails and is not fetched.
        validator = _guarded(dialect)(
            _without_dialect(schema), registry=referencing.Registry(), format_checker=checker
        )
        errors = islice(validator.iter_errors(value), _MISMATCHES_MAX)
        return list(dict.fromkeys(found for error in errors for found in _describe(error)))
    except Exception as error:
        raise Uncheckable(str(error).partition("\n")[0][:200]) from None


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
    """A server's regular expression could keep the interpreter busy for ever, so none is run."""
    import jsonschema

    def counted(keyword: str) -> Any:
        def follow(validator: Any, reference: Any, value: Any, schema: Any) -> Any:
            if not next(_references.get(), 0):
                raise Uncheckable(f"it takes more than {_REFERENCES_MAX} references")
            return dialect.VALIDATORS[keyword](validator, reference, value, schema)

        return follow

    def additional(validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
        if "patternProperties" not in schema:
            yield from dialect.VALIDATORS["additionalProperties"](validator, allowed, value, schema)

    keywords = dict.fromkeys(("pattern", "patternProperties", "unevaluatedProperties"), lambda *_: ())
    keywords |= {key: counted(key) for key in ("$ref", "$dynamicRef") if key in dialect.VALIDATORS}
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
