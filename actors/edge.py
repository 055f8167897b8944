"""Where one attempt meets its transport: bytes become facts and handles, and effects become bytes."""

import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
import trio

from mcpledger.actors.codec import decoder, encoder, facts, listings
from mcpledger.actors.codec.facts import object_at, request_number, text_at
from mcpledger.actors.machine.calls import INPUT_CAPABILITIES
from mcpledger.actors.server_output import Coalescer, OutputRecorder, RateLimiters
from mcpledger.actors.services import Caller, Services
from mcpledger.events import inputs
from mcpledger.events.effects import Send
from mcpledger.events.kinds import Event
from mcpledger.events.kinds.lifecycle import ProcessEnded
from mcpledger.events.specs import Handle

_UNASKED_BYTES = 128
_KEYS_MAX = 1_000  # Distinct notifications within one window.
_ANSWER = re.compile(rb'\A\{[^{]{0,80}"(result|error)"')
_ENVELOPE = {"jsonrpc", "id", "error"}
_CHANGES = {f"notifications/{topic}/list_changed" for topic in ("tools", "prompts", "resources")}


class Received(NamedTuple):
    """What travels beside an input and stays out of its record."""

    message: dict[str, Any]
    data: bytes


class Mailbox(Protocol):
    def post(self, given: inputs.Input, payload: Any = None) -> None: ...

    def observe(self, *events: Event) -> None: ...

    async def room(self) -> None: ...


