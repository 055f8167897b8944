"""One request of a client while the host works on it, with its progress and its questions.

A client of the handshake era is sent a question as a request. One of revision 2026-07-28 gets it as an
`input_required` result and asks again, so the work is a task that outlives any one request.
"""

import itertools
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from trio.lowlevel import ParkingLot

from mcpledger.actors.codec.encoder import dump_json, quoted, unquoted
from mcpledger.events.errors import HostError
from mcpledger.host.call import Call
from mcpledger.tools.server_requests import ElicitRequest
from mcpledger.tools.values import Progress

Context = ServerRequestContext[Any, Any]
Result = dict[str, Any]
Work = Callable[[Call], Awaitable[Result]]

ANSWER_WAIT_S = 900  # For a client that was given a question to come back.
_UNANSWERED_MAX = 256
_PROGRESS_BACKLOG_MAX = 256  # A client that reads too slowly misses the oldest.
_SHOWN_CHARS_MAX = 4_000


def is_modern(context: Context) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def session_of(context: Context) -> str:
    """Empty over stdio, which has one client, and in revision 2026-07-28, which has no sessions."""
    return context.request.headers.get("mcp-session-id", "") if context.request else ""


class Exchange:
    def __init__(self, context: Context, call: Call, server: str, names_server: bool) -> None:
        self.context, self.call, self.server = context, call, server
        self.request = _essence(context)
        self.scope = trio.CancelScope()
        self._names_server = names_server
        self._outcome: Result | Exception | None = None
        self._progress: deque[Progress] = deque(maxlen=_PROGRESS_BACKLOG_MAX)
        self._reached = -math.inf
        self._numbers = itertools.count(1)
        self._questions: dict[str, Result] = {}
        self._answers: dict[str, Result] = {}
        self._news = ParkingLot()
        call.progress = self._report
        call.client = self

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    async def wait_ended(self) -> None:
        while not self.has_ended:
            await self._news.park()

    async def run(self, work: Work) -> None:
        outcome: Result | Exception = MCPError(types.INTERNAL_ERROR, "The request was given up")
        try:
            with self.scope:
                outcome = await work(self.call)
        except Exception as error:
            outcome = error
        finally:
            self._outcome = outcome
            self._news.unpark_all()

    async def attend(self, context: Context) -> Result | None:
        """The result, or None if there are questions first."""
        self.context, self._reached = context, -math.inf
        answers = (context.params or {}).get("inputResponses") or {}
        for key in answers.keys() & self._questions.keys():
            del self._questions[key]
            self._answers[key] = answers[key]
        self._news.unpark_all()
        while True:
            if self._progress:
                step = self._progress.popleft()
                # It must rise, though a call that is continued or sent again counts from the start.
                self._reached = max(step.progress, math.nextafter(self._reached, math.inf))
                await context.session.report_progress(self._reached, step.total, step.message or None)
            elif isinstance(self._outcome, Exception):
                raise self._outcome
            elif self._outcome is not None or self._questions:
                return self._outcome
            else:
                await self._news.park()

    def input_required(self, state: str) -> Result:
        return {"resultType": "input_required", "inputRequests": dict(self._questions), "requestState": state}

    async def elicit(self, request: ElicitRequest) -> Result:
        # The client names the gateway as the asker, and its user must know who really gets the answer.
        asker = f"{request.server} asks: " if self._names_server else ""
        params: Result = {"mode": request.mode, "message": asker + request.message}
        if request.mode == "form":
            params["requestedSchema"] = request.schema
        else:
            params["url"] = request.url
            if not is_modern(self.context):
                params["elicitationId"] = request.elicitation_id or secrets.token_hex(8)
        answer = await self._ask(params)
        # With `content`, it cannot be taken for the fields of a form that has one called "action".
        return {"action": answer.get("action"), "content": answer.get("content")}

    async def confirm(self, tool: str, arguments: Mapping[str, Any], reason: str) -> bool:
        shown = dump_json(arguments, indent=2, ensure_ascii=False)
        if len(shown) > _SHOWN_CHARS_MAX:
            shown = f"{shown[:_SHOWN_CHARS_MAX]}\n[and {len(shown) - _SHOWN_CHARS_MAX:,} more characters]"
        message = f"Allow this call to {tool}? You are asked because {reason}.\n{shown}"
        schema = {"type": "object", "properties": {}}
        answer = await self._ask({"mode": "form", "message": message, "requestedSchema": schema})
        return answer.get("action") == "accept"

    async def _ask(self, params: Result) -> Result:
        mode = params["mode"]
        needed = types.ClientCapabilities.model_validate({"elicitation": {mode: {}}})
        if not self.context.session.check_client_capability(needed):
            raise HostError(f"the client cannot be asked: it has not declared {mode} elicitation")
        try:
            request = types.ElicitRequest.model_validate({"params": quoted(params)})
            if is_modern(self.context):
                return await self.ask_in_result("elicitation/create", params)
            metadata = ServerMessageMetadata(related_request_id=self.context.request_id)
            result = await self.context.session.send_request(request, types.ElicitResult, metadata=metadata)
        except (MCPError, ValidationError) as error:
            # Only its type: the text could hold what a person typed, which stays out of the log.
            raise HostError(f"asking the client failed with {type(error).__name__}") from None
        answer: Result = unquoted(result.model_dump(by_alias=True, exclude_none=True))
        return answer

    async def ask_in_result(self, method: str, params: Result) -> Result:
        """Ask a stateless client through an `input_required` result, and wait for its retry."""
        key = f"question-{next(self._numbers)}"
        self._questions[key] = {"method": method, "params": params}
        self._news.unpark_all()
        try:
            while key not in self._answers:
                if self.has_ended:
                    raise HostError("the client's request ended before it answered")
                await self._news.park()
            return self._answers.pop(key)
        finally:
            self._questions.pop(key, None)

    def _report(self, progress: Progress) -> None:
        self._progress.append(progress)
        self._news.unpark_all()


