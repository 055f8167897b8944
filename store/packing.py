"""Reads many records at once, each column as one value. SQLite builds those without Python's global lock,
so the next stretch is read in a thread while the last is being worked on.
"""

import sqlite3
import struct
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from mcpledger.events.limits import MIB
from mcpledger.store.reading import Row, as_rows

STRETCH = 8_000  # Numbers of `seq`. Fewer would be read before the thread has had its turn at the lock.
_HASH_BYTES = 32
_RANGE = "FROM records WHERE seq > ?1 AND seq <= ?1 + ?2"
_PACKED = f"""
SELECT json_array(json_group_array(seq), json_group_array(run), min(length(hash))),
    CAST(group_concat(body, char(10)) AS BLOB), CAST(group_concat(hash, '') AS BLOB)
{_RANGE} AND (SELECT total(length(body)) {_RANGE}) < {8 * MIB}
"""
_NAMES = "SELECT json_group_object(id, name) FROM runs WHERE id BETWEEN ? AND ?"
_decode_numbers = msgspec.json.Decoder(tuple[list[int], list[int], int]).decode
_decode_names = msgspec.json.Decoder(dict[int, str]).decode


def stretches(db: sqlite3.Connection, turn: threading.Lock, after: int) -> Generator[Iterator[Row], None, int]:
    """Goes on while the records are small and in the usual shape. Returns the last `seq` that it gave."""

    def read(after: int) -> Any:
        with turn:
            return db.execute(_PACKED, (after, STRETCH)).fetchone()

    pool = ThreadPoolExecutor(1, "mcpledger-reader")
    try:
        packed = read(after)
        while found := _unpacked(db, *packed):
            rows, after = found
            ahead = pool.submit(read, after)
            yield rows
            packed = ahead.result()
    except (sqlite3.Error, ValueError, TypeError):
        pass  # Read one by one, they show what is wrong.
    finally:
        pool.shutdown(wait=False)
    return after


def _unpacked(
    db: sqlite3.Connection, numbers: str, joined: bytes | None, hashes: bytes
) -> tuple[Iterator[Row], int] | None:
    if joined is None:
        return None
    seqs, runs, shortest = _decode_numbers(numbers)
    bodies = joined.split(b"\n")
    if (len(bodies), len(hashes), shortest) != (len(seqs), len(seqs) * _HASH_BYTES, _HASH_BYTES):
        return None
    ids = set(runs)
    names = _decode_names(db.execute(_NAMES, (min(ids), max(ids))).fetchone()[0])
    if not ids <= names.keys() or seqs != sorted(seqs):
        return None
    digests = struct.Struct(f"{_HASH_BYTES}s" * len(seqs)).unpack(hashes)
    return as_rows(zip(seqs, map(names.__getitem__, runs), bodies, digests, strict=True)), seqs[-1]
