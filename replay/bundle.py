"""A piece of a log as one text file, which reads like any other log.

Each line is a JSON object: a header, then listings and records, then an end. Each ends in a `sum` that
covers the line and the sum before it, so that the first line that was changed or lost can be named.
"""

import bisect
import codecs
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Raw, Struct

from mcpledger.events.errors import LogUnavailable
from mcpledger.events.pages import Page, PageSource, decode_page, encode_page
from mcpledger.events.records import FORMAT, encode
from mcpledger.events.version import __version__
from mcpledger.store.reading import Log, Row
from mcpledger.store.sqlite import SqliteLog

BUNDLE_FORMAT = 1
LINE_BYTES_MAX = 128 * 1024 * 1024

_SUM_CHARS = 16
_SUM_OPENS, _SUM_CLOSES = b',"sum":"', b'"}'
_TAIL = len(_SUM_OPENS) + _SUM_CHARS + len(_SUM_CLOSES)
_CHECKPOINT = b'"input":{"type":"checkpoint"'  # Inside a string, its quotes would be escaped.
_PAGE_FIELD = re.compile(rb'"pages?":(\[[^\]]*\]|"\w+")')
_DIGEST = re.compile(rb"[0-9a-f]{32}")


class Header(Struct, frozen=True):
    mcpledger_bundle: int
    format: int = FORMAT  # Of the records.
    version: str = ""
    about: str = ""


class _Line(Struct, omit_defaults=True, gc=False):
    seq: int = 0
    run: str = ""
    record: Raw = Raw()
    listing: str = ""
    items: Raw = Raw()
    end: int | None = None  # How many records came before.


_decode_line = msgspec.json.Decoder(_Line).decode


def is_checkpoint(row: Row) -> bool:
    return _CHECKPOINT in row.body


def pages_named(body: bytes) -> list[str]:
    fields = _PAGE_FIELD.findall(body) if b'"page' in body else ()
    return [digest.decode() for field in fields for digest in _DIGEST.findall(field)]


def write_bundle(out: BinaryIO, rows: Iterable[Row], pages: PageSource, about: str = "") -> int:
    """Returns how many records it holds."""
    last_sum, count, written = b"", 0, set()

    def put(line: Struct) -> None:
        nonlocal last_sum
        content = encode(line)[:-1]
        last_sum = _sum(last_sum, content)
        out.write(b"".join((content, _SUM_OPENS, last_sum, _SUM_CLOSES, b"\n")))

    put(Header(BUNDLE_FORMAT, FORMAT, __version__, about))
    for row in rows:
        for digest in pages_named(row.body):
            if digest not in written:
                written.add(digest)
                # A damaged log is worth reporting too, and replay says which listing it misses.
                with suppress(LogUnavailable):
                    put(_Line(listing=digest, items=Raw(encode_page(pages(digest)))))
        put(_Line(row.seq, row.run, Raw(row.body)))
        count += 1
    put(_Line(end=count))
    return count


