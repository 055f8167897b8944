"""Prints any number of rows as a table, JSON Lines or CSV, without holding them all."""

import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TypeVar

import msgspec
from msgspec import Struct

from mcpledger.cli import output

AnyRow = TypeVar("AnyRow", bound=Struct)
Item = TypeVar("Item")

_ROWS_AT_ONCE = 500
# A spreadsheet would run the first as a formula, and round the second, such as a run's name, as a number.
_NOT_TEXT = re.compile(r"[=+\-@\uff1d\uff0b\uff0d\uff20]|[\d.]+(?:[eE]\d+)?$")
_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1_000))


def print_table(
    rows: Iterable[AnyRow], headings: Sequence[str], cells: Callable[[AnyRow], Sequence[output.Styled]]
) -> int:
    """Print a table and return its number of rows. A long one has no colour, and fixed widths."""
    chunks = _chunks(map(cells, rows))
    first = next(chunks, [])
    if len(first) < _ROWS_AT_ONCE:
        if first:
            output.table(headings, first)
        return len(first)
    widths = [max(len(_plain(cell)) for cell in column) for column in zip(headings, *first, strict=True)]
    print("  ".join(map(str.ljust, headings, widths)).rstrip())
    count = 0
    for chunk in itertools.chain([first], chunks):
        print("\n".join("  ".join(map(str.ljust, map(_plain, row), widths)).rstrip() for row in chunk))
        count += len(chunk)
    return count


def print_json_lines(rows: Iterable[Struct]) -> None:
    encode = msgspec.json.Encoder().encode_lines
    for chunk in _chunks(rows):
        data = encode(chunk)
        if data.isascii() and b"\x7f" not in data:
            sys.stdout.write(data.decode())
        else:  # Escaped, so that it is safe in any terminal.
            sys.stdout.writelines(
                json.dumps(msgspec.to_builtins(row), separators=(",", ":")) + "\n" for row in chunk
            )


def print_csv(rows: Iterable[AnyRow], kind: type[AnyRow]) -> None:
    print(",".join(kind.__struct_fields__))
    for chunk in _chunks(map(msgspec.structs.astuple, rows)):
        print("\n".join(",".join(map(_csv_cell, row)) for row in chunk))


@functools.lru_cache(maxsize=1_024)
def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms < 1_000:
        return f"{ms:.0f} ms"
    return next(f"{round(ms / size, 1):g} {unit}" for unit, size in _UNITS if ms >= size)


def local_time(iso: str) -> str:
    return _local_second(iso[:19])


@functools.lru_cache(maxsize=64)
def _local_second(second: str) -> str:
    return f"{datetime.fromisoformat(f'{second}Z').astimezone():%Y-%m-%d %H:%M:%S}"


@functools.lru_cache(maxsize=4_096)
def _plain(cell: output.Styled) -> str:
    return output.one_line(cell if isinstance(cell, str) else cell[0])


@functools.lru_cache(maxsize=4_096, typed=True)
def _csv_cell(text: object) -> str:
    if not isinstance(text, str):
        return "" if text is None else str(text)
    # Where the list separator is a semicolon, a spreadsheet starts a cell after each.
    line = re.sub(r';(?=[\s"]*[=+\-@])', ";'", output.one_line(text))
    line = f"'{line}" if _NOT_TEXT.match(line) else line
    return '"{}"'.format(line.replace('"', '""')) if '"' in line or "," in line else line


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        yield chunk
