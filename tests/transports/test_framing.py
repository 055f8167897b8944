"""The line framer and the event parser, against plain models, on any bytes cut in any way."""

import itertools
import re
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from mcpledger.actors.transports.framers import EventParser, LineFramer, Oversize

BOM = b"\xef\xbb\xbf"
FIELDS = [
    b"data:",
    b"data: ",
    b"data",
    b"event: ",
    b"id:",
    b"retry: ",
    b":",
    b" ",
    b"12",
    b"\0",
    b"\xff",
    BOM,
]
ENDINGS = [b"\n", b"\n\n", b"\r", b"\r\n", b"\r\n\r\n"]
PIECES = st.sampled_from([*FIELDS, *ENDINGS, b"x" * 300, b"\n\ndata: a\n", b"\ndata:b\n\n"]) | st.binary(
    max_size=8
)
STREAMS = st.lists(PIECES, min_size=8, max_size=40).map(b"".join)
SIZES = st.lists(st.integers(0, 400), min_size=1, max_size=6)


def chunkings(stream, sizes):
    """Whole, byte by byte, and in pieces of the given sizes, some of them empty."""
    cuts = [0, *itertools.accumulate(sizes * 8), len(stream) + sum(sizes) * 8]
    single = [stream[at : at + 1] for at in range(len(stream))]
    return [stream], single, [stream[start:end] for start, end in itertools.pairwise(cuts)]


def events_by_the_standard(stream):
    events, name, data, next_id, last_id, retry = [], b"", [], b"", b"", None
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))[:-1]:
        field, value = re.fullmatch(rb"(?s)([^:]*)(?:: ?)?(.*)", line).groups()
        if not line:
            events += [(name or b"message", b"\n".join(data))] if data else []
            name, data, last_id = b"", [], next_id
        data += [value] if field == b"data" else []
        name = value if field == b"event" else name
        next_id = value if field == b"id" and b"\0" not in value else next_id
        retry = int(value) if field == b"retry" and re.fullmatch(rb"[0-9]{1,9}", value) else retry
    return events, last_id, retry


@given(STREAMS, SIZES, st.sampled_from([0, 3, 300, 301, 10_000]))
def test_lines_are_the_same_however_they_arrive(stream, sizes, limit):
    """A line past the limit keeps its two ends, and costs its neighbours nothing."""
    lines = [
        line if len(line) <= limit else Oversize(line[:256], line[-256:]) for line in stream.split(b"\n")
    ]
    for chunks in chunkings(stream, sizes):
        framer = LineFramer(limit)
        assert [
            *(line for chunk in chunks for line in framer.feed(chunk)),
            framer.unfinished.finish(),
        ] == lines


@given(STREAMS, SIZES)
def test_events_are_the_standards_however_they_arrive(stream, sizes):
    for chunks in chunkings(stream, sizes):
        parser = EventParser(100_000)
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        assert (events, parser.last_id, parser.retry_ms) == events_by_the_standard(stream)


@given(STREAMS, SIZES, st.sampled_from([1, 299, 300, 301]))
def test_exactly_the_events_past_the_limit_are_cut_to_their_ends(stream, sizes, limit):
    expected = [data for _, data in events_by_the_standard(stream)[0]]
    for chunks in chunkings(stream, sizes):
        parser = EventParser(limit)
        found = [event.data for chunk in chunks for event in parser.feed(chunk)]
        for data, whole in zip(found, expected, strict=True):
            if len(whole) <= limit:
                assert data == whole
            else:
                assert data.head.startswith(whole[:200])
                assert data.tail.endswith(whole[-200:])


def test_input_without_end_takes_bounded_memory_and_is_noticed():
    """Even when it comes as empty lines of one event, which hold almost nothing each."""
    for chunk in (b"x" * 2_000, b"data:\n" * 50):
        parser = EventParser(1_000)
        tracemalloc.start()
        found = [event for _ in range(81) for event in parser.feed(chunk)]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (found, parser.is_endless) == ([], True)
        assert peak < 10_000