class Bundle:
    """A `Log`. Opening it checks every line. Nothing in it is ever run or connected to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records = 0
        self.page = functools.lru_cache(maxsize=256)(self._read_page)
        self._page_offsets: dict[str, int] = {}
        self._segments: dict[str, list[int]] = {}  # By run.
        self._places = [(0, 0)]  # The `seq` and offset of the first line and of each checkpoint.
        with self._opened() as file:
            self.header = self._check(file)

    def runs(self) -> list[str]:
        return list(self._segments)

    def live_runs(self) -> list[str]:
        return []

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        """A row's `hash` is its line's sum: records may have been left out, so the log's chain is gone."""
        if run is not None:
            after = max(after, self._segments.get(run, [0])[0] - 1)
        place = bisect.bisect_right(self._places, max(0, after + 1), key=lambda place: place[0]) - 1
        with self._opened() as file:
            file.seek(self._places[place][1])
            for text in file:
                if not text.isspace():
                    line = _decode_line(text)
                    if line.seq > after and line.record and (run is None or line.run == run):
                        yield Row(line.seq, line.run, bytes(line.record), text.rstrip()[-18:-2])

    def segment_start(self, run: str, at: int | None = None) -> int:
        return max((seq for seq in self._segments.get(run, ()) if at is None or seq <= at), default=0)

    def close(self) -> None:
        """It holds no file open."""

    def _read_page(self, digest: str) -> Page:
        if digest not in self._page_offsets:
            raise LogUnavailable(f"the listing {digest} is missing from {self.path}")
        with self._opened() as file:
            file.seek(self._page_offsets[digest])
            return decode_page(bytes(_decode_line(file.readline()).items))

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            if self.path.exists() and not self.path.is_file():
                raise LogUnavailable(f"{self.path} is not a bundle: it is no regular file")
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise LogUnavailable(f"cannot read the bundle {self.path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise LogUnavailable(f"the bundle {self.path} is damaged: {error}") from None

    def _check(self, file: BinaryIO) -> Header:
        header, last_sum, last_seq, number, has_ended = None, b"", 0, 0, False
        offset = file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        self._places[0] = (0, offset)
        while read := file.readline(LINE_BYTES_MAX):
            number, start, offset = number + 1, offset, offset + len(read)
            text = read.strip()
            if not text:
                continue
            if header is None:
                header = self._header_of(text, number)
            if has_ended:
                raise self._flaw(number, "there is more after the bundle's end")
            last_sum = _sum(last_sum, text[:-_TAIL])
            if not text.endswith(_SUM_OPENS + last_sum + _SUM_CLOSES):
                raise self._flaw(number, _why_no_match(read))
            try:
                line = _decode_line(text)
            except (ValueError, RecursionError) as error:
                raise self._flaw(number, f"it is no line of a bundle: {error}") from None
            if line.record:
                if line.seq <= last_seq:
                    raise self._flaw(number, f"record {line.seq} is out of order")
                self.records, last_seq = self.records + 1, line.seq
                if _CHECKPOINT in text:
                    self._segments.setdefault(line.run, []).append(line.seq)
                    self._places.append((line.seq, start))
            elif line.listing:
                self._page_offsets[line.listing] = start
            has_ended = line.end is not None
        if header is None:
            raise LogUnavailable(f"{self.path} is not an mcpledger bundle: it is empty")
        if not has_ended:
            raise self._flaw(number, "the bundle is cut short: its end is missing")
        return header

    def _header_of(self, text: bytes, number: int) -> Header:
        try:
            header = msgspec.json.decode(text, type=Header)
        except (ValueError, RecursionError):
            raise self._flaw(number, _why_no_header(text)) from None
        for what, found, known in (
            ("bundle", header.mcpledger_bundle, BUNDLE_FORMAT),
            ("record", header.format, FORMAT),
        ):
            if found > known:
                writer = f"mcpledger {header.version[:32]} wrote it in {what} format {found}"
                raise self._flaw(number, f"{writer}, and this one reads up to {known}: upgrade")
        return header

    def _flaw(self, number: int, cause: str) -> LogUnavailable:
        return LogUnavailable(f"{self.path}, line {number}: {cause}")


def is_bundle(path: Path) -> bool:
    """Whether a file is to be read as a bundle: it is text, or is named like one."""
    try:
        # An SQLite file is never opened by hand in a process that may hold locks on it.
        if not path.is_file() or path.with_name(f"{path.name}-live").exists():
            return path.suffix == ".jsonl"
        with path.open("rb") as file:
            head = file.read(64)
    except OSError:
        return False
    return b"mcpledger_bundle" in head or (path.suffix == ".jsonl" and not head.startswith(b"SQLite"))


def open_recording(path: Path) -> Log:
    """A bundle, or a log in SQLite."""
    return Bundle(path) if is_bundle(path) else SqliteLog(path)


def _sum(previous: bytes, content: bytes) -> bytes:
    return hashlib.sha256(previous + content).hexdigest()[:_SUM_CHARS].encode()


def _why_no_match(read: bytes) -> str:
    if len(read) >= LINE_BYTES_MAX:
        return f"it is longer than the limit of {LINE_BYTES_MAX} bytes"
    if not read.endswith((b"\n", _SUM_CLOSES)):
        return "the bundle is cut short in the middle of this line"
    return "its checksum is wrong: this line was edited, or one before it was removed"


def _why_no_header(text: bytes) -> str:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it was saved as UTF-16, and a bundle is UTF-8; export it with -o, not with >"
    if text.startswith(b'{"mcpledger_bundle"'):
        return "the bundle's header is cut short or damaged"
    return "this is not an mcpledger bundle, which begins with a header that `mcpledger export` writes"
