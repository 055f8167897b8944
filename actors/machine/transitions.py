"""The states of a server and the phases of a connection, as tables that the machine checks."""

from typing import get_args

from mcpledger.actors.machine.state import Link, Machine, Phase
from mcpledger.events.kinds import StoredEvent, tag_of
from mcpledger.events.specs import BlockedState

BLOCKED = get_args(BlockedState)
CONNECTING = ("pending", "reconnecting")

TRANSITIONS = {
    ("idle", "pending"): "start, or first call",
    ("blocked", "pending"): "approved, enabled",
    ("pending", "pending"): "retry",
    ("pending", "connected"): "handshake and lists done",
    ("pending", "needs-auth"): "401",
    ("pending", "failed"): "cannot start",
    ("connected", "reconnecting"): "dropped, expired, reconnect",
    ("connected", "needs-auth"): "refresh failed",
    ("connected", "failed"): "process exited",
    ("connected", "idle"): "unused",
    ("reconnecting", "reconnecting"): "backoff",
    ("reconnecting", "connected"): "handshake and lists done",
    ("reconnecting", "needs-auth"): "401",
    ("reconnecting", "failed"): "attempts used up",
    ("needs-auth", "pending"): "signed in, reconnect",
    ("failed", "pending"): "reconnect, or call after cool-down",
}
FROM_ANYWHERE = {
    "idle": "entry changed",
    "blocked": "a gate says no",
    "failed": "fault in the host",
    "closed": "removed, host closed",
}

PHASES: dict[tuple[Phase, Phase], str] = {
    ("queued", "opening"): "a slot to start in is free",
    ("opening", "negotiating"): "the transport is open",
    ("negotiating", "discovering"): "a revision is agreed",
    ("discovering", "ready"): "the lists are in",
    # Opening an HTTP transport touches no server, so only a request shows that there is none.
    ("negotiating", "opening"): "the server is unreachable",
    ("discovering", "opening"): "the server is unreachable",
}


def advance(link: Link, phase: Phase) -> None:
    """Move a link to its next phase. It can be closed in any of them."""
    assert (link.phase, phase) in PHASES, f"no way from phase {link.phase} to {phase}"
    link.phase = phase


def enter(m: Machine, event: StoredEvent) -> None:
    """Record an event whose tag is a state, and move there."""
    state = tag_of(event)
    source, target = ("blocked" if name in BLOCKED else name for name in (m.state, state))
    assert target in FROM_ANYWHERE or (source, target) in TRANSITIONS, f"no way from {m.state} to {state}"
    m.events.append(event)
    m.state, m.since, m.reason = state, m.now, getattr(event, "reason", "")


def diagram() -> str:
    """Draw the table of states as the Mermaid diagram in docs/architecture.md."""
    edges = TRANSITIONS | {("any", target): why for target, why in FROM_ANYWHERE.items()}
    lines = ["stateDiagram-v2", '    state "needs-auth" as needs_auth', "    [*] --> idle"]
    for (source, target), why in edges.items():
        lines.append(f"    {source.replace('-', '_')} --> {target.replace('-', '_')}: {why}")
    return "\n".join(lines)
