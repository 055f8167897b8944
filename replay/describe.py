"""Inputs and effects in plain words. Events describe themselves."""

from itertools import zip_longest
from typing import Any

import msgspec

from mcpledger.events import inputs
from mcpledger.events.kinds import tag_of
from mcpledger.events.records import encode
from mcpledger.replay.replayer import Divergence

_REQUESTS = {
    "probe": "server/discover",
    "initialized": "notifications/initialized",
    "listen": "the stream of changes",
    "check": "the liveness check",
    "call": "call #{}",
    "list": "the list of {}",
    "subscribe": "the subscription to {}",
}
_PLAIN: dict[type, str] = {
    inputs.Start: "somebody needs the server",
    inputs.Refresh: "somebody reads lists that are out of date",
    inputs.Tick: "the timer fires",
    inputs.Observed: "seen",
    inputs.Checkpoint: "the state of all servers is saved",
    inputs.Withdrawn: "the server withdraws its question",
}
_EFFECTS = {
    "admit": "queue attempt {attempt}",
    "open": "open {wire}",
    "close": "close attempt {attempt}",
    "send": "send {method} as request {request}",
    "listen": "open a stream as request {request}",
    "abandon": "abandon request {request}",
    "consult": "ask the embedder",
    "respond": "answer the server's question",
    "authorize": "renew the credentials ({purpose})",
    "deliver": "hand the message to the embedder",
}
_UNREMARKABLE = ("answer", "wake", "forget", "dismiss")


def describe_input(given: inputs.Input, about: str = "") -> str:
    """`about` is what the request that it concerns was for, if that is known."""
    return _PLAIN.get(type(given)) or _command(given) or _news(given, _request(given, about))


def describe_effects(effects: list[dict[str, Any]]) -> list[str]:
    """They come as JSON, since those of other rules may be of any shape."""
    described = []
    for effect in effects:
        name = str(effect.get("do"))
        if name not in _UNREMARKABLE:
            try:
                described.append(_EFFECTS[name].format_map(effect))
            except KeyError:
                described.append(name)
    return described


def divergence(found: Divergence) -> str:
    record, (was, now) = found.record, first_difference(found)
    place = f"record {found.seq} of {record.server!r} ({describe_input(record.input)})"
    return f"{place} is decided differently. Recorded: {was}. Now: {now}."


def first_difference(found: Divergence) -> tuple[str, str]:
    """In its events, or else its effects. Where the kind is the same, only the fields that differ."""
    was, now = encode(found.record.events), encode(found.events)
    if was == now:
        was, now = bytes(found.record.effects), found.effects or b"[]"
    lists = [some if isinstance(some := msgspec.json.decode(text), list) else [some] for text in (was, now)]
    a, b = next(((a, b) for a, b in zip_longest(*lists) if a != b), (None, None))
    if isinstance(a, dict) and isinstance(b, dict) and _kind(a) == _kind(b):
        keys = [key for key in a | b if a.get(key) != b.get(key)]
        return _fields(a, keys), _fields(b, keys)
    return _fields(a), _fields(b)


def _kind(fields: dict[str, Any]) -> str:
    return str(fields.get("type") or fields.get("do"))


def _fields(value: object, keys: list[str] | None = None) -> str:
    if not isinstance(value, dict):
        return "nothing more"
    shown = keys or [key for key in value if key not in ("type", "do")]
    return _with(_kind(value), ", ".join(f"{key}={value.get(key)!r}" for key in shown))


def _command(given: inputs.Input) -> str:
    match given:
        case inputs.Configure(blocked=blocked):
            return "its entry is read" + (f", and a gate says {blocked}" if blocked else "")
        case inputs.Reconnect(who):
            return f"{who or 'somebody'} asks for a reconnect"
        case inputs.Stop(removed):
            return "it leaves the configuration" if removed else "the host closes"
        case inputs.Call(call, name, method=method):
            return f"call #{call} is made: {method} {name}".rstrip()
        case inputs.Cancel(call, unlogged):
            return f"call #{call} cannot be put on record" if unlogged else f"call #{call} is cancelled"
        case inputs.Subscribe(uri, wanted):
            return f"somebody {'subscribes to' if wanted else 'unsubscribes from'} {uri}"
        case inputs.Authorized(outcome=outcome, detail=detail):
            return _with(f"renewing the credentials ends as {outcome}", detail)
        case inputs.AccountChanged(account):
            return "somebody signs in" if account else "somebody signs out"
        case inputs.Begin(attempt):
            return f"attempt {attempt} has its turn"
        case inputs.CallbackReturned(failure=failure, actions=actions):
            return _with("the embedder answers", failure or ", ".join(actions))
        case inputs.HostFault(error):
            return _with("the actor meets a bug", error)
    return ""


def _news(given: inputs.Input, request: str) -> str:
    match given:
        case inputs.Opened(pid=pid):
            return "the process starts" if pid else "the transport is ready"
        case inputs.Lost(cause=cause):
            return _with("the connection is lost", cause)
        case inputs.Reply():
            return _reply(given, request)
        case inputs.Rejected(status=status, text=text, error=error):
            return _with(f"{request} gets HTTP {status}", error.message if error else text)
        case inputs.Accepted():
            return f"{request} is accepted"
        case inputs.Broken(cause=cause, sent=sent):
            return _with(f"{request} {'breaks off' if sent else 'cannot be sent'}", cause)
        case inputs.Unreadable(cause=cause):
            return _with(f"the answer to {request} cannot be read", cause)
        case inputs.Notified(method=method, uri=uri):
            return f"the server sends {method} {uri}".rstrip()
        case inputs.ServerRequested(method=method):
            return f"the server asks for {method}"
    return tag_of(given)


def _reply(reply: inputs.Reply, request: str) -> str:
    if reply.error is not None:
        return _with(f"{request} gets error {reply.error.code}", reply.error.message)
    if reply.needs is not None:
        return _with(f"{request} needs input", ", ".join(reply.needs))
    if reply.handshake is not None:
        return f"{request} is answered: revision {', '.join(reply.handshake.revisions)}"
    more = "more pages follow" if reply.cursor else "the tool reports an error" if reply.is_error else ""
    return _with(f"{request} is answered", reply.shape_error or more)


def _request(given: inputs.Input, about: str) -> str:
    purpose, _, subject = about.partition(" ")
    if purpose:
        return _REQUESTS.get(purpose, purpose).format(subject)
    number = getattr(given, "request", None)
    return "the connection" if number is None else f"request {number}"


def _with(text: str, detail: str) -> str:
    return f"{text}: {detail}" if detail else text
