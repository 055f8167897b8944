"""The contract of all stores, on SQLite."""

from types import SimpleNamespace

import pytest

from mcpledger.store.sqlite import SqliteLog
from tests.store.contract import *  # noqa: F403
from tests.store.logs import sql


@pytest.fixture
def store(path):
    names = {"records": "records", "runs": "runs", "pages": "pages", "origin": ""}
    return SimpleNamespace(
        publish=lambda _path: None,
        address=path,
        open=lambda: SqliteLog(path),
        execute=lambda statement: sql(path, statement.format(**names)),
    )
