"""Judging an entry before it is written to a file."""

from dataclasses import replace

from mcpledger.config.entries import BadEntry, check_remote, read_entry
from mcpledger.config.variables import Expander, project_variables
from mcpledger.events.specs import Verdict
from mcpledger.gates.planning import Plan


def admit(name: str, raw: object, plan: Plan) -> Verdict | None:
    """Why policy forbids it. Raises `BadEntry`, but not for a variable that may be set later."""
    if plan.exclusion:
        return plan.exclusion
    entry = read_entry(raw, lambda _warning: None)
    expander = Expander(plan.environment | project_variables(plan.project))
    command = [expander.expand(word) for word in (entry.command, *entry.args) if entry.command]
    url = expander.expand(entry.url)
    try:
        expander.check()
    except BadEntry:
        return None  # It is judged when it starts.
    if url:
        check_remote(replace(entry, url=url))
    return plan.policy.judge(name, command, url)
