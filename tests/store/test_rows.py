"""Rows are read back exactly as they are stored."""

from contextlib import closing

import pytest

from mcpledger.audit.verifier import verify
from mcpledger.events.inputs import StartCall
from mcpledger.events.kinds.lifecycle import Listed
from mcpledger.events.kinds.traffic import Stderr
from mcpledger.events.records import encode
from mcpledger.events.specs import Listing
from mcpledger.store.base import pages_named
from mcpledger.store.sqlite import SqliteLog
from tests.store.logs import Scribe, sql
from tests.support import hosting

_CELLS = (
    "SELECT seq, coalesce(name, ''), CAST(body AS BLOB), CAST(hash AS BLOB)"
    " FROM records LEFT JOIN runs ON runs.id = run ORDER BY seq"
)


@pytest.fixture
def mixed(path):
    scribes = [Scribe(path, run) for run in "ab"]
    for scribe in scribes * 2:
        scribe.fill(1, records=150, size=1)
    for scribe in scribes:
        scribe.close()


@pytest.mark.unreplayable
@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE records SET body = body || char(10) WHERE seq = 250",
        "UPDATE records SET body = x'00ff' WHERE seq = 250",
        "UPDATE records SET body = x'' WHERE seq = 250",
        "UPDATE records SET body = CAST(body || body AS BLOB) WHERE seq = 250",
        """UPDATE records SET body = CAST(replace(body, '"stderr"', '"later"') AS BLOB) WHERE seq = 250""",
        "UPDATE records SET hash = x'00' WHERE seq = 250",
        "UPDATE records SET run = 9 WHERE seq = 250",
        "UPDATE records SET run = 'a' WHERE seq = 250",
        "DELETE FROM records WHERE seq = 250",
        "DELETE FROM records WHERE seq BETWEEN 250 AND 480",
    ],
)
def test_any_change_to_a_row_is_read_as_it_is_and_found(path, mixed, harm):
    sql(path, harm)
    with closing(SqliteLog(path)) as log:
        assert list(log.rows()) == sql(path, _CELLS)
        assert verify(log).damage.seq == 250


async def test_a_calls_verdict_is_stored_once_and_read_back_whole():
    async with hosting() as (host, _):
        await host.call("mcp__s__echo")
    with closing(SqliteLog(host.log_path)) as log:
        [(row, record)] = [(row, one) for row in log.rows() if type((one := row.record()).input) is StartCall]
    assert row.body.count(b'"verdict"') == 1
    assert record.input.verdict == record.events[0].verdict
    assert record.input.verdict.gate == "permission"


def test_only_real_digests_count_as_the_listings_that_a_record_names():
    first, second = "a" * 32, "0" * 32
    listing = Listing((first,), withheld={"page": "x" * 32}, renamed={"pages": second})
    quoted = Stderr(f'"page":"{second}"')
    assert pages_named(encode([Listed("tools", listing), quoted])) == [first]
    assert pages_named(encode({"input": {"page": second}})) == [second]
