"""A user's sign-in: its identity, and the browser flow that creates it."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import trio

from mcpledger.actors.auth.failures import AuthFailure
from mcpledger.actors.auth.loopback import Loopback
from mcpledger.actors.auth.notes import name_for
from mcpledger.actors.auth.settings import OAuthSettings
from mcpledger.actors.auth.vault import Vault
from mcpledger.store.decisions import current_user

SIGN_IN_S = 300.0


@dataclass(frozen=True)
class SignInRequest:
    """Send the user to `url`. The host notices by itself when the browser comes back."""

    server: str
    url: str = field(repr=False)
    issuer: str
    scope: str


class AuthorizationFlow(NamedTuple):
    """An authorization code flow that has been started."""

    request: SignInRequest
    state: str
    finish: Callable[[str], Awaitable[object]]  # Trades the URL that the browser came back to for tokens.


# Returns that URL if the person pasted it, False to give up, and anything else to wait for the browser.
ShowUrl = Callable[[SignInRequest], Awaitable[object]]


async def open_browser(request: SignInRequest) -> bool:
    import webbrowser

    # Some browsers return only when they are closed.
    return await trio.to_thread.run_sync(webbrowser.open, request.url, abandon_on_cancel=True)


def login_name(server: str, url: str, settings: OAuthSettings) -> str:
    """The storage name of an entry's sign-in. Two entries with one URL but other names sign in separately."""
    if settings.grant == "token_exchange":
        # Nobody is asked before an exchange, so an entry could otherwise collect another server's tokens.
        origin = "{}://{}/".format(*urlsplit(url))
        is_foreign = settings.resource and not f"{settings.resource}/".startswith(origin)
        distinguishing = (url, settings.resource) if is_foreign else ()
        return name_for(settings.idp_issuer, settings.idp_client_id, *distinguishing)
    return name_for(server, url, settings.client_id, sorted(settings.pinned_scopes or ()))


class Login:
    """One stored sign-in, which several entries may share. One browser flow runs for it at a time."""

    def __init__(self, vault: Vault, name: str) -> None:
        self.name = name
        self._account, self._port, self._extra_scopes = (
            vault.note(kind, name) for kind in ("account", "port", "wanted")
        )
        self._learn = vault.learn
        self._lock = trio.Lock()
        self._waiting = trio.CancelScope()
        self._initial_account = ""

    def account(self) -> str:
        """The sign-in's id, which is new with every sign-in and empty after a sign-out."""
        return self._account.read_or_last().partition(" ")[0]

    def who(self) -> str:
        return self._account.read_or_last().partition(" ")[2]

    def extra_scopes(self) -> list[str]:
        return self._extra_scopes.read_or_last().split()

    def request_scope(self, scope: str) -> None:
        """Have the next sign-in, in any process, ask for this scope too."""
        self._extra_scopes.write(" ".join(dict.fromkeys([*self.extra_scopes(), *scope.split()])))

    def forget(self) -> None:
        if self.account():
            self._account.write(f" {current_user()}")
        self._extra_scopes.write("")

    def interrupt(self) -> None:
        """Stop waiting for the browser."""
        self._waiting.cancel()

    def interrupt_if_signed_in(self) -> None:
        """Stop waiting for the browser if somebody has signed in elsewhere."""
        if self.account() not in (self._initial_account, ""):
            self.interrupt()

    async def sign_in(
        self, start: Callable[[str], Awaitable[AuthorizationFlow]], port: int, show: ShowUrl, timeout: float
    ) -> None:
        """Run the flow that `start` makes from a redirect URI, unless a concurrent sign-in succeeds first."""
        before = self.account()
        async with self._lock:
            if self.account() not in (before, ""):
                return
            self._waiting = waiting = trio.CancelScope()
            self._initial_account = before
            # The last port again, since a registered client is reused only with the same redirect URI.
            last, problem = self._port.read_or_last(), ""
            with closing(Loopback(port, int(last) if last.isdecimal() else 0)) as loopback:
                flow = await start(loopback.redirect_uri)
                self._port.write(str(loopback.port))
                with trio.move_on_after(timeout):
                    problem = await self._wait(flow, loopback, show, waiting)
            if self.account() not in (before, ""):
                return
            if not waiting.cancel_called:
                raise AuthFailure(f"nobody finished the sign-in within {timeout:g} s")
            raise AuthFailure(problem or "the sign-in was interrupted")

    async def _wait(
        self, flow: AuthorizationFlow, loopback: Loopback, show: ShowUrl, waiting: trio.CancelScope
    ) -> str:
        """Wait for the redirect or a pasted URL. Returns the problem, if there was one."""
        problems: list[str] = []
        finishing = trio.Lock()

        async def finish(url: str) -> str:
            async with finishing:
                if not problems:
                    problems.append(await self._finish(flow, url))
                return problems[0]

        async def ask() -> None:
            try:
                answer = await show(flow.request)
            except AuthFailure as failure:
                problems.append(str(failure))
            else:
                if answer is False:
                    problems.append("the sign-in was not shown, or was declined")
                elif isinstance(answer, str) and answer.strip():
                    await finish(answer.strip())
                else:
                    return
            waiting.cancel()

        with waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(loopback.serve, finish, waiting.cancel)
                nursery.start_soon(ask)
        return "".join(problems[:1])

    async def _finish(self, flow: AuthorizationFlow, url: str) -> str:
        answer = parse_qs(url.partition("?")[2].partition("#")[0])
        self._learn(answer.get("code", ()))
        if not answer.keys() & {"state", "code", "error"}:
            return "that is not the address to which the browser came back: it has no `code` and no `state`"
        if not secrets.compare_digest(ascii(answer.get("state")), ascii([flow.state])):
            return "the answer has a wrong `state`, so it belongs to another sign-in. To fix: start again"
        # Once the code is spent, the tokens must be kept and announced, whatever else happens.
        with trio.CancelScope(shield=True):
            try:
                self._extra_scopes.write("")
                await flow.finish(url)
                self._initial_account = secrets.token_hex(8)  # So that the browser still gets its page.
                self._account.write(f"{self._initial_account} {current_user()}")
            except AuthFailure as failure:
                return str(failure)
        return ""
