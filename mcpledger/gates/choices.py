"""What a person's approve, decline, enable and disable come to, from the API and the command line alike."""

from collections.abc import Iterable

from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.gates import EntryDecided, SavedDecision, Switched
from mcpledger.gates.approval import BY_NAME, DECLINED, entry_digest
from mcpledger.gates.drift import acceptance
from mcpledger.gates.planner import Plan
from mcpledger.store.decisions import Decisions

Choices = list[tuple[str, SavedDecision]]


def approving(name: str, plan: Plan, decisions: Decisions) -> Choices:
    """Its entry if it is the project's, and the changes to its tools. Raises if that cannot help."""
    choices: Choices = []
    server = plan.servers.get(name)
    if server and server.resolved:
        if server.blocked in ("invalid", "policy-rejected") or server.verdict.rule == DECLINED:
            cause = f"approval cannot help: {server.verdict.reason} (to mend: {server.verdict.fix})"
            raise ConfigError(cause, server=name)
        digest, standing = entry_digest(server.resolved.source), decisions.entries.get(name)
        is_approved = standing and standing.approved and standing.entry == digest and not standing.by_name
        if server.spec.scope == "project" and not is_approved:
            choices.append((name, EntryDecided(approved=True, entry=digest)))
    if drifts := decisions.drifts.get(name):
        choices.append((name, acceptance(drifts)))
    return choices


def declining(name: str, plan: Plan) -> Choices:
    server = plan.servers.get(name)
    if not (server and server.resolved and server.spec.scope == "project"):
        raise ConfigError("only an entry of the project's .mcp.json can be declined; disable it", server=name)
    return [(name, EntryDecided(approved=False, entry=entry_digest(server.resolved.source)))]


def switching(names: Iterable[str], plan: Plan, *, on: bool) -> Choices:
    def is_off_in_files(name: str) -> bool:
        resolved = plan.servers[name].resolved if name in plan.servers else None
        return bool(resolved and plan.approvals.off_in_files(resolved))

    return [(name, Switched(on=on, overrides=on and is_off_in_files(name))) for name in names]


def adoptions(plan: Plan, decisions: Decisions) -> Choices:
    """Settings approve a name. Noting the entry that it has now makes a later edit ask again."""
    return [
        (name, EntryDecided(BY_NAME, approved=True, entry=entry_digest(server.resolved.source), by_name=True))
        for name, server in plan.servers.items()
        if server.resolved and server.verdict.rule == BY_NAME and name not in decisions.entries
    ]
