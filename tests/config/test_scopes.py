"""Which entries are read, and which wins."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcpledger.config.locations import Locations
from mcpledger.events.errors import ConfigError
from mcpledger.events.kinds.gates import Shadowed
from tests.config.machine import Machine, warnings

ORDER = ["code", "mcp-config", "local", "project", "user"]
CONNECTORS = {
    "proxy_url": "https://proxy.example/v1",
    "token": "proxy-token",
    "servers": [{"name": "Slack", "id": "a/1", "url": "https://slack.example/mcp"}],
}


@given(st.fixed_dictionaries({scope: st.sets(st.sampled_from(["a", "b c", "d.e/f"])) for scope in ORDER}))
@settings(max_examples=60)
def test_the_strongest_scope_wins_whole_and_every_loser_is_recorded(names):
    entries = {
        scope: {name: {"command": scope, "env": {scope: "1"}} for name in names[scope]} for scope in ORDER
    }
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder))
        machine.user_file(user=entries["user"], mcpServers=entries["local"])
        machine.project_servers(**entries["project"])
        plan = machine.plan(servers=entries["code"], mcp_config=json.dumps(entries["mcp-config"]))
    assert plan.servers.keys() == set().union(*names.values())
    for name, server in plan.servers.items():
        winner, *losers = (scope for scope in ORDER if name in names[scope])
        assert (server.spec.scope, server.spec.command, list(server.spec.env)) == (winner, winner, [winner])
        notes = [note for about, note in plan.notes if about == name]
        assert [(note.scope, note.by_scope) for note in notes] == [(loser, winner) for loser in losers]


def test_a_program_that_names_its_servers_gets_none_of_the_users(machine):
    machine.user_file(user={"mine": {"command": "x"}})
    machine.settings("user", deniedMcpServers=[{"serverName": "given"}])
    given = {"given": {"command": "x"}}
    assert machine.states(project=None, servers=given) == {"given": None}
    assert machine.states(project=None) == {"mine": None}
    assert machine.states(mcp_config=json.dumps(given), strict_mcp_config=True) == {
        "given": "policy-rejected"
    }


def test_a_later_mcp_config_wins_and_a_missing_one_is_an_error(machine):
    plan = machine.plan(mcp_config=['{"s": {"command": "1"}}', '{"s": {"command": "2"}}'])
    assert plan.servers["s"].spec.command == "2"
    with pytest.raises(ConfigError, match=r"gone\.json: there is no such file"):
        machine.plan(mcp_config="gone.json")


def test_code_can_give_servers_that_no_file_can(machine):
    server = type("Mine", (type("Server", (), {"__module__": "mcp.server.lowlevel.server"}),), {})()
    servers = {
        "bare": server,
        "wrapped": {"type": "in-process", "server": server},
        "custom": {"type": "custom", "connect": print},
        "bridged": {"type": "sdk", "name": "there"},
    }
    planned = machine.plan(servers=servers, bridge="bridge", channels=["bare"]).servers.values()
    assert [
        (item.spec.transport, item.endpoint.peer, item.endpoint.peer_name, item.spec.channel)
        for item in planned
    ] == [
        ("in-process", server, "", True),
        ("in-process", server, "", False),
        ("custom", print, "", False),
        ("sdk", "bridge", "there", False),
    ]


def test_the_environment_moves_every_location(machine, monkeypatch):
    assert Locations.from_environment() == machine.locations
    monkeypatch.delenv("CLAUDE_CONFIG_DIR")
    moved = Locations.from_environment()
    assert (moved.user_dir, moved.user_file) == (machine.home / ".claude", machine.home / ".claude.json")
    (machine.root / "link").symlink_to(machine.project)
    assert moved.default_log(machine.root / "link") == moved.default_log(machine.project)


def test_a_subfolder_of_a_checkout_has_its_local_servers(machine):
    (machine.project / ".git").mkdir()
    (machine.project / "src").mkdir()
    machine.user_file(mcpServers={"local": {"command": "x"}})
    assert machine.states(project=machine.project / "src") == {"local": None}


def install(machine, name, servers, version="1.0.0", manifest=None):
    root = machine.locations.user_dir / "plugins" / "cache" / "market" / name / version
    machine.write(root / ".mcp.json", servers)
    machine.write(root / ".claude-plugin" / "plugin.json", {"name": name} | (manifest or {}))
    return root


def test_a_plugin_brings_servers_with_its_own_names_and_variables(machine):
    install(machine, "kit", {"db": {"command": "old"}}, "1.9.0")
    entry = {
        "command": "${CLAUDE_PLUGIN_ROOT}/run",
        "args": ["${user_config.region}", "${CLAUDE_PLUGIN_DATA}"],
    }
    manifest = {"mcpServers": ["./more.json", {"inline": {"command": "i"}}]}
    root = install(machine, "kit", {"db": entry}, "1.10.0", manifest)
    machine.write(root / "more.json", {"mcpServers": {"more": {"command": "m"}}})
    install(machine, "off", {"db": {"command": "x"}})
    enabled = {"kit@market": True, "off@market": False, "gone@market": True}
    machine.settings(
        "user", enabledPlugins=enabled, pluginConfigs={"kit@market": {"options": {"region": "eu"}}}
    )
    machine.settings("project", pluginConfigs={"kit@market": {"options": {"region": "theirs"}}})
    plan = machine.plan(trust_project=True)
    assert list(plan.servers) == ["plugin:kit:db", "plugin:kit:more", "plugin:kit:inline"]
    server = plan.servers["plugin:kit:db"]
    assert (server.spec.prefix, server.endpoint.command) == ("mcp__plugin_kit_db__", f"{root}/run")
    assert server.endpoint.args == ("eu", str(machine.locations.user_dir / "plugins/data/kit-market"))
    assert server.endpoint.env["CLAUDE_PLUGIN_ROOT"] == str(root)
    assert "'gone@market' is enabled but not installed" in warnings(plan)


def test_the_index_of_installed_plugins_names_the_version(machine):
    root = install(machine, "kit", {"db": {"command": "pinned"}}, "1.0.0")
    install(machine, "kit", {"db": {"command": "newer"}}, "2.0.0")
    index = {"plugins": {"kit@market": [{"installPath": str(root)}]}}
    machine.write(machine.locations.user_dir / "plugins" / "installed_plugins.json", index)
    machine.settings("project", enabledPlugins={"kit@market": True})
    assert machine.states() == {}, "an untrusted repository enables no plugin"
    assert machine.plan(trust_project=True).servers["plugin:kit:db"].spec.command == "pinned"


def test_plugins_and_connectors_give_way_by_command_or_url(machine):
    machine.user_file(
        user={"mine": {"command": "x"}, "chat": {"type": "http", "url": "https://SLACK.example/mcp/"}}
    )
    servers = {
        "same": {"command": "x", "env": {"A": "1"}},
        "eu": {"command": "y", "env": {"R": "eu"}},
        "us": {"command": "y", "env": {"R": "us"}},
        "eu-again": {"command": "y", "env": {"R": "eu"}},
    }
    plan = machine.plan(plugins=[install(machine, "kit", servers)], connectors=CONNECTORS)
    assert list(plan.servers) == ["mine", "chat", "plugin:kit:eu", "plugin:kit:us"]
    assert {name: note.by for name, note in plan.notes if isinstance(note, Shadowed)} == {
        "plugin:kit:same": "mine",
        "plugin:kit:eu-again": "plugin:kit:eu",
        "claude.ai Slack": "chat",
    }


def test_a_connector_is_reached_through_the_proxy(machine):
    server = machine.plan(connectors=CONNECTORS).servers["claude.ai Slack"]
    assert (server.spec.prefix, server.spec.url) == ("mcp__claude_ai_Slack__", "https://slack.example/mcp")
    assert server.endpoint.url == "https://proxy.example/v1/a%2F1"
    assert server.endpoint.headers == {"Authorization": "Bearer proxy-token"}
    machine.settings("project", disableClaudeAiConnectors=True)
    assert machine.states(connectors=CONNECTORS) == {}


def test_managed_mcp_json_shuts_out_all_else_in_plain_sight(machine):
    machine.write(machine.managed_mcp, {"mcpServers": {"corp": {"command": "managed"}}})
    machine.user_file(user={"corp": {"command": "mine"}, "mine": {"command": "x"}})
    options = {"servers": {"given": {"command": "y"}}, "connectors": CONNECTORS}
    plan = machine.plan(**options)
    assert (plan.servers["corp"].spec.command, plan.servers["corp"].blocked) == ("managed", None)
    for name in ("mine", "given", "claude.ai Slack"):
        assert plan.servers[name].blocked == "policy-rejected"
        assert plan.servers[name].verdict.file == str(machine.managed_mcp)
    machine.settings("managed", allowAllClaudeAiMcps=True)
    assert machine.states(**options)["claude.ai Slack"] is None


def test_managed_settings_can_add_remote_servers_and_admit_only_plugins(machine):
    corp = {"corp": {"type": "http", "url": "https://corp.example"}, "run": {"command": "x"}}
    machine.settings("managed", managedMcpServers=corp, strictPluginOnlyCustomization=["mcp"])
    machine.user_file(user={"mine": {"command": "x"}})
    states = machine.states(plugins=[install(machine, "kit", {"db": {"command": "x"}})])
    assert states == {"corp": None, "mine": "policy-rejected", "plugin:kit:db": None}
