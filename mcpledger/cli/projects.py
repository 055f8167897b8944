"""The current project's configuration, for commands that start no host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mcpledger.cli import output
from mcpledger.cli.logs import open_log
from mcpledger.config.editor import EditableScope
from mcpledger.config.entries import read_entry
from mcpledger.config.locations import Locations
from mcpledger.config.masker import Masker, is_credential_name
from mcpledger.config.options import ConfigOptions
from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds import Event
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.events.names import suggestion
from mcpledger.events.redaction import Digester
from mcpledger.gates.planner import Plan, make_plan
from mcpledger.store.base import Log
from mcpledger.store.files import key_file
from mcpledger.store.views import fold_run


def read_plan(options: ConfigOptions, *, quiet: bool = False) -> Plan:
    plan = make_plan(options, Digester(key_file(Locations.from_environment().state / "digest.key")))
    if not quiet:
        print_warnings(plan.notes)
    return plan


def print_warnings(notes: list[tuple[str, Event]]) -> None:
    for server, note in notes:
        if isinstance(note, ConfigWarning):
            output.warn(output.one_line(f"{server}: {note.describe()}" if server else note.describe()))


def warn_if_shared(entries: dict[str, Any], place: EditableScope) -> None:
    """.mcp.json is meant to be committed."""
    for name, raw in entries.items() if place.name == "project" else ():
        entry, masker = read_entry(raw), Masker(Digester(os.urandom(16)))
        masker.arguments((*entry.command_line, entry.url))
        for key, value in (*entry.env.items(), *entry.headers.items(), *entry.oauth.items()):
            (masker.value if is_credential_name(key) else masker.argument)(str(value))
        if masker.secrets:
            advice = "write ${NAME} in its place before you commit the file"
            output.warn(output.one_line(f"{name} seems to hold a secret, now in {place.path}; {advice}"))


@contextmanager
def existing_log(plan: Plan, given: str | None) -> Iterator[Log | None]:
    if os.path.exists(os.path.expanduser(given or plan.locations.default_log(plan.project))):
        with open_log(given) as log:
            yield log
    else:
        yield None


def live_servers(plan: Plan, given: str | None) -> set[str]:
    with existing_log(plan, given) as log:
        views = [fold_run(log, run) for run in log.live_runs()] if log else []
    return {name for view in views for name, standing in view.servers.items() if standing.spec.prefix}


def servers_named(name: str, plan: Plan, log: str | None, *, takes_all: bool = True) -> list[str]:
    """An embedding program's servers are in no file, so earlier decisions and running hosts count too."""
    known = {*plan.servers, *plan.decisions.pins, *plan.decisions.switches}
    if name not in known:
        known |= live_servers(plan, log)
    if name in known:
        return [name]
    if name == "all" and takes_all:
        return sorted(known)
    raise ConfigError(f"no server is named {name!r}{suggestion(name, known)}")
