"""Builds the decisions for approve, decline, enable and disable, for the API and the command line."""

from collections.abc import Iterable

from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.gates import EntryDecided, Switched
from mcpledger.gates.approval import BY_NAME, DECLINED, entry_digest
from mcpledger.gates.drift import accept
from mcpledger.gates.planner import Plan
from mcpledger.store.decisions import Change, Decisions


def approve(name: str, plan: Plan, decisions: Decisions) -> list[Change]:
    """Approve a project's entry and the changes to a server's tools. Raises if approval cannot help."""
    changes: list[Change] = []
    server = plan.servers.get(name)
    if server and server.resolved:
        if server.blocked in ("invalid", "policy-rejected") or server.verdict.rule == DECLINED:
            cause = f"approval cannot help: {server.verdict.reason}. To fix: {server.verdict.fix}"
            raise ConfigError(cause, server=name)
        digest, saved = entry_digest(server.resolved.source), decisions.entries.get(name)
        is_approved = saved and saved.approved and saved.entry == digest and not saved.by_name
        if server.spec.scope == "project" and not is_approved:
            changes.append((name, EntryDecided(approved=True, entry=digest)))
    if drifts := decisions.drifts.get(name):
        changes.append((name, accept(drifts)))
    return changes


def decline(name: str, plan: Plan) -> list[Change]:
    server = plan.servers.get(name)
    if not (server and server.resolved and server.spec.scope == "project"):
        raise ConfigError(
            "only an entry of the project's .mcp.json can be declined. To fix: disable it", server=name
        )
    return [(name, EntryDecided(approved=False, entry=entry_digest(server.resolved.source)))]


def switch(names: Iterable[str], plan: Plan, *, on: bool) -> list[Change]:
    def is_off_in_files(name: str) -> bool:
        resolved = plan.servers[name].resolved if name in plan.servers else None
        return bool(resolved and plan.approvals.off_in_files(resolved))

    return [(name, Switched(on=on, overrides=on and is_off_in_files(name))) for name in names]


def record_named_approvals(plan: Plan, decisions: Decisions) -> list[Change]:
    """Record the current entry of each server that settings approve by name, so an edit asks again."""
    return [
        (name, EntryDecided(BY_NAME, approved=True, entry=entry_digest(server.resolved.source), by_name=True))
        for name, server in plan.servers.items()
        if server.resolved and server.verdict.rule == BY_NAME and name not in decisions.entries
    ]
