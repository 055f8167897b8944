"""A call's way from its caller, through the gates, to its server's actor and back."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from mcpledger.actors.codec.facts import object_at
from mcpledger.actors.machine.transitions import CONNECTING
from mcpledger.actors.services import Caller
from mcpledger.events import errors, inputs
from mcpledger.events.records import encode
from mcpledger.events.specs import CALL_TOOL, Listing, Verdict
from mcpledger.host.core import Core, suggestion
from mcpledger.host.options import HostOptions
from mcpledger.tools.values import Progress, Tool, ToolResult

_DEFINITION_TRIES = 3
_LISTING_WAIT_S = 5


class DefinitionChanged(errors.PermissionDenied):
    """The tool changed between the gates and the wire, so the gates must see it again."""


_ERRORS: dict[str, type[errors.HostError]] = {
    "denied": errors.PermissionDenied,
    "changed": DefinitionChanged,
    "unavailable": errors.ServerUnavailable,
    "unknown": errors.OutcomeUnknown,
    "timeout": errors.CallTimeout,
    "log": errors.LogUnavailable,
}


@dataclass(slots=True)
class Invocation:
    """One request as it passes the parts of the host, which may change it."""

    name: str
    arguments: Mapping[str, Any]
    timeout: float | None = None
    progress: Callable[[Progress], object] | None = None
    meta: dict[str, Any] = field(default_factory=dict)  # Sent in `_meta`.
    notes: dict[str, Any] = field(default_factory=dict)  # For the parts' own use. It stays in this process.


class Request(NamedTuple):
    """Any request on a caller's behalf, once the gates have seen it."""

    server: str
    method: str
    name: str  # Its tool, prompt or URI, or else empty.
    params: dict[str, Any]
    invocation: Invocation
    verdict: Verdict = Verdict()
    definition: str = ""  # The hash of the tool that the gates saw.


