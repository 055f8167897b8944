"""The state store: named values that processes share, grouped by account and project.

The store holds current values only; their history is in the log. Each group has a seal, which lists the
digest of every value and is signed with the state folder's key, so an edited, added or deleted row shows.
A small file beside the database repeats the group's version, so an older or missing database shows too.
"""

import hashlib
import hmac
import os
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from mcpledger.events.errors import ConfigError, LogUnavailable
from mcpledger.store.files import key_file, make_private_folder
from mcpledger.store.sqlite_file import SqliteFile, create_if_missing

DEFAULT_ACCOUNT = "default"
FORMAT = 1
_ACCOUNT_CHARS_MAX = 200
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
CREATE TABLE items (
    project TEXT, account TEXT, name TEXT, value TEXT NOT NULL, PRIMARY KEY (project, account, name)
);
CREATE TABLE seals (
    project TEXT, account TEXT, seal TEXT NOT NULL, signature TEXT NOT NULL, PRIMARY KEY (project, account)
);
PRAGMA user_version = {FORMAT}
"""
_OF_GROUP = "WHERE project = ? AND account = ?"


def checked_account(name: object) -> str:
    """Raises `ConfigError` unless `name` can name an account."""
    if (
        isinstance(name, str)
        and 0 < len(name) <= _ACCOUNT_CHARS_MAX
        and name.isprintable()
        and name == name.strip()
    ):
        return name
    raise ConfigError(
        f"an account's name must be text of 1 to {_ACCOUNT_CHARS_MAX} printable characters, "
        "with no space at either end"
    )


class Group(NamedTuple):
    """The owner of a set of values, which are read and changed together."""

    project: str
    account: str


class Snapshot(NamedTuple):
    """A group's values at one moment. `values` holds only those that match the seal."""

    values: Mapping[str, str] = {}
    lineage: str = ""  # Random. It changes only when the group is started afresh.
    version: int = 0  # Grows with each change; 0 means that there has been none.
    altered: tuple[str, ...] = ()  # Names of the rows that were edited, added or deleted from outside.
    is_outdated: bool = False  # Changes that were once stored are gone.


class _Seal(msgspec.Struct):
    """What a group must hold."""

    lineage: str = ""
    version: int = 0
    digests: dict[str, str] = {}


class SqliteState:
    """The state store in the state folder. Its methods block, and raise `LogUnavailable`.

    Each operation opens its own connection and reads the key again, so it works on the files that are
    there now, whatever has been deleted or restored since the last one.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.db"
        self._key = folder / "digest.key"

    def read(self, group: Group) -> Snapshot:
        """Creates no store where there is none."""
        expected = self._expected_version(group)  # First, since a writer updates it last.
        if not self.path.exists():
            return Snapshot(version=expected, is_outdated=expected > 0)
        with self._connected("read") as db, db.lock:
            db.execute("BEGIN")  # Closing ends it.
            return self._snapshot(db, group, expected)

    def update(self, group: Group, change: Callable[[Snapshot], Mapping[str, str] | None]) -> Snapshot:
        """Replace the group's values with those that `change` returns, atomically and durably.

        No other writer runs meanwhile. If `change` raises or returns None, nothing is written.
        Returns the group as it is afterwards.
        """
        with self._connected("written") as db, db.transaction():
            old = self._snapshot(db, group, self._expected_version(group))
            if (values := change(old)) is None:
                return old
            if old.altered:
                db.execute(f"DELETE FROM items {_OF_GROUP}", group)
            for name in old.values.keys() - values.keys():
                db.execute(f"DELETE FROM items {_OF_GROUP} AND name = ?", (*group, name))
            for name, value in values.items():
                if old.altered or old.values.get(name) != value:
                    db.execute("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?)", (*group, name, value))
            digests = {name: _digest(value.encode()) for name, value in values.items()}
            new = Snapshot(dict(values), old.lineage or secrets.token_hex(8), old.version + 1)
            seal = msgspec.json.encode(_Seal(new.lineage, new.version, digests))
            row = (*group, seal.decode(), self._sign(group, seal))
            db.execute("INSERT OR REPLACE INTO seals VALUES (?, ?, ?, ?)", row)
        # The change is durable already. A version file that lags only notices less.
        with suppress(OSError):
            make_private_folder(self._version_file(group).parent)
            self._version_file(group).write_text(str(new.version), "ascii")
        return new

    def change_token(self, group: Group) -> object:
        """A value that differs whenever the group may have changed. It is cheap, and never raises."""
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, self._expected_version(group)

    def accounts(self, project: str) -> list[str]:
        """The accounts that have values in a project."""
        query = (
            "SELECT account FROM items WHERE project = ? UNION SELECT account FROM seals WHERE project = ?"
        )
        if not self.path.exists():
            return []
        with self._connected("read") as db:
            return [str(account) for (account,) in db.execute(query, (project, project))]

    def _snapshot(self, db: SqliteFile, group: Group, expected: int) -> Snapshot:
        # As bytes, since an edit need not leave valid text.
        query = f"SELECT CAST(name AS BLOB), CAST(value AS BLOB) FROM items {_OF_GROUP}"
        rows = {(name or b"").decode(errors="replace"): value for name, value in db.execute(query, group)}
        query = f"SELECT CAST(seal AS BLOB), CAST(signature AS BLOB) FROM seals {_OF_GROUP}"
        seal = _Seal()
        for text, signature in db.execute(query, group):
            if not hmac.compare_digest(self._sign(group, text).encode(), signature):
                return Snapshot(version=expected, altered=("seal", *sorted(rows)))
            seal = msgspec.json.decode(text, type=_Seal)
        values = {name: row.decode() for name, row in rows.items() if _digest(row) == seal.digests.get(name)}
        altered = tuple(sorted((rows.keys() | seal.digests.keys()) - values.keys()))
        return Snapshot(values, seal.lineage, max(seal.version, expected), altered, seal.version < expected)

    def _sign(self, group: Group, seal: bytes) -> str:
        message = b"state seal " + msgspec.json.encode(group) + seal
        return hmac.new(key_file(self._key), message, "sha256").hexdigest()

    def _version_file(self, group: Group) -> Path:
        return self.path.with_name("state.db-versions") / _digest(msgspec.json.encode(group))

    def _expected_version(self, group: Group) -> int:
        try:
            return int(self._version_file(group).read_bytes())
        except (OSError, ValueError):
            return 0

    @contextmanager
    def _connected(self, verb: str) -> Iterator[SqliteFile]:
        try:
            # Readers open it for writing too, so that whoever closes last empties the write-ahead log.
            is_read_only = self.path.exists() and not os.access(self.path.parent, os.W_OK)
            prepare = None if is_read_only else partial(create_if_missing, self.path, _SCHEMA)
            with closing(SqliteFile(self.path, prepare, fsync=True)) as db:
                if (found := db.value("PRAGMA user_version")) > FORMAT:
                    raise LogUnavailable(f"{self.path} has format {found}. To fix: upgrade mcpledger")
                yield db
        except (sqlite3.Error, OSError) as error:
            cause = f"the state store {self.path} cannot be {verb}: {error}"
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (
                sqlite3.SQLITE_NOTADB,
                sqlite3.SQLITE_CORRUPT,
            ):
                cause += ". To fix: restore it from a backup, or move it away"
            raise LogUnavailable(cause) from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
