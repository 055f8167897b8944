"""Reads many records at once, each column as one value. SQLite builds those without Python's global lock,
so the next stretch is read in a thread while the last is being worked on.
"""

import sqlite3
import struct
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import msgspec

from mcpledger.events.limits import KIB, MIB
from mcpledger.events.records import KNOWN_ENTRIES, RecordEvents
from mcpledger.store.base import Cells, Placed, Row, as_rows

STRETCH = 8_000  # Numbers of `seq`. Fewer would be read before the thread has had its turn at the lock.
_HASH_BYTES = 32
_PIECE_BYTES = 48 * KIB
_RANGE = "FROM records WHERE seq > ?1 AND seq <= ?1 + ?2"
_PACKED = f"""
SELECT json_array(json_group_array(seq), json_group_array(run), min(length(hash))),
    CAST(group_concat(body, char(10)) AS BLOB), CAST(group_concat(hash, '') AS BLOB)
{_RANGE} AND (SELECT total(length(body)) {_RANGE}) < {8 * MIB}
"""
_NAMES = "SELECT json_group_object(id, name) FROM runs WHERE id BETWEEN ? AND ?"
_decode_numbers = msgspec.json.Decoder(tuple[list[int], list[int], int]).decode
_decode_names = msgspec.json.Decoder(dict[int, str]).decode


@dataclass(frozen=True)
class Stretch:
    seqs: list[int]
    runs: list[str]
    bodies: bytes  # A line each.
    hashes: bytes

    def __iter__(self) -> Iterator[Cells]:
        digests = struct.Struct(f"{_HASH_BYTES}s" * len(self.seqs)).unpack(self.hashes)
        bodies = chain.from_iterable(lines.split(b"\n") for lines in self._pieces())
        return zip(self.seqs, self.runs, bodies, digests, strict=True)

    def entries(self) -> Iterator[Placed]:
        return zip(self.seqs, self.runs, chain.from_iterable(self._decoded()), strict=True)

    def _decoded(self) -> Iterator[Iterable[RecordEvents]]:
        done = 0
        for lines in self._pieces():
            try:
                entries = KNOWN_ENTRIES.decode_lines(lines)
            except (msgspec.DecodeError, UnicodeError):
                entries = []
            if len(entries) != lines.count(b"\n") + 1:  # Damage, or events of a later release.
                yield map(Row.entry, as_rows(islice(self, done, None)))
                return
            done += len(entries)
            yield entries

    def _pieces(self) -> Iterator[bytes]:
        """Small enough for what is made of one to stay in the processor's cache."""
        start = 0
        while (end := self.bodies.find(b"\n", start + _PIECE_BYTES)) >= 0:
            yield self.bodies[start:end]
            start = end + 1
        yield self.bodies[start:]


def stretches(db: sqlite3.Connection, turn: threading.Lock, after: int) -> Generator[Stretch, None, int]:
    """Goes on while the records are small and in the usual shape. Returns the last `seq` that it gave."""

    def read(after: int) -> Any:
        with turn:
            return db.execute(_PACKED, (after, STRETCH)).fetchone()

    pool = ThreadPoolExecutor(1, "mcpledger-reader")
    try:
        packed = read(after)
        while stretch := _checked(db, *packed):
            after = stretch.seqs[-1]
            ahead = pool.submit(read, after)
            yield stretch
            packed = ahead.result()
    except (sqlite3.Error, ValueError, TypeError):
        pass  # Read one by one, they show what is wrong.
    finally:
        pool.shutdown(wait=False)
    return after


def _checked(db: sqlite3.Connection, numbers: str, joined: bytes | None, hashes: bytes) -> Stretch | None:
    if joined is None:
        return None
    seqs, runs, shortest = _decode_numbers(numbers)
    if (joined.count(b"\n") + 1, len(hashes), shortest) != (len(seqs), len(seqs) * _HASH_BYTES, _HASH_BYTES):
        return None
    ids = set(runs)
    names = _decode_names(db.execute(_NAMES, (min(ids), max(ids))).fetchone()[0])
    if not ids <= names.keys() or seqs != sorted(seqs):
        return None
    return Stretch(seqs, list(map(names.__getitem__, runs)), joined, hashes)
