"""Helpers that register, send and abandon requests, and that defer or fail calls."""

from typing import Any, Literal

from mcpledger.actors.machine.state import Link, Machine, OpenCall, PendingRequest, Purpose, Timer
from mcpledger.events.effects import Abandon, Answer, Failure, Send
from mcpledger.events.kinds.traffic import CallDeferred, CallEnded, Outcome


def register(m: Machine, link: Link, purpose: Purpose, subject: str = "", call: int = 0) -> int:
    """Give a request its id. Ids rise by one and are never reused on a connection."""
    link.last_id += 1
    link.requests[link.last_id] = PendingRequest(purpose, m.now, m.credentials.generation, call, subject)
    return link.last_id


def send(m: Machine, link: Link, purpose: Purpose, method: str, *, subject: str = "", **params: Any) -> int:
    """Send one of the host's own requests. `params` are the optional fields of `Send`."""
    request = register(m, link, purpose, subject)
    m.effects.append(Send(link.attempt, request, method, link.revision, **params))
    return request


def abandon(m: Machine, link: Link, request: int, *, notify: bool = True) -> None:
    if link.requests.pop(request, None) is not None:
        link.timers.pop(Timer("resume", request), None)
        # In stateless revisions, closing a request's HTTP stream is the cancellation.
        notify = notify and not (link.wire == "http" and link.is_modern)
        m.effects.append(Abandon(link.attempt, request, link.revision, notify))


def fail_call(
    m: Machine, call: OpenCall, outcome: Outcome, failure: Failure, reason: str, code: int | None = None
) -> None:
    command = call.command
    del m.calls[command.call]
    if not call.request and command.call in m.waiting:
        m.waiting.remove(command.call)
    m.events.append(
        CallEnded(command.call, command.name, outcome, m.now - call.began, code=code, reason=reason)
    )
    m.effects.append(Answer(command.call, failure, reason))


def give_up(m: Machine, call: OpenCall, reason: str, unknown: Failure = "unknown") -> None:
    """End a call that has no answer, with the outcome that it has reached."""
    link = m.link_of(call.attempt)
    if call.request and link is not None:
        abandon(m, link, call.request)
        if m.rules > 1:
            link.abandoned_at = m.now
    outcome = "unknown" if call.request else call.outcome
    fail_call(m, call, outcome, unknown if outcome == "unknown" else "unavailable", reason)


def defer(
    m: Machine, call: OpenCall, outcome: Literal["not-sent", "refused", "unknown"], reason: str
) -> None:
    """End one try of a call, and queue another if the call may be sent again."""
    call.request, call.silent_at = 0, None
    if call.outcome != "unknown":
        call.outcome = outcome
    if outcome != "not-sent":
        if call.resent or (outcome == "unknown" and not is_repeatable(m, call)):
            give_up(m, call, reason)
            return
        call.resent = True
    m.events.append(CallDeferred(call.command.call, outcome, reason))
    m.waiting.append(call.command.call)


def is_repeatable(m: Machine, call: OpenCall) -> bool:
    return call.command.method != "tools/call" or call.command.name in m.spec.idempotent_tools


def pause(m: Machine, call: OpenCall) -> None:
    if call.paused_at is None:
        call.paused_at = m.now


def unpause(m: Machine, call: OpenCall) -> None:
    """Restart a call's deadline, without counting the time that a person took."""
    if call.paused_at is not None:
        paused_for, call.paused_at = m.now - call.paused_at, None
        call.deadline += paused_for
        m.wake_by(call.deadline)
        restart_silence(m, call)


def restart_silence(m: Machine, call: OpenCall) -> None:
    if call.request and m.spec.silence_ms:
        call.silent_at = m.now + m.spec.silence_ms
        m.wake_by(call.silent_at)
