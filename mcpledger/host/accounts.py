"""Signing in and out on request, and keeping in step with the sign-ins of other processes."""

import time
from functools import cached_property, partial
from typing import Literal

from mcpledger.actors.auth.credentials import OAuthContext, OAuthCredentials
from mcpledger.actors.auth.failures import AuthFailure
from mcpledger.actors.auth.helper import HelperCredentials
from mcpledger.actors.auth.login import SIGN_IN_S, Login, Show, SignInRequest, login_name, open_browser
from mcpledger.actors.auth.settings import read_settings
from mcpledger.actors.auth.vault import Vault
from mcpledger.actors.endpoint import Endpoint
from mcpledger.actors.transports.base import Credentials
from mcpledger.config.documents import storable
from mcpledger.events import inputs
from mcpledger.events.errors import ConfigError, PermissionDenied, ServerUnavailable
from mcpledger.events.kinds.auth import TokenKeyRead, TokensRevoked
from mcpledger.events.specs import ServerSpec
from mcpledger.gates.approval import command_for
from mcpledger.gates.planner import PlannedServer
from mcpledger.host.callbacks import consult
from mcpledger.host.gating import Gating
from mcpledger.host.options import HostOptions, SignInCallback
from mcpledger.store.decisions import current_user

_COARSE_MTIME_S = 3  # Within this time, a second change may leave a folder's time as it was.


class Accounts(Gating):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._oauth: dict[str, OAuthCredentials] = {}
        self._glanced: tuple[float, dict[str, str]] = 0.0, {}

    async def login(
        self, server: str, *, sign_in: SignInCallback | None = None, timeout: float = SIGN_IN_S
    ) -> None:
        """Sign in, and wait until connecting has worked or failed. With no callback, this opens a browser.

        Raises `ServerUnavailable` if the sign-in fails, and then the stored tokens are as they were.
        """
        credentials = self._oauth_of(server)
        planned = self._plan.servers[server]
        if planned.blocked:
            fix = planned.verdict.fix and f" (to mend: {planned.verdict.fix})"
            raise PermissionDenied(f"{planned.blocked}: {planned.verdict.reason}{fix}", server=server)
        if credentials.settings.needs_person:
            show = self._showing(sign_in) if sign_in else self._keeper.show or open_browser
            await self._sign_in(server, credentials, show, max(0, timeout))
        if not credentials.settings.needs_person or self._standings[server].state == "idle":
            self._post(server, inputs.Reconnect(current_user()))
        await self._wait_until_settled([server])

    async def logout(self, server: str) -> Literal["revoked", "deleted", "not-signed-in"]:
        """Delete a server's tokens, for every process, and revoke them where its issuer allows that."""
        credentials = self._oauth_of(server)
        credentials.login.interrupt()
        try:
            was_revoked = await credentials.sign_out()
        except AuthFailure as failure:
            raise ServerUnavailable(f"not signed out: {failure}", server=server) from None
        if was_revoked:
            await self._record(server, TokensRevoked())
        self._follow_accounts()
        await self._supervisor.settle()
        return "not-signed-in" if was_revoked is None else "revoked" if was_revoked else "deleted"

    async def _sign_in(self, server: str, credentials: OAuthCredentials, show: Show, timeout: float) -> None:
        credentials.login.interrupt()
        try:
            await credentials.sign_in(show, timeout)
        except AuthFailure as failure:
            raise ServerUnavailable(f"not signed in: {failure}", server=server) from None
        self._follow_accounts()
        await self._supervisor.settle([server])

    def _oauth_of(self, server: str) -> OAuthCredentials:
        self._require_open(server)
        standing = self._standings[self._server_named(server)]
        if server in self._oauth:
            return self._oauth[server]
        if standing.state == "invalid":
            raise ConfigError(standing.reason, server=server)
        cause = {
            "static": "its entry has credentials of its own",
            "helper": "its headersHelper gives its credentials",
        }.get(standing.spec.auth, "only http and sse servers have one")
        raise ConfigError(f"it has no sign-in: {cause}", server=server)

    def _showing(self, callback: SignInCallback) -> Show:
        async def show(request: SignInRequest) -> object:
            try:
                return await consult(callback, request)
            except Exception as error:
                # Only its type: the text could hold the URL, which stays out of the log.
                raise AuthFailure(f"the sign_in callback raised {type(error).__name__}") from None

        return show

    @cached_property
    def _keeper(self) -> OAuthContext:
        callback = self._options.get("sign_in")
        vault = Vault(self._plan.locations.state, self._redactor.learn, self._note_key)
        show = self._showing(callback) if callback else None
        command = partial(command_for, "login")
        return OAuthContext(vault, self._redactor, self._plan.project, self._record, show, command)

    def _note_key(self, source: str) -> None:
        if self._is_open:
            self._journal.observe("", TokenKeyRead(storable(source)))

    def _credentials(self, server: str, spec: ServerSpec, endpoint: Endpoint) -> Credentials:
        self._oauth.pop(server, None)
        if endpoint.headers_helper:
            return HelperCredentials(endpoint.headers_helper, self._redactor)
        if spec.auth != "oauth":
            return super()._credentials(server, spec, endpoint)
        self._oauth[server] = OAuthCredentials(server, endpoint, read_settings(endpoint.oauth), self._keeper)
        return self._oauth[server]

    def _account(self, server: str, planned: PlannedServer) -> str:
        if planned.spec.auth == "oauth" and (settings := read_settings(planned.endpoint.oauth)).needs_person:
            name = login_name(server, planned.endpoint.url, settings)
            return Login(Vault(self._plan.locations.state), name).account()
        return super()._account(server, planned)

    def _glance(self) -> object:
        """One look at a folder, however many servers there are, unless something in it has changed."""
        changed_at = self._keeper.vault.notes_changed_at() if self._oauth else 0.0
        if changed_at != self._glanced[0] or abs(time.time() - changed_at) < _COARSE_MTIME_S:
            self._glanced = changed_at, self._changed_accounts()
        return super()._glance(), self._glanced

    def _on_poll(self) -> None:
        super()._on_poll()
        if self._glanced[1]:
            self._follow_accounts()

    def _changed_accounts(self) -> dict[str, str]:
        """Sign-ins are the user's, not a project's, so they are read from the store and not from commands."""
        found = {server: credentials.account() for server, credentials in self._oauth.copy().items()}
        standings = self._standings.copy()
        return {
            server: account
            for server, account in found.items()
            if server in standings and standings[server].spec.account != account
        }

    def _follow_accounts(self) -> None:
        for server, account in self._changed_accounts().items() if self._is_open else ():
            credentials = self._oauth[server]
            credentials.login.notice()
            self._post(server, inputs.AccountChanged(account, credentials.login.who()))
