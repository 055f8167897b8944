"""The checks that every test relies on can fail."""

import sqlite3
from contextlib import closing

import pytest

from tests.conftest import TRACEBACK, check_log
from tests.support import hosting


@pytest.mark.unreplayable
async def test_a_log_whose_records_are_skipped_does_not_pass(request):
    async with hosting() as (host, _):
        await host.call("mcp__s__echo")
    check_log(host.log_path, request.node)
    with closing(sqlite3.connect(host.log_path)) as database, database:
        database.execute("DELETE FROM records WHERE seq = 1")  # Replay can begin only at a run's header.
    with pytest.raises(AssertionError, match="could not be replayed"):
        check_log(host.log_path, request.node)


def test_only_a_servers_quoted_traceback_is_let_through():
    quoted = "error: s failed; stderr: Traceback (most recent call last):\n"
    assert not TRACEBACK.search(quoted)
    assert TRACEBACK.search(quoted + "Traceback (most recent call last):\n")
    assert TRACEBACK.search(quoted + "  + Exception Group Traceback (most recent call last):\n")
