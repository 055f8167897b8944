"""A person's sign-in: whose it is, and the trip through the browser that makes one."""

import secrets
from collections.abc import Awaitable, Callable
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
    request: SignInRequest
    state: str
    finish: Callable[[str], Awaitable[object]]  # Trades the URL that the browser came back to for tokens.


# Returns that URL if the person pasted it, False to give up, and anything else to wait for the browser.
Show = Callable[[SignInRequest], Awaitable[object]]


async def open_browser(request: SignInRequest) -> bool:
    import webbrowser

    # Some browsers return only when they are closed.
    return await trio.to_thread.run_sync(webbrowser.open, request.url, abandon_on_cancel=True)


def login_name(server: str, url: str, settings: OAuthSettings) -> str:
    """Entries share a sign-in if they agree on all of this. Two names for one URL are two accounts."""
    if settings.grant == "token_exchange":
        # Nobody is asked before an exchange, so an entry could otherwise collect another server's tokens.
        origin = "{}://{}/".format(*urlsplit(url))
        is_foreign = settings.resource and not f"{settings.resource}/".startswith(origin)
        apart = (url, settings.resource) if is_foreign else ()
        return name_for(settings.idp_issuer, settings.idp_client_id, *apart)
    return name_for(server, url, settings.client_id, sorted(settings.pinned_scopes or ()))


class Login:
    def __init__(self, vault: Vault, name: str) -> None:
        self.name = name
        self._account, self._port, self._wanted = (
            vault.note(kind, name) for kind in ("account", "port", "wanted")
        )
        self._learn = vault.learn
        self._turn = trio.Lock()
        self._waiting = trio.CancelScope()
        self._began_as = ""

    def account(self) -> str:
        """New with every sign-in, and empty after a sign-out."""
        return self._account.glance().partition(" ")[0]

    def who(self) -> str:
        return self._account.glance().partition(" ")[2]

    def wanted_scopes(self) -> list[str]:
        return self._wanted.glance().split()

    def want(self, scope: str) -> None:
        """The next sign-in, in whichever process, asks for this too."""
        self._wanted.write(" ".join(dict.fromkeys([*self.wanted_scopes(), *scope.split()])))

    def forget(self) -> None:
        if self.account():
            self._account.write(f" {current_user()}")
        self._wanted.write("")

    def interrupt(self) -> None:
        """Stop waiting for the browser."""
        self._waiting.cancel()

    def notice(self) -> None:
        """If somebody has signed in elsewhere, there is nothing left to wait for."""
        if self.account() not in (self._began_as, ""):
            self.interrupt()

    async def sign_in(
        self, start: Callable[[str], Awaitable[AuthorizationFlow]], port: int, show: Show, timeout: float
    ) -> None:
        """`start` takes the redirect URI. Whoever waits behind a sign-in that works needs none."""
        before = self.account()
        async with self._turn:
            if self.account() not in (before, ""):
                return
            self._waiting = waiting = trio.CancelScope()
            self._began_as = before
            # The last port again, since a registered client is reused only with the same redirect URI.
            last, problem = self._port.glance(), ""
            with Loopback(port, int(last) if last.isdecimal() else 0) as loopback:
                trip = await start(loopback.redirect_uri)
                self._port.write(str(loopback.port))
                with trio.move_on_after(timeout):
                    problem = await self._wait(trip, loopback, show, waiting)
            if self.account() not in (before, ""):
                return
            if not waiting.cancel_called:
                raise AuthFailure(f"nobody finished the sign-in within {timeout:g} s")
            raise AuthFailure(problem or "the sign-in was interrupted")

    async def _wait(
        self, trip: AuthorizationFlow, loopback: Loopback, show: Show, waiting: trio.CancelScope
    ) -> str:
        """Returns what went wrong, if anything is known to have."""
        problems: list[str] = []
        only_one = trio.Lock()

        async def finish(url: str) -> str:
            async with only_one:
                if not problems:
                    problems.append(await self._finish(trip, url))
                return problems[0]

        async def ask() -> None:
            try:
                answer = await show(trip.request)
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

    async def _finish(self, trip: AuthorizationFlow, url: str) -> str:
        answer = parse_qs(url.partition("?")[2].partition("#")[0])
        self._learn(answer.get("code", ()))
        if not answer.keys() & {"state", "code", "error"}:
            return "that is not the address to which the browser came back: it has no `code` and no `state`"
        if not secrets.compare_digest(ascii(answer.get("state")), ascii([trip.state])):
            return "the answer has a wrong `state`, so it belongs to another sign-in; start again"
        # Once the code is spent, the tokens must be kept and announced, whatever else happens.
        with trio.CancelScope(shield=True):
            try:
                self._wanted.write("")
                await trip.finish(url)
                self._began_as = secrets.token_hex(8)  # The browser is still owed its page.
                self._account.write(f"{self._began_as} {current_user()}")
            except AuthFailure as failure:
                return str(failure)
        return ""
