"""Prints any number of rows as a table, JSON Lines or CSV, without holding them all."""

import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from mcpledger.cli import output

AnyRow = TypeVar("AnyRow", bound=Struct)
Item = TypeVar("Item")

_ROWS_AT_ONCE = 500
# A spreadsheet would run the first as a formula, and round the second, such as a run's name, as a number.
_NOT_TEXT = re.compile(r"[=+\-@\uff1d\uff0b\uff0d\uff20]|[\d.]+(?:[eE]\d+)?$")
_HARMLESS = re.compile(r"[A-Za-z/][\w/.@-]*|[\d-]{10}T[\d:.]+Z", re.ASCII)
_UNITS = (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1_000))


def print_table(
    rows: Iterable[AnyRow], headings: Sequence[str], cells: Callable[[AnyRow], Sequence[output.Styled]]
) -> int:
    """Returns the number of rows. A long table is plain, and takes its widths from its first rows."""
    chunks = _chunks(map(cells, rows))
    first = next(chunks, [])
    if len(first) < _ROWS_AT_ONCE:
        if first:
            output.table(headings, first)
        return len(first)
    widths = [max(len(_plain(cell)) for cell in column) for column in zip(headings, *first, strict=True)]
    padders, count = [functools.partial(_padded, width) for width in widths], 0
    print("  ".join(map(str.ljust, headings, widths)).rstrip())
    for chunk in itertools.chain([first], chunks):
        columns = map(_column, zip(*chunk, strict=True), padders)
        print("\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True)))))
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
        columns = map(_csv_column, kind.__struct_fields__, zip(*chunk, strict=True))
        print("\n".join(map(",".join, zip(*columns, strict=True))))


@functools.lru_cache(maxsize=1_024)
def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    if ms < 1_000:
        return f"{ms:.0f} ms"
    return next(f"{round(ms / size, 1):g} {unit}" for unit, size in _UNITS if ms >= size)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def local_time(iso: str) -> str:
    return _local_second(iso[:19])


@functools.lru_cache(maxsize=64)
def _local_second(second: str) -> str:
    return f"{datetime.fromisoformat(f'{second}Z').astimezone():%Y-%m-%d %H:%M:%S}"


@functools.lru_cache(maxsize=4_096)
def _plain(cell: output.Styled) -> str:
    return output.one_line(cell if isinstance(cell, str) else cell[0])


def _padded(width: int, cell: output.Styled) -> str:
    return _plain(cell).ljust(width)


def _column(values: Sequence[Item], prepare: Callable[[Item], str]) -> Iterable[str]:
    """Most columns have few distinct values, and each is prepared once."""
    if values[0] == values[-1] and values.count(values[0]) == len(values):
        return [prepare(values[0])] * len(values)
    return map({value: prepare(value) for value in set(values)}.__getitem__, values)


def _csv_column(name: str, values: Sequence[Any]) -> Iterable[str]:
    # Each row has its own of these two, and no server has a say in them.
    if name == "time":
        return values
    return map(str, values) if name == "seq" and None not in values else _column(values, _csv_cell)


def _csv_cell(text: object) -> str:
    if not isinstance(text, str):
        return "" if text is None else str(text)
    if _HARMLESS.fullmatch(text):
        return text
    # Where the list separator is a semicolon, a spreadsheet starts a cell after each.
    line = re.sub(r';(?=[\s"]*[=+\-@])', ";'", output.one_line(text))
    line = f"'{line}" if _NOT_TEXT.match(line) else line
    return '"{}"'.format(line.replace('"', '""')) if '"' in line or "," in line else line


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        yield chunk