class Edge:
    """The `Sink` of one attempt's transport."""

    def __init__(
        self, attempt: int, mailbox: Mailbox, services: Services, rations: RateLimiters, nursery: trio.Nursery
    ) -> None:
        self.attempt = attempt
        self.awaited: dict[int, tuple[str, Caller | None]] = {}  # By request: its method and caller.
        self.cursors: dict[str, Any] = {}
        self.listened: Send | None = None  # The last `subscriptions/listen`.
        self.question_ids: dict[int, Any] = {}
        self.challenge = ""  # The last `WWW-Authenticate` header.
        self.token_ms: int | None = None
        self.room = mailbox.room
        self._post, self._observe = mailbox.post, mailbox.observe
        self._services, self._limits = services, services.limits
        self._session = ""
        self._unasked = rations.messages
        self._questions = 0
        self._their_ids: deque[int | None] = deque(maxlen=self._limits.questions_max)
        self._coalescer = Coalescer(nursery)
        self._chatter = OutputRecorder(
            mailbox.observe, self._coalescer, rations.text, services.redactor, self._limits
        )
        self.stderr = self._chatter.stderr

    def scrub(self, text: str) -> str:
        """Secrets go before the text is cut, or the cut could leave half of one."""
        clean = self._services.redactor.redact(text[: 16 * self._limits.text_chars_max])
        if len(self._session) >= 8:
            clean = clean.replace(self._session, "[session]")
        return clean[: self._limits.text_chars_max].encode(errors="replace").decode()

    def opened(self, *, pid: int = 0, started: float = 0.0, route: str = "") -> None:
        self._post(inputs.Opened(self.attempt, pid, started, self.scrub(route), self.token_ms))

    def lost(self, cause: str, *, permanent: bool = False, exit_code: int | None = None) -> None:
        self._chatter.flush()
        self._post(
            inputs.Lost(self.attempt, self.scrub(cause), permanent, exit_code, self._chatter.stderr_tail)
        )

    def process_ended(self, pid: int, step: Literal["exit", "stdin", "term", "kill"]) -> None:
        self._chatter.flush()
        self._observe(ProcessEnded(pid, step))

    def session_began(self, session: str) -> None:
        self._session = session

    def accepted(self, exchange: int) -> None:
        self._post(inputs.Accepted(self.attempt, exchange))

    def broken(
        self,
        exchange: int,
        cause: str,
        *,
        sent: bool = True,
        permanent: bool = False,
        resumable: bool = False,
        retry_ms: int | None = None,
        messages: int = 0,
        clean: bool = False,
    ) -> None:
        if not resumable:
            self.awaited.pop(exchange, None)
        about = (self.scrub(cause), sent, permanent, resumable, retry_ms, messages, clean)
        self._post(inputs.Broken(self.attempt, exchange, *about))

    def rejected(self, exchange: int | None, status: int, body: bytes, challenge: str = "") -> None:
        self.awaited.pop(exchange or 0, None)
        self.challenge = challenge or self.challenge
        try:
            message = decoder.decode(body, self._limits.nesting_max)
        except (decoder.NotJson, decoder.TooDeep):
            message = None
        error = object_at(message, "error")
        # Gateways have `error` objects of their own, and those say nothing of whether a call ran.
        is_rpc = type(error.get("code")) is int and (error["code"] < 0 or "jsonrpc" in message)
        text = "" if is_rpc else " ".join(self.scrub(body.decode(errors="replace")).split())[:300]
        rpc_error = facts.rpc_error(error, self.scrub) if is_rpc else None
        given = inputs.Rejected(
            self.attempt, exchange, status, text, rpc_error, facts.challenge(challenge, self.scrub)
        )
        self._post(given, Received(message if is_rpc else {}, body))

    def oversize(self, head: bytes, tail: bytes, exchange: int | None = None) -> None:
        cause = f"it sent a message over the limit of {self._limits.message_bytes_max} bytes"
        self._unreadable(exchange or decoder.request_of(head, tail), cause, "too-large")

    def message(self, data: bytes, exchange: int | None = None) -> bool:
        if b"{" not in data:
            self._noise(data)
            return False
        try:
            value = decoder.decode(data, self._limits.nesting_max)
        except decoder.TooDeep:
            cause = f"it sent a message nested deeper than the limit of {self._limits.nesting_max}"
            self._unreadable(exchange or decoder.request_of(data, data), cause, "too-deep")
            return True
        except decoder.NotJson:
            return self._salvage(data, exchange)
        if type(value) is list and value and all(type(part) is dict for part in value):
            answers = [self._take(part, msgspec.json.encode(part), exchange) for part in value]
            return any(answers)
        return self._take(value, data, exchange)

    def _take(self, message: Any, data: bytes, exchange: int | None) -> bool:
        if type(message) is not dict:
            self._noise(data)
        elif isinstance(method := message.get("method"), str) and "result" not in message:
            if message.get("id") is None:
                self._notified(method, Received(message, data))
            elif not self._may_ask(method, message["id"]):
                self._noise(data)
            else:
                self._questions += 1
                self._their_ids.append(request_number(message["id"]))
                self.question_ids[self._questions] = message["id"]
                asked = inputs.Asked(self.attempt, self._questions, self.scrub(method)[:128], exchange)
                self._post(asked, Received(message, data))
        elif ("result" in message and "id" in message) or len(_ENVELOPE & message.keys()) > 1:
            return self._replied(message, data, exchange)
        else:
            self._noise(data)
        return False

    def _may_ask(self, method: str, their_id: Any) -> bool:
        if method != "ping" and method == self.awaited.get(request_number(their_id) or 0, ("",))[0]:
            return False  # Our own request, printed back.
        is_for_a_call = method in INPUT_CAPABILITIES and any(caller for _, caller in self.awaited.values())
        return is_for_a_call or self._unasked.take(_UNASKED_BYTES)

    def _replied(self, message: dict[str, Any], data: bytes, exchange: int | None) -> bool:
        request, error = request_number(message.get("id")), message.get("error")
        if request is None and error is not None:
            request = exchange
        method, caller = self.awaited.pop(request or 0, ("", None))
        if not method and not self._unasked.take(_UNASKED_BYTES):
            self._noise(data)
            return False
        body, result = self._services.digester.handle(data), message.get("result")
        if error is not None:
            reply = inputs.Reply(self.attempt, request, body, facts.rpc_error(error, self.scrub))
        elif not method:
            reply = inputs.Reply(self.attempt, request, body)
        elif invalid := facts.shape_error(method, result):
            reply = inputs.Reply(self.attempt, request, body, flaw=invalid[0], invalid_member=invalid[1])
        else:
            assert isinstance(result, dict)
            reply = self._result(request, body, method, result, caller)
        self._post(reply, Received(message, data))
        return exchange is not None and request == exchange

    def _result(
        self, request: int | None, body: Handle, method: str, result: dict[str, Any], caller: Caller | None
    ) -> inputs.Reply:
        if method == "tools/call" and result.get("resultType") != "input_required":
            if self._coalescer:
                self._coalescer.drop(request)
            return inputs.Reply(self.attempt, request, body, None, result.get("isError") is True)
        reply = partial(inputs.Reply, self.attempt, request, body)
        if caller is not None and result.get("resultType") == "input_required":
            return reply(needs=facts.needs(result, self.scrub))
        if method in ("initialize", "server/discover"):
            session = self._services.digester.handle(self._session.encode()) if self._session else None
            instructions = self._services.redactor.redact(text_at(result, "instructions"))
            hello = facts.hello(
                result, session, self.scrub, instructions[: self._limits.instructions_chars_max]
            )
            if hello is None:
                return reply(flaw="its answer names no protocol revision", invalid_member="protocolVersion")
            return reply(hello=hello)
        reply = partial(reply, ttl_ms=facts.ttl_ms(result), public=result.get("cacheScope") == "public")
        return self._page(reply, method, result) if method in listings.SHAPES else reply()

    def _page(self, reply: Callable[..., inputs.Reply], method: str, result: dict[str, Any]) -> inputs.Reply:
        key = listings.SHAPES[method][0]
        entries, cursor, handle = result.get(key) or [], result.get("nextCursor"), None
        if not isinstance(entries, list):
            return reply(flaw=f"the `{key}` of its result is not a list", invalid_member=key)
        if len(entries) > self._limits.items_max:
            return reply(flaw=f"more than the limit of {self._limits.items_max} {key}")
        if cursor is not None:
            handle = self._services.digester.handle(msgspec.json.encode(cursor))
            self.cursors[method] = cursor
        page = listings.page_of(method, entries, self._services.redactor.redact)
        return reply(page=self._services.journal.keep_page(page), cursor=handle)

    def _notified(self, method: str, received: Received) -> None:
        params = object_at(received.message, "params")
        stream = request_number(object_at(params, "_meta").get(f"{encoder.META}subscriptionId"))
        notified = partial(inputs.Notified, self.attempt, method)
        if method == "notifications/progress":
            request = request_number(params.get("progressToken"))
            _, caller = self.awaited.get(request or 0, ("", None))
            if caller is not None and caller.on_progress is not None:
                caller.on_progress(params)
            self._offer(request if caller else method, notified(request))
        elif method in _CHANGES:
            self._offer((method, stream), notified(stream))
        elif method == "notifications/subscriptions/acknowledged" and self.listened:
            declined = facts.declined(self.listened, params, self._services.redactor.redact)
            self._offer((method, stream), notified(stream, declined=declined))
        elif method == "notifications/resources/updated":
            uri = self.scrub(text_at(params, "uri"))
            self._offer((method, uri), notified(stream, uri))
        elif method == "notifications/cancelled":
            self._cancelled(params.get("requestId"))
        elif method == "notifications/message":
            said = params.get("data")
            text = said if isinstance(said, str) else msgspec.json.encode(said).decode()
            self._chatter.logged(self.scrub(text_at(params, "level"))[:16] or "info", self.scrub(text))
        elif method == "notifications/claude/channel":
            self._post(notified(body=self._services.digester.handle(received.data)), received)
        elif method != "notifications/elicitation/complete":  # Known, but nothing waits for it.
            self._chatter.noise(f"unknown notification {self.scrub(method)[:128]}")

    def _offer(self, key: Any, notified: inputs.Notified) -> None:
        if len(self._coalescer) < _KEYS_MAX or isinstance(key, int) or notified.method in _CHANGES:
            self._coalescer.offer(key, partial(self._post, notified))

    def _cancelled(self, their_id: Any) -> None:
        question = next((number for number, asked in self.question_ids.items() if asked == their_id), None)
        if question is not None:
            self._post(inputs.Withdrawn(self.attempt, question))
        else:
            self._offer(
                "cancelled",
                inputs.Notified(self.attempt, "notifications/cancelled", request_number(their_id)),
            )

    def _salvage(self, data: bytes, exchange: int | None) -> bool:
        """Text printed without a newline lands in front of the next answer."""
        start = max(data.find(b'{"'), 0)
        text = data[start:]
        request = decoder.request_of(text, text) if b'"jsonrpc"' in text else None
        # A server that prints what it receives shows our own requests and responses, which are no answers.
        is_echo = bool(start) and (request in self._their_ids or not _ANSWER.search(text))
        if request is None or request not in self.awaited or is_echo:
            self._noise(data)
            return False
        if start:
            self._noise(data[:start])
            return self.message(text, exchange)
        self._unreadable(request, "its answer is not valid JSON", "not-json")
        return request == exchange

    def _unreadable(self, request: int | None, cause: str, kind: inputs.UnreadableKind) -> None:
        self.awaited.pop(request or 0, None)
        self._post(inputs.Unreadable(self.attempt, request, cause, kind))

    def _noise(self, data: bytes) -> None:
        if data.strip():
            self._chatter.noise(self.scrub(data[: 16 * self._limits.text_chars_max].decode(errors="replace")))
