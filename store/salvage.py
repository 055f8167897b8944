"""Reads records straight from the leaves of a damaged SQLite file.

A copy that stops halfway has the early records, but often not the inner nodes that lead SQLite to them.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mcpledger.store.database import PAGE_BYTES

_TABLE_LEAF = 13
_LOCAL_MAX = PAGE_BYTES - 35  # Of a row's bytes in its leaf. The rest is in a chain of overflow pages.
_LOCAL_MIN = (PAGE_BYTES - 12) * 32 // 255 - 23
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 9: 0}  # By serial type; 9 is the number 1.
_HASH_TYPE = 12 + 2 * 32

Salvaged = tuple[int, int, bytes, bytes]  # `seq`, the run's id, body and hash.


def salvage(path: Path, after: int) -> Iterator[Salvaged]:
    """The records after a `seq`, up to the first that is missing. `after` 0 starts at the lowest."""
    with path.open("rb", buffering=0) as file:
        numbers = range(2, path.stat().st_size // PAGE_BYTES + 1)
        leaves = [
            (first[0], number) for number in numbers if (first := next(_records_in(file, number), None))
        ]
        for record in (record for _, number in sorted(leaves) for record in _records_in(file, number)):
            if record[0] > after + 1 and after > 0:
                return
            if record[0] > after:
                after = record[0]
                yield record


def _records_in(file: BinaryIO, number: int) -> Iterator[Salvaged]:
    """The records in one page, or none if it is not a leaf of the table of records."""
    with suppress(IndexError, KeyError, struct.error):
        page = _page(file, number)
        count = struct.unpack_from(">H", page, 3)[0] if page[0] == _TABLE_LEAF else 0
        for offset in struct.unpack_from(f">{count}H", page, 8):
            (size, seq), offset = _varints(page, offset, 2)
            row = _row(file, page, offset, size)
            (header, key_type, run_type, body_type, hash_type), at = _varints(row, 0, 5)
            body_at = at + _INTEGER_BYTES[run_type]
            record_size = body_at + (body_type - 12) // 2 + 32
            if (header, key_type, hash_type, size) != (at, 0, _HASH_TYPE, record_size):
                return
            yield seq, int.from_bytes(row[at:body_at]) or 1, row[body_at:-32], row[-32:]


def _row(file: BinaryIO, page: bytes, offset: int, size: int) -> bytes:
    if size <= _LOCAL_MAX:
        return page[offset : offset + size]
    local = _LOCAL_MIN + (size - _LOCAL_MIN) % (PAGE_BYTES - 4)
    local = local if local <= _LOCAL_MAX else _LOCAL_MIN
    end = offset + local
    row, link, seen = bytearray(page[offset:end]), page[end : end + 4], set()
    while len(row) < size:
        if link in seen:
            raise IndexError(link)
        seen.add(link)
        page = _page(file, int.from_bytes(link))
        link = page[:4]
        row += page[4:]
    return bytes(row[:size])


def _page(file: BinaryIO, number: int) -> bytes:
    if not number:
        raise IndexError(number)
    file.seek((number - 1) * PAGE_BYTES)
    page = file.read(PAGE_BYTES)
    if len(page) < PAGE_BYTES:
        raise IndexError(number)
    return page


def _varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    values = [0] * count
    for index in range(count):
        while True:
            values[index], at = values[index] << 7 | data[at] & 0x7F, at + 1
            if data[at - 1] < 0x80:
                break
    return values, at
