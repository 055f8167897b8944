"""The fleet's log in PostgreSQL: the records of many hosts, copied there by `shipper`."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mcpledger.events.errors import ConfigError, LogUnavailable
from mcpledger.store.base import COMMAND, RETENTION, Head, Removals, Row, batch_sizes, page_reader
from mcpledger.store.database import refuse_newer

_ROWS_AT_ONCE = 2_000
_DEFAULT_PARAMETERS = {
    "connect_timeout": 5,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "mcpledger",
}
_RUN_ID = "(SELECT id FROM mcpledger_runs WHERE name = %s)"
_HOST_RUNS = f"SELECT name FROM mcpledger_runs WHERE name !~ '^({RETENTION}|{COMMAND})'"


def is_url(text: str) -> bool:
    return text.startswith(("postgresql://", "postgres://"))


def check_url(url: object) -> None:
    if not (isinstance(url, str) and is_url(url)):
        raise ConfigError("the fleet's log needs a URL that starts with postgresql://")
    if importlib.util.find_spec("psycopg") is None:
        raise ConfigError("PostgreSQL needs psycopg. To fix: install mcpledger with its extra `postgres`")


class Database:
    """A connection whose errors are `LogUnavailable`, and never hold the URL's password."""

    def __init__(self, url: str) -> None:
        check_url(url)
        import psycopg

        self._errors = psycopg.Error
        # libpq would take the rest of a password with a bare @ or / for the host, and quote it in its error.
        try:
            parameters = psycopg.conninfo.conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            parameters = {"host": "@"}
        if any("@" in str(parameters.get(part, "")) for part in ("host", "port", "dbname")):
            raise ConfigError(
                "the fleet's URL cannot be read. To fix: write @, / and % in a password as %40, %2F and %25"
            )
        address = ":".join(str(parameters[part]) for part in ("host", "port") if part in parameters)
        self.name = f"the fleet's log at {address or 'the default host'}/{parameters.get('dbname', '')}"
        with self.translated("reach"):
            # Without an encoding, text comes back as bytes from a SQL_ASCII database.
            options: dict[str, Any] = _DEFAULT_PARAMETERS | parameters | {"client_encoding": "UTF8"}
            self.connection: psycopg.Connection[Any] = psycopg.connect(autocommit=True, **options)

    def query(self, sql: str, values: Sequence[object] | None = None) -> list[Any]:
        with self.translated("use"):
            cursor = self.connection.execute(sql, values, binary=True)
            return cursor.fetchall() if cursor.description else []

    def has_log(self) -> bool:
        if self.query("SELECT to_regclass('mcpledger_log') IS NULL")[0][0]:
            return False
        refuse_newer(self.query("SELECT format FROM mcpledger_log")[0][0], self.name)
        return True

    @contextmanager
    def translated(self, verb: str) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            cause = str(error).strip().partition("\n")[0]
            raise LogUnavailable(f"cannot {verb} {self.name}: {cause}") from None


class PostgresLog:
    """Reads the fleet's log. Its `seq` is its own, in the order in which shipments were committed."""

    def __init__(self, url: str) -> None:
        self._db = Database(url)
        self.page = page_reader(self.page_content, self._db.name)
        try:
            if not self._db.has_log():
                raise LogUnavailable(f"nothing has been shipped to {self._db.name}")
        except BaseException:
            self.close()
            raise

    def runs(self) -> list[str]:
        return [name for (name,) in self._db.query(f"{_HOST_RUNS} ORDER BY id")]

    def last_run(self) -> str | None:
        return next((name for (name,) in self._db.query(f"{_HOST_RUNS} ORDER BY id DESC LIMIT 1")), None)

    def live_runs(self) -> list[str]:
        """The runs that a shipper has reported as live within the last minute."""
        return [name for (name,) in self._db.query(f"{_HOST_RUNS} AND live_until > now() ORDER BY id")]

    def rows(self, run: str | None = None, after: int = 0) -> Iterator[Row]:
        query = (
            "SELECT seq, coalesce(name, ''), body, hash FROM (SELECT * FROM mcpledger_records WHERE seq > %s"
            f" {'' if run is None else f'AND run = {_RUN_ID}'} ORDER BY seq LIMIT %s) AS batch"
            " LEFT JOIN mcpledger_runs ON id = run ORDER BY seq"
        )
        for size in batch_sizes(_ROWS_AT_ONCE):
            batch = self._db.query(query, (after, size) if run is None else (after, run, size))
            yield from map(Row._make, batch)
            if len(batch) < size:
                return
            after = batch[-1][0]

    def segment_start(self, run: str, at: int | None = None) -> int:
        query = f"SELECT max(seq) FROM mcpledger_segments WHERE run = {_RUN_ID} AND seq <= %s"
        return int(self._db.query(query, (run, 2**62 if at is None else at))[0][0] or 0)

    def page_content(self, digest: str) -> bytes | None:
        found = self._db.query("SELECT content FROM mcpledger_pages WHERE digest = %s", (digest,))
        return found[0][0] if found else None

    def page_digests(self) -> list[str]:
        return [digest for (digest,) in self._db.query("SELECT digest FROM mcpledger_pages")]

    def removals(self) -> Removals:
        """The records that hosts' retention removed before they were shipped. The fleet removes none."""
        query = "SELECT name, follows FROM mcpledger_segments JOIN mcpledger_runs ON id = run"
        return Removals(set(self._db.query(f"{query} WHERE follows <> ''")))

    def heads_from(self, source: str, runs: list[str]) -> dict[str, Head]:
        """The heads of all runs from one log, which is found by its path or, if it moved, by its runs."""
        query = (
            "SELECT name, shipped, head FROM mcpledger_runs"
            " WHERE source = %s OR source IN (SELECT source FROM mcpledger_runs WHERE name = ANY(%s))"
        )
        return {run: Head(seq, head.hex()) for run, seq, head in self._db.query(query, (source, runs))}

    def integrity_error(self) -> str:
        return ""

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self._db.translated("read"), self._db.connection.transaction():
            self._db.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield

    def close(self) -> None:
        self._db.connection.close()
