"""The `authenticate` tool, through which a model gets a server in `needs-auth` its sign-in."""

from collections.abc import Mapping
from typing import Any

import trio

from mcpledger.actors.auth.login import SIGN_IN_S, SignInRequest
from mcpledger.actors.endpoint import Endpoint
from mcpledger.actors.transports.base import Credentials
from mcpledger.events.errors import HostError, PermissionDenied, ServerUnavailable
from mcpledger.events.kinds.traffic import CallEnded, CallStarted, Outcome
from mcpledger.events.names import renamed_tools
from mcpledger.events.specs import ServerSpec, Verdict
from mcpledger.gates.approval import command_for
from mcpledger.gates.permissions import Ruling
from mcpledger.host.accounts import Accounts
from mcpledger.host.calling import Invocation, Request
from mcpledger.host.options import HostOptions
from mcpledger.tools.values import Tool, text_result

_NAME = "authenticate"
_OURS = "built-in"  # In place of a definition's hash.


class _Offer:
    """A sign-in that a model asked for. `is_ready` is set once it has a URL, or has failed."""

    def __init__(self) -> None:
        self.url = self.problem = ""
        self.is_ready, self.has_ended = trio.Event(), trio.Event()

    async def show(self, request: SignInRequest) -> None:
        self.url = request.url
        self.is_ready.set()


class SignIn(Accounts):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._sign_ins_offered: dict[str, _Offer] = {}
        self._authenticated_by: dict[str, str] = {}  # Servers, by the full name that this tool has had.

    def tools(self) -> list[Tool]:
        tools = super().tools()
        ours = [tool for tool in map(self._authenticator, self._oauth) if tool and not self._hides(tool)]
        return sorted([*tools, *ours], key=lambda tool: tool.name) if ours else tools

    def _credentials(self, server: str, spec: ServerSpec, endpoint: Endpoint) -> Credentials:
        self._authenticated_by[_full_name(spec.prefix)] = server
        return super()._credentials(server, spec, endpoint)

    def _authenticator(self, server: str) -> Tool | None:
        standing = self._standings.get(server)
        if standing is None or standing.state != "needs-auth" or not self._signs_in_people(server):
            return None
        description = (
            f"The tools of the MCP server {server} are missing because the user has not signed in to it. "
            "Call this to get a URL for the user to open. Once they have finished, its real tools appear."
        )
        schema = {"type": "object", "properties": {}}
        definition = {"name": _NAME, "description": description, "inputSchema": schema}
        return Tool(_full_name(standing.spec.prefix), server, description, schema, _NAME, definition, _OURS)

    def _signs_in_people(self, server: str) -> bool:
        return server in self._oauth and self._oauth[server].settings.needs_person

    def _advice(self, server: str, verdict: Verdict) -> str:
        tool = self._authenticator(server) if verdict.allowed else None
        if tool is None:
            return super()._advice(server, verdict)
        for_model = "" if self._hides(tool) else f"call {tool.name}, or run "
        return f" (to mend: {for_model}{command_for('login', server)})"

    async def _find(self, invocation: Invocation) -> Tool:
        name = invocation.name
        server = self._authenticated_by.get(name, "")
        if server and self._signs_in_people(server) and server in self._registry.owners(name):
            if self._standings[server].state != "needs-auth" and not self._registry.find(name):
                await self._await_listings([server])
            if tool := self._authenticator(server):
                return tool
        return await super()._find(invocation)

    def _holds(self, tool: Tool) -> Verdict | None:
        return None if tool._hash == _OURS else super()._holds(tool)

    def _rule(self, tool: Tool, arguments: Mapping[str, Any]) -> Ruling:
        ruling = super()._rule(tool, arguments)
        if tool._hash == _OURS and ruling.by_mode:
            # It only hands out a URL, and the person who opens that is asked there.
            return Ruling("allow", Verdict(True, "permission", "built-in"), by_mode=True)
        return ruling

    async def _request(self, request: Request) -> dict[str, Any]:
        if request.definition != _OURS:
            return await super()._request(request)
        server, _, name, _, invocation, verdict, _ = request
        if self._journal.failure:
            await self._journal.require_writable()
        number, began = next(self._call_numbers), self._journal.clock.mono_ms()
        outcome: Outcome = "not-sent"
        reason = "the caller cancelled it"
        try:
            await self._record(server, CallStarted(number, name, self._digester.handle(b"{}"), verdict))
            if not verdict.allowed:
                outcome = "denied"
                raise PermissionDenied(
                    f"{name}: {verdict.reason}{self._advice(server, verdict)}", server=server
                )
            url = await self._offer_sign_in(server, invocation.timeout)
            outcome, reason = "answered", ""
        except HostError as error:
            reason = verdict.reason if outcome == "denied" else error.cause
            raise
        finally:
            with trio.CancelScope(shield=True):
                took = self._journal.clock.mono_ms() - began
                await self._record(server, CallEnded(number, name, outcome, took, reason=reason))
        text = (
            f"Ask the user to open this URL in a browser on this machine, and to sign in to {server}:\n\n"
            f"{url}\n\nIts tools appear when they have finished. The URL works for up to {SIGN_IN_S / 60:g} "
            "minutes. If their browser is elsewhere, they can run: "
            + command_for("login --no-browser", server)
        )
        return text_result(text).raw

    async def _offer_sign_in(self, server: str, timeout: float | None) -> str:
        """A model that asks again gets the same URL, since the user may have opened it already."""
        offer = self._sign_ins_offered.get(server)
        if offer is None:
            offer = self._sign_ins_offered[server] = _Offer()
            self._spawn(self._await_user, server, offer)
        with trio.move_on_after(SIGN_IN_S if timeout is None else max(timeout, 0)):
            await offer.is_ready.wait()
        if not offer.url:
            raise ServerUnavailable(offer.problem or "no URL to sign in at came in time", server=server)
        return offer.url

    async def _await_user(self, server: str, offer: _Offer) -> None:
        try:
            await self._sign_in(server, self._oauth_of(server), offer.show, SIGN_IN_S)
        except HostError as error:
            offer.problem = error.cause
        finally:
            del self._sign_ins_offered[server]
            offer.is_ready.set()
            offer.has_ended.set()

    async def _finish_offered_sign_ins(self) -> None:
        """For a host that is about to close, since a URL that it gave out ends with it."""
        for server, offer in list(self._sign_ins_offered.items()):
            await offer.has_ended.wait()
            if offer.problem:
                raise ServerUnavailable(offer.problem, server=server)


def _full_name(prefix: str) -> str:
    return renamed_tools(prefix, [_NAME]).get(_NAME, prefix + _NAME)