class Exchanges:
    def __init__(self, spawn: Callable[..., None], *, names_servers: bool) -> None:
        self._spawn, self._names_servers = spawn, names_servers
        self._open: dict[Exchange, None] = {}
        self._unanswered: dict[str, Exchange] = {}

    async def serve(self, context: Context, call: Call, server: str, work: Work) -> Result:
        """Cancelling this cancels the work."""
        state = (context.params or {}).get("requestState") if is_modern(context) else None
        if state is None:
            exchange = Exchange(context, call, server, self._names_servers)
            self._spawn(self._run, exchange, work)
        else:
            exchange = self._resumed(state, context)
        try:
            result = await exchange.attend(context)
        except BaseException:
            exchange.scope.cancel()
            raise
        return exchange.input_required(self._set_aside(exchange)) if result is None else result

    def open_on(self, server: str) -> list[Exchange]:
        return [exchange for exchange in self._open if exchange.server == server]

    async def ask_any(self, request: ElicitRequest) -> Result:
        """A server on stdio does not say which call its question is about. It must not reach a stranger."""
        callers = self.open_on(request.server)
        contexts = (exchange.context for exchange in callers)
        clients = {session_of(context) or id(context.request) for context in contexts}
        if len(clients) != 1:
            raise HostError("nothing says which client this question is for")
        return await callers[-1].elicit(request)

    async def _run(self, exchange: Exchange, work: Work) -> None:
        self._open[exchange] = None
        try:
            await exchange.run(work)
        finally:
            del self._open[exchange]

    def _set_aside(self, exchange: Exchange) -> str:
        """The state is a random name that works once. All that it stands for stays here."""
        if len(self._unanswered) >= _UNANSWERED_MAX:
            self._unanswered.pop(next(iter(self._unanswered))).scope.cancel()
        exchange.scope.deadline = trio.current_time() + ANSWER_WAIT_S
        state = secrets.token_urlsafe(24)
        self._unanswered[state] = exchange
        return state

    def _resumed(self, state: str, context: Context) -> Exchange:
        exchange = self._unanswered.get(state)
        if exchange is None or exchange.request != _essence(context) or exchange.scope.cancel_called:
            raise MCPError(types.INVALID_PARAMS, "This requestState has expired, or is for another request")
        del self._unanswered[state]
        exchange.scope.deadline = math.inf
        return exchange


def _essence(context: Context) -> tuple[object, ...]:
    params = context.params or {}
    return context.method, params.get("name"), params.get("uri"), params.get("arguments") or {}
