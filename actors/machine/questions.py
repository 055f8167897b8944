"""What a server asks of the host. Deadlines stand still while a person answers."""

from mcpledger.actors.machine import requests
from mcpledger.actors.machine.calls import INPUT_CAPABILITIES
from mcpledger.actors.machine.diagnosis import METHOD_NOT_FOUND
from mcpledger.actors.machine.state import Link, Machine, OpenCall
from mcpledger.events.effects import Consult, Dismiss, Respond
from mcpledger.events.inputs import Asked, Consulted, Withdrawn
from mcpledger.events.kinds.traffic import Ignored, InputGiven, InputRequested

_INTERNAL_ERROR = -32603


def asked(m: Machine, link: Link, given: Asked) -> None:
    def respond(code: int = 0, error: str = "") -> None:
        m.effects.append(Respond(link.attempt, given.question, link.revision, code, error))

    if given.method == "ping":
        respond()
    elif INPUT_CAPABILITIES.get(given.method) not in m.spec.offers:
        m.events.append(Ignored(f"it asked for {given.method}, which this host was not set up to answer"))
        respond(METHOD_NOT_FOUND, "Method not found")
    elif len(link.questions) >= m.limits.questions_max:
        respond(_INTERNAL_ERROR, f"More than the limit of {m.limits.questions_max} open requests")
    else:
        calls = _calls_on(m, link)
        carrier = link.requests.get(given.request or 0)
        # On a shared stream, nothing says which call a question belongs to unless there is only one.
        owner = carrier.call if carrier and carrier.call else calls[0].asked.call if len(calls) == 1 else None
        link.questions.append(given.question)
        for call in calls:
            if owner in (None, call.asked.call):
                requests.pause(m, call)
        m.events.append(InputRequested((given.method,), owner))
        m.effects.append(Consult(link.attempt, given.question, owner))


def withdrawn(m: Machine, link: Link, given: Withdrawn) -> None:
    if given.question in link.questions:
        m.events.append(InputGiven(reason="the server withdrew its request"))
        m.effects.append(Dismiss(link.attempt, given.question))
        _close(m, link, given.question)


def consulted(m: Machine, given: Consulted) -> None:
    if given.question is None:
        _continue_call(m, given)
        return
    link = m.link_of(given.attempt)
    if link is not None and given.question in link.questions:
        m.events.append(InputGiven(given.call, given.actions, given.failure))
        code = _INTERNAL_ERROR if given.failure else 0
        m.effects.append(Respond(link.attempt, given.question, link.revision, code, given.failure))
        _close(m, link, given.question)


def _continue_call(m: Machine, given: Consulted) -> None:
    call = m.calls.get(given.call or 0)
    if call is None or call.request or call.paused_at is None:
        return
    m.events.append(InputGiven(given.call, given.actions, given.failure))
    if given.failure:
        requests.fail_call(m, call, "answered", "error", f"it asked for input, and {given.failure}")
    else:
        requests.unpause(m, call)
        m.waiting.append(call.asked.call)


def _close(m: Machine, link: Link, question: int) -> None:
    link.questions.remove(question)
    if not link.questions:
        for call in _calls_on(m, link):
            requests.unpause(m, call)


def _calls_on(m: Machine, link: Link) -> list[OpenCall]:
    return [m.calls[request.call] for request in link.requests.values() if request.purpose == "call"]
