"""What a model is told of the servers: once in its system prompt, and after that only what has changed."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from mcpledger.events import errors
from mcpledger.events.specs import ServerState
from mcpledger.store.views import OFFERING_STATES
from mcpledger.toolbox.loaded_tools import shortened
from mcpledger.tools.builtins import SEARCH
from mcpledger.tools.values import element

_NAMES_MAX = 300  # For each server. A search finds the rest.
_REASON_CHARS_MAX = 300
_ADVICE: dict[type[errors.HostError], str] = {
    errors.PermissionDenied: "It was not run. Do not try it another way; tell the user if you need it.",
    errors.ServerUnavailable: "It was not run. Try again later, or tell the user.",
    errors.LogUnavailable: "It was not run. Tell the user that the host's log cannot be written.",
    errors.OutcomeUnknown: "It may or may not have run. Check its effect before you call it again.",
}


class ServerSummary(NamedTuple):
    """One server as a model knows it."""

    trouble: str
    instructions: str
    tools: frozenset[str]


def trouble_of(standing: ServerState) -> str:
    if standing.state in OFFERING_STATES:
        return ""
    if standing.state in ("pending", "reconnecting"):
        return standing.state  # Its reason changes with every try, and that is no news.
    return shortened(": ".join(filter(None, (standing.state, standing.reason))), _REASON_CHARS_MAX)


def introduce(sights: Mapping[str, ServerSummary], loaded: Collection[str], searches: bool) -> str:
    parts = []
    for server, (trouble, instructions, tools) in sights.items():
        lines = [trouble and f"Not available ({trouble}).", instructions, _deferred(tools, loaded)]
        if any(lines):
            parts.append(_about(server, lines))
    if searches:
        parts.insert(0, f"A deferred tool is known by name alone. Load it with {SEARCH} before you call it.")
    return "\n\n".join(parts)


def changes(
    told: dict[str, ServerSummary], sights: Mapping[str, ServerSummary], loaded: Collection[str]
) -> list[str]:
    """Brings `told` up to date."""
    news = [_about(server, ["It has been removed."]) for server in told if server not in sights]
    for server in told.keys() - sights.keys():
        del told[server]
    for server, now in sights.items():
        before = told.get(server, ServerSummary("", "", frozenset()))
        if now.trouble:
            # Its names are kept, so that a short outage does not repeat them all.
            told[server] = ServerSummary(now.trouble, before.instructions, before.tools | now.tools)
            lines = [f"Not available ({now.trouble})." * (now.trouble != before.trouble)]
        else:
            told[server], gone = now, before.tools - now.tools
            lines = [
                "It is available now." * bool(before.trouble),
                now.instructions * (now.instructions != before.instructions),
                f"No longer offered: {_listed(gone)}" * bool(gone),
            ]
        if any(lines := [*lines, _deferred(now.tools - before.tools, loaded)]):
            news.append(_about(server, lines))
    return news


def explain(error: errors.HostError) -> str:
    """A failure, and what to do about it."""
    advice = next((_ADVICE[kind] for kind in type(error).__mro__ if kind in _ADVICE), "")
    return f"{error}\n{advice}".strip()


def _about(server: str, lines: list[str]) -> str:
    return element("mcp-server", {"name": server}, "\n" + "\n".join(filter(None, lines)) + "\n")


def _deferred(tools: frozenset[str], loaded: Collection[str]) -> str:
    names = tools.difference(loaded)
    return f"Deferred tools: {_listed(names)}" if names else ""


def _listed(names: frozenset[str]) -> str:
    more = len(names) - _NAMES_MAX
    return ", ".join(sorted(names)[:_NAMES_MAX]) + (f", and {more} more" if more > 0 else "")
