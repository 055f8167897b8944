"""Reads a host's plan: the configured servers, and the built-in one that holds its functions."""

from dataclasses import replace
from pathlib import Path

import msgspec

from mcpledger.actors.endpoint import Endpoint
from mcpledger.events.redaction import Digester
from mcpledger.events.specs import ServerSpec
from mcpledger.gates.planner import Plan, PlannedServer, make_plan
from mcpledger.host.environment import Environment
from mcpledger.host.options import HostConfig


def read_plan(
    config: HostConfig, environment: Environment, digester: Digester, project: Path | None = None
) -> Plan:
    """Reads files, so run it off the event loop. `project` is that of the first plan, on a reload."""
    plan = make_plan(config.sources, digester, project)
    servers = dict(plan.servers)
    if config.functions:
        name = "functions"
        while name in servers:
            name += "_"
        definitions = msgspec.json.encode([function.definition for function in config.functions.values()])
        identity = digester.digest(definitions)
        # It is the only server with no prefix, so its tools keep the functions' own names.
        spec = ServerSpec("in-process", "program", identity=identity, probe=False, always_load=True)
        servers[name] = PlannedServer(spec, Endpoint())
    plan = replace(plan, servers=servers, handlers=[*plan.handlers, *config.hooks])
    return environment.adapt_plan(plan, is_first=project is None)
