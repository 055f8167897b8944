"""What a server asks of the host. Deadlines stand still while a person answers."""

from mcpledger.actors.machine import calls, requests
from mcpledger.actors.machine.diagnosis import INTERNAL_ERROR, METHOD_NOT_FOUND, URL_ELICITATION_REQUIRED
from mcpledger.actors.machine.state import Link, Machine, OpenCall
from mcpledger.events.effects import Dismiss, Respond, RunCallback
from mcpledger.events.inputs import Asked, CallbackReturned, Cancel, Withdrawn
from mcpledger.events.kinds.traffic import Ignored, InputGiven, InputRequested

_CANCELLED = "the call was cancelled"


def asked(m: Machine, link: Link, given: Asked) -> None:
    def respond(code: int = 0, error: str = "") -> None:
        m.effects.append(Respond(link.attempt, given.question, link.revision, code, error))

    if given.method == "ping":
        respond()
    elif calls.INPUT_CAPABILITIES.get(given.method) not in m.spec.offers:
        m.events.append(Ignored(f"it asked for {given.method}, which this host was not set up to answer"))
        respond(METHOD_NOT_FOUND, "Method not found")
    elif len(link.questions) >= m.limits.questions_max:
        respond(INTERNAL_ERROR, f"More than the limit of {m.limits.questions_max} open requests")
    else:
        in_flight = _calls_on(m, link)
        carrier = link.requests.get(given.request or 0)
        # On a shared stream, nothing says which call a question belongs to unless there is only one.
        only = in_flight[0].asked.call if len(in_flight) == 1 else None
        owner = carrier.call if carrier and carrier.call else only
        held = [
            call for call in in_flight if owner in (None, call.asked.call) and given.method != "roots/list"
        ]
        link.questions[given.question] = tuple(call.asked.call for call in held)
        for call in held:
            requests.pause(m, call)
        m.events.append(InputRequested((given.method,), owner))
        m.effects.append(RunCallback(link.attempt, given.question, owner))


def withdrawn(m: Machine, link: Link, given: Withdrawn) -> None:
    if given.question in link.questions:
        m.events.append(InputGiven(reason="the server withdrew its request"))
        m.effects.append(Dismiss(link.attempt, given.question))
        _close(m, link, given.question)


def cancel(m: Machine, given: Cancel) -> None:
    """A cancelled call takes its questions with it, or a form would stay open for nothing."""
    call = m.calls.get(given.call)
    link = m.link_of(call.attempt) if call else None
    calls.cancel(m, given)
    if link is not None:
        for question in [question for question, held in link.questions.items() if held == (given.call,)]:
            m.events.append(InputGiven(given.call, reason=_CANCELLED))
            m.effects.append(Respond(link.attempt, question, link.revision, INTERNAL_ERROR, _CANCELLED))
            m.effects.append(Dismiss(link.attempt, question))
            _close(m, link, question)


def consulted(m: Machine, given: CallbackReturned) -> None:
    if given.question is None:
        _continue_call(m, given)
        return
    link = m.link_of(given.attempt)
    if link is not None and given.question in link.questions:
        m.events.append(InputGiven(given.call, given.actions, given.failure))
        code = (given.code or INTERNAL_ERROR) if given.failure else 0
        m.effects.append(Respond(link.attempt, given.question, link.revision, code, given.failure))
        _close(m, link, given.question)


def _continue_call(m: Machine, given: CallbackReturned) -> None:
    call = m.calls.get(given.call or 0)
    if call is None or call.request or call.paused_at is None:
        return
    m.events.append(InputGiven(given.call, given.actions, given.failure))
    refusal, call.url_refusal = call.url_refusal, ""
    call.urls_visited |= bool(refusal)
    if refusal and (given.failure or set(given.actions) != {"accept"}):
        requests.fail_call(m, call, "answered", "error", refusal, URL_ELICITATION_REQUIRED)
    elif given.failure:
        requests.fail_call(m, call, "answered", "error", f"it asked for input, and {given.failure}")
    else:
        requests.unpause(m, call)
        m.waiting.append(call.asked.call)


def _close(m: Machine, link: Link, question: int) -> None:
    released = set(link.questions.pop(question)).difference(*link.questions.values())
    for call in _calls_on(m, link):
        if call.asked.call in released:
            requests.unpause(m, call)


def _calls_on(m: Machine, link: Link) -> list[OpenCall]:
    return [m.calls[request.call] for request in link.requests.values() if request.purpose == "call"]
