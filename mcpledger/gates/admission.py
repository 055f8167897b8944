"""Checks an entry against policy before it is written to a file."""

from collections.abc import Mapping
from typing import Any

from mcpledger.config.entries import BadEntry, Entry, check_remote, ignore_warning, read_entry
from mcpledger.config.variables import Expander, project_variables
from mcpledger.events.specs import Verdict
from mcpledger.gates.planner import Plan


def admit(name: str, raw: object, plan: Plan) -> Verdict | None:
    """The verdict if policy forbids the entry. Raises `BadEntry`, except for an unset variable."""
    if plan.exclusion:
        return plan.exclusion
    written = read_entry(raw)
    try:
        entry = _expanded(written, plan)
    except BadEntry:
        return None  # It is judged when it starts.
    if entry.url:
        check_remote(entry, ignore_warning)
    return plan.policy.judge(name, entry.command_line, entry.url)


def oauth_client(raw: object, plan: Plan) -> tuple[str, Mapping[str, Any]]:
    """The URL and the `oauth` object that a client's secret is stored for. Raises `BadEntry`."""
    entry = _expanded(read_entry(raw), plan)
    if not (entry.url and entry.oauth.get("clientId")):
        raise BadEntry("--client-secret needs a remote server with a client id")
    return entry.url.strip(), entry.oauth


def _expanded(entry: Entry, plan: Plan) -> Entry:
    return Expander(plan.environment | project_variables(plan.project)).expand_entry(entry, ignore_warning)
