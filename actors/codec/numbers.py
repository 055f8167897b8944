"""JSON numbers that a `float` would round."""

import re
import secrets
from decimal import Decimal, InvalidOperation
from typing import Any, Self

_ALWAYS_EXACT_CHARS = 16  # Fifteen digits and the point.
_MARK = f"number-{secrets.token_hex(12)}:"  # Random, so that no real string is taken for a number.
_MARKED = re.compile(rf"{_MARK}(-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)")
_QUOTED = re.compile(f'"{_MARKED.pattern}"'.encode())


class ExactFloat(float):
    """A number with more digits or range than a float has. It computes as a float; `str()` is exact."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = str(text)
        return number

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self._text,)


def parse_float(text: str) -> float:
    """Return a plain float if writing it again gives the same number, or else an `ExactFloat`."""
    number = float(text)
    if (len(text) <= _ALWAYS_EXACT_CHARS and 1e-300 < abs(number) < 1e15) or repr(number) == text:
        return number
    try:
        return number if Decimal(repr(number)) == Decimal(text) else ExactFloat(text)
    except InvalidOperation:  # An exponent of 19 digits or more.
        return ExactFloat(text)


def parse_integer(text: str) -> int | float:
    """Return an int, except for `-0` and for more digits than Python converts."""
    try:
        return ExactFloat(text) if text == "-0" else int(text)
    except ValueError:
        return ExactFloat(text)


def quote_number(value: Any) -> Any:
    """Turn an `ExactFloat` into a marked string, to carry it through a library that would round it."""
    return f"{_MARK}{value}" if type(value) is ExactFloat else value


def unquote_number(value: Any) -> Any:
    """Undo `quote_number`."""
    found = _MARKED.fullmatch(value) if isinstance(value, str) else None
    return ExactFloat(found[1]) if found else value


def unquote_numbers(data: bytes, *, keep_length: bool = False) -> bytes:
    """Undo `quote_number` throughout encoded JSON. `keep_length` pads each number with spaces."""
    return _QUOTED.sub(lambda found: found[1].ljust(len(found[0]) if keep_length else 0), data)
