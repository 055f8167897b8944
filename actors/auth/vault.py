"""Storage for sign-ins: encrypted tokens and client secrets, and unencrypted notes."""

import importlib
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio

from mcpledger.actors.auth.failures import AuthFailure
from mcpledger.actors.auth.keys import Key
from mcpledger.actors.auth.notes import FileNote, MemoryNote, Note, name_for
from mcpledger.actors.auth.settings import OAuthSettings, read_settings
from mcpledger.events.errors import ConfigError
from mcpledger.store.clock import off_loop
from mcpledger.store.state import DEFAULT_ACCOUNT

if TYPE_CHECKING:
    from mcp.client.oauth import OAuthStore

Learn = Callable[[Iterable[str]], object]


class Vault:
    """One account's tokens, client secrets and notes. With no account, they stay in this object."""

    def __init__(
        self,
        state: Path,
        account: str | None = DEFAULT_ACCOUNT,
        learn: Learn = list,
        on_open: Callable[[str], object] = str,
    ) -> None:
        """`learn` is told of every secret that passes, and `on_open` of where the key came from."""
        self.key, self.account, self.learn, self._on_open = Key(state), account, learn, on_open
        self.folder = self.key.folder
        if account != DEFAULT_ACCOUNT:  # By digest, since file systems fold case and forbid some names.
            self.folder = self.folder / "accounts" / name_for(account)
        self._notes = self.folder / "notes"
        self._memory_notes: dict[str, MemoryNote] = {}
        self._store: OAuthStore | None = None
        self._opening = trio.Lock()
        self._failure: AuthFailure | None = None

    def note(self, kind: str, *identity: object) -> Note:
        name = f"{name_for(*identity)}.{kind}"
        if self.account is None:
            return self._memory_notes.setdefault(name, MemoryNote())
        return FileNote(self._notes / name)

    def notes_changed_at(self) -> float:
        """The time of the last change to any note, which is that of their folder."""
        try:
            return self._notes.stat().st_mtime
        except OSError:
            return 0.0

    async def store(self) -> "OAuthStore":
        """Open the token store, or raise `AuthFailure`. Concurrent callers share one attempt and deadline."""
        earlier = self._failure
        async with self._opening:
            if self._store is None:
                if self._failure is not None and self._failure is not earlier:
                    raise AuthFailure(str(self._failure), self._failure.outcome)
                try:
                    self._store = await self._open()
                except AuthFailure as failure:
                    self._failure = failure
                    raise
            return self._store

    def issuer_of_entry(self, server: str, url: str, client_id: str) -> Note:
        return self.note("issuer", server, url, client_id)

    def issuer_of_secret(self, url: str, client_id: str) -> Note:
        """The issuer that may get a stored secret. Entries share the secret, so none may change this."""
        return self.note("secret-issuer", url, client_id)

    def has_secret(self, url: str, client_id: str) -> bool:
        return bool(self.note("has-secret", url, client_id).read())

    async def secret(self, url: str, client_id: str) -> str:
        return await self._swap_secret(url, client_id, None) if self.has_secret(url, client_id) else ""

    async def store_secret(self, url: str, settings: OAuthSettings, secret: str) -> None:
        client_id = settings.client_id
        await self._swap_secret(url, client_id, secret)
        self.issuer_of_secret(url, client_id).write(f"{settings.issuer} {settings.auth_server_metadata_url}")
        self.note("has-secret", url, client_id).write("yes")

    async def _swap_secret(self, url: str, client_id: str, new: str | None) -> str:
        """Return the stored secret, and replace it if `new` is given."""
        store = await self.store()
        from mcp.client.oauth import StoreKey

        key = StoreKey(kind="client_secret", id=name_for(url, client_id))
        try:
            old = await store.get(key)
            while new is not None and not await store.compare_and_set(key, old, new, None):
                old = await store.get(key)
        except (OSError, sqlite3.Error) as error:
            raise AuthFailure(f"the store in {self.folder} cannot be used: {error}", "refused") from None
        return old or ""

    async def _open(self) -> "OAuthStore":
        await off_loop(lambda: importlib.import_module("mcp.client.oauth"))
        from mcp.client.oauth import FileOAuthStore, InMemoryOAuthStore

        if self.account is None:
            return InMemoryOAuthStore()
        key = await trio.to_thread.run_sync(self.key.load, abandon_on_cancel=True)
        self.learn([key])
        self._on_open(self.key.source())
        return FileOAuthStore(self.folder, encryption_key=key.encode(errors="surrogateescape"))


def store_client_secret(state: Path, url: str, oauth: Mapping[str, Any], secret: str) -> None:
    """Keep a pre-registered client's secret out of the configuration. Blocks, and raises `ConfigError`."""
    try:
        trio.run(Vault(state).store_secret, url, read_settings(oauth), secret.strip())
    except (AuthFailure, ValueError) as failure:
        raise ConfigError(f"the client secret was not stored: {failure}") from None