class Calling(Core):
    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self._call_numbers = itertools.count(1)

    def tools(self) -> list[Tool]:
        """Every tool that may be offered to a model now, by name."""
        self._refresh_lists()
        return self._registry.offered()

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> ToolResult:
        """Call a tool. `timeout` replaces the server's wall-clock limit; `progress` must not block."""
        return await self._call(Invocation(name, {} if arguments is None else arguments, timeout, progress))

    async def _call(self, invocation: Invocation) -> ToolResult:
        if not isinstance(invocation.arguments, (dict, Mapping)):
            raise TypeError(f"a tool's arguments are a mapping, not {type(invocation.arguments).__name__}")
        self._require_open()
        for _ in range(_DEFINITION_TRIES - 1):
            try:
                return await self._call_tool(await self._find(invocation), invocation)
            except DefinitionChanged:
                continue
        return await self._call_tool(await self._find(invocation), invocation)

    async def _call_tool(self, tool: Tool, invocation: Invocation) -> ToolResult:
        verdict = await self._permit(tool, invocation)
        params = {"name": tool.own_name, "arguments": dict(invocation.arguments)}
        result = await self._request(
            Request(tool.server, CALL_TOOL, tool.own_name, params, invocation, verdict, tool._hash)
        )
        return ToolResult(result)

    async def _permit(self, tool: Tool, invocation: Invocation) -> Verdict:
        raise NotImplementedError

    @trio.lowlevel.enable_ki_protection
    async def _request(self, request: Request) -> dict[str, Any]:
        server, method, name, params, invocation, verdict, definition = request
        await trio.lowlevel.checkpoint_if_cancelled()
        self._require_open(server)
        if self._journal.failure:
            try:
                await self._journal.require_writable()
            except errors.LogUnavailable as error:
                raise errors.LogUnavailable(error.cause, server=server) from None
            self._require_open(server)
        encoded, timeout, report = encode(params), invocation.timeout, invocation.progress
        timeout_ms = None if timeout is None or timeout > 1e9 else max(0, math.ceil(timeout * 1000))
        name = name.encode(errors="replace").decode()
        logged_name = name if method == "tools/call" else self._redactor.redact(name)
        number = next(self._call_numbers)
        asked = inputs.Call(
            number, logged_name, self._digester.handle(encoded), verdict, definition, method, timeout_ms
        )
        caller = Caller(name, encoded, invocation.meta, report and _reporter(report), invocation)
        actor = self._supervisor.actor(server)
        actor.call(asked, caller)
        try:
            await caller.done.wait()
        except BaseException:
            actor.post(inputs.Cancel(number))
            raise
        assert caller.answer is not None
        if caller.answer.failure is None:
            result: dict[str, Any] = caller.reply["result"]
            return result
        cause = f"{logged_name or method}: {caller.answer.reason}"
        if caller.answer.failure == "error":
            error_object = object_at(caller.reply, "error")
            raise errors.ServerError(
                cause, server=server, code=error_object.get("code"), data=error_object.get("data")
            )
        raise _ERRORS[caller.answer.failure](cause + self._advice(server, verdict), server=server)

    def _advice(self, server: str, verdict: Verdict) -> str:
        """How to go on after a call that could not be made."""
        standing = self._standings.get(server)
        fix = verdict.fix if not verdict.allowed else standing.fix if standing else ""
        return f" (to mend: {fix})" if fix else ""

    def _refresh_lists(self) -> None:
        if self._is_open:
            for actor in self._supervisor.actors.values():
                actor.refresh()

    async def _find(self, invocation: Invocation) -> Tool:
        name = invocation.name
        if tool := self._registry.find(name):
            return tool
        server = "".join(self._registry.owners(name))
        if server:
            started = trio.current_time()
            with trio.move_on_after(math.inf if invocation.timeout is None else max(0, invocation.timeout)):
                await self._await_listings([server])
            if invocation.timeout is not None:
                invocation.timeout -= trio.current_time() - started
            if tool := self._registry.find(name):
                return tool
            if server in self._standings:
                await self._explain_absence(server, invocation)
        offered = (tool.name for tool in self._registry.offered())
        raise errors.UnknownTool(f"no tool is named {name!r}{suggestion(name, offered)}", server=server)

    async def _await_listings(self, servers: list[str]) -> None:
        """A name that is not known yet may be on its way: its server may be idle, connecting or listing."""
        for server in servers:
            self._supervisor.actor(server).refresh()
            if self._standings[server].state in ("idle", "failed"):
                self._post(server, inputs.Start())
        await self._wait_until_settled(servers)
        with trio.move_on_after(_LISTING_WAIT_S):
            while any(self._supervisor.actor(server).is_listing_tools for server in servers):
                await self._journal.committed.park()

    async def _explain_absence(self, server: str, invocation: Invocation) -> None:
        """Raises if it is the server's doing that a tool is missing."""
        standing = self._standings[server]
        name = invocation.name.removeprefix(standing.spec.prefix)[:256]
        if standing.state in CONNECTING:
            raise errors.ServerUnavailable(
                f"{name}: still {standing.state} when the time was up", server=server
            )
        if standing.state != "connected":
            # The machine puts the attempt on record, and says why it cannot be made.
            await self._request(Request(server, "tools/call", name, {"name": name}, invocation))
        if standing.reason:
            raise errors.ServerUnavailable(standing.reason, server=server)
        if flaw := standing.known.listings.get("tools", Listing()).withheld.get(name):
            raise errors.UnknownTool(f"{name} is withheld: {flaw}", server=server)


def require_plain(report: object) -> None:
    if inspect.iscoroutinefunction(report):
        raise TypeError("progress must be a plain function: nothing waits for it")


def _reporter(report: Callable[[Progress], object]) -> Callable[[dict[str, Any]], None]:
    require_plain(report)

    def on_progress(params: dict[str, Any]) -> None:
        # It runs in the server's reader, and a broken progress bar is no reason to lose the call.
        with suppress(Exception, SystemExit):
            report(Progress._of(params))

    return on_progress
