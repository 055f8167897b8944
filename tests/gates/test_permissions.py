"""Deny, then ask, then allow, then the mode."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcpledger.config.documents import Notes
from mcpledger.config.layers import Layer
from mcpledger.config.settings import Settings
from mcpledger.events.errors import ConfigError
from mcpledger.events.names import renamed_tools, server_prefixes
from mcpledger.gates.permissions import Permissions, Subject
from mcpledger.gates.rules import ACTIONS, read_rules
from tests.config.machine import warnings


def engine(servers=("db",), mode="default", **lists):
    rules = read_rules(Settings((Layer("user", "settings.json", {"permissions": lists}),)), {}, Notes())
    prefixes = server_prefixes(servers)
    permissions = Permissions(rules, {name: Subject(prefix) for name, prefix in prefixes.items()}, mode)

    def action(server, tool, arguments=None, **more):
        prefix = prefixes.get(server, "")
        name = renamed_tools(prefix, [tool]).get(tool, prefix + tool)
        return permissions.check(server, tool, name, arguments or {}, **more).action

    return action


@pytest.mark.parametrize(
    ("rule", "allows", "denies"),
    [
        *((rule, True, True) for rule in ("mcp__db", "mcp__db__*", "mcp__db__get_row", "mcp__db__get_*")),
        *((rule, True, True) for rule in ("mcp__db__*_row", "mcp__db__get_row(*)", " mcp__db ")),
        *((rule, False, True) for rule in ("*", "mcp__*", "mcp__d*", "mcp__*__get_*", "*row", "mcp__*b")),
        *((rule, False, True) for rule in ("mcp__DB", "get_row", "mcp__db__getRow", "MCP__db__GET-*")),
        *((rule, False, True) for rule in ("mcp_db_get_row", "mcp__db__.*", "mcp__.*__get.*", "db.get_row")),
        *(
            (rule, False, False)
            for rule in ("mcp__d", "mcp__db__get", "mcp__db2", "Bash(*)", "mcp__db__ge_*")
        ),
    ],
)
def test_rule_forms(rule, allows, denies):
    assert (engine(allow=[rule])("db", "get_row") == "allow") == allows
    assert (engine(deny=[rule])("db", "get_row") == "deny") == denies


NAMES = st.text("ab_.", min_size=1, max_size=4)


@given(st.sets(NAMES, min_size=2, max_size=4), NAMES, st.sampled_from(["", "__*"]))
@settings(max_examples=150)
def test_allowing_one_server_never_allows_another(servers, tool, ending):
    """Not even where one's name, with underscores, spells the start of the other's tools."""
    for server, prefix in server_prefixes(servers).items():
        action = engine(servers, allow=[prefix + "*"])
        assert {other for other in servers if action(other, tool) == "allow"} == {server}
        assert engine(servers, deny=[f"mcp__{server}{ending}"], allow=[prefix + "*"])(server, tool) == "deny"


MATCHING = ["mcp__db", "mcp__db__*", "mcp__db__t", "mcp__db__t*"]
RULES = st.lists(st.sampled_from([*MATCHING, "mcp__db__u", "mcp__other", "u"]), max_size=3)


@given(st.fixed_dictionaries(dict.fromkeys(ACTIONS, RULES)))
@settings(max_examples=150)
def test_the_strictest_matching_list_decides_however_specific_the_others(lists):
    expected = next((action for action in ACTIONS if set(lists[action]) & set(MATCHING)), "classify")
    assert engine(mode="auto", **lists)("db", "t") == expected


def test_a_rule_for_one_server_says_nothing_of_a_longer_name():
    assert engine(["a__b"], allow=["mcp__a", "mcp__a__*"], deny=["mcp__a__*"])("a__b", "t") == "ask"


def test_a_new_twin_does_not_free_a_server_or_tool_from_its_denial():
    action = engine(["my.db", "my_db"], "bypassPermissions", deny=["mcp__my_db__drop_all"])
    assert [action("my.db", "drop.all"), action("my_db", "drop_all"), action("my.db", "read")] == [
        "deny",
        "deny",
        "allow",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"sql": "drop\ntable"}, "deny"),
        ({"force": True}, "ask"),
        ({"limit": 5.0}, "ask"),
        ({"sql": [{"text": " DROP table"}]}, "deny"),
        ({"SQL": "drop"}, "deny"),
        ({"force": "yes"}, "ask"),
        ({"limit": "5e0"}, "ask"),
        ({"page": [{"size": 9}]}, "ask"),
        ({"sql": ["select"], "force": False, "limit": 50, "page": {"at": 9}, "size": 9}, "allow"),
        ({}, "allow"),
    ],
)
def test_a_rule_can_test_an_argument(arguments, expected):
    ask = ["mcp__db(force:true)", "mcp__*(limit:5)", "mcp__db(page.size:9)"]
    assert (
        engine(deny=["mcp__db__t(sql:drop*)"], ask=ask, allow=["mcp__db"])("db", "t", arguments) == expected
    )


@pytest.mark.parametrize(
    ("mode", "unmatched", "asked"),
    [
        *((mode, "ask", "ask") for mode in ("default", "manual", "acceptEdits", "plan")),
        ("auto", "classify", "ask"),
        ("dontAsk", "deny", "deny"),
        ("bypassPermissions", "allow", "ask"),
    ],
)
def test_modes(mode, unmatched, asked):
    action = engine(mode=mode, deny=["mcp__db__d"], ask=["mcp__db__q"], allow=["mcp__db__a"])
    assert [action("db", tool) for tool in "dqax"] == ["deny", asked, "allow", unmatched]
    assert [action("db", tool, needs_person=True) for tool in "dax"] == ["deny", asked, asked]


def test_built_in_tools_go_by_bare_names():
    action = engine(deny=["mcp__*", "Bash(rm -rf *)", "Drop*"], allow=["Read", "Bash", "Edit(./src)", "*"])
    assert [action("", tool) for tool in ("Read", "DropAll", "Bash", "Edit")] == [
        "allow",
        "deny",
        "ask",
        "ask",
    ]


@pytest.mark.parametrize(
    ("keys", "hidden"),
    [
        ({"allowedTools": ["read"]}, {"write", "wipe"}),
        ({"includeTools": []}, {"read", "write", "wipe"}),
        ({"tools": ["*"], "disallowedTools": ["mcp__db__write"]}, {"write"}),
        ({"disabledTools": ["w*"], "excludeTools": []}, {"write", "wipe"}),
    ],
)
def test_keys_that_restrict_tools_are_enforced(machine, keys, hidden):
    permissions = machine.plan(servers={"db": {"command": "x"} | keys}, allow=["mcp__db"]).permissions
    assert {
        tool for tool in ("read", "write", "wipe") if permissions.hides("db", tool, f"mcp__db__{tool}")
    } == hidden


def test_what_cannot_be_enforced_is_warned_of(machine):
    machine.settings("user", deny=["mcp__db"], permissions={"allow": ["mcp__*", "Bash(git *)"]})
    found = warnings(machine.plan(servers={"db": {"command": "x", "toolFilter": ["read"]}}))
    for part in (
        "'toolFilter' is ignored and restricts no tool",
        "inside permissions",
        "must name its",
    ):
        assert part in found
    assert "Bash" not in found


def test_managed_settings_can_keep_rules_and_modes_to_themselves(machine):
    permissions = {"allow": ["mcp__db__a"], "disableBypassPermissionsMode": "disable"}
    machine.settings("managed", allowManagedPermissionRulesOnly=True, permissions=permissions)
    machine.settings("user", permissions={"allow": ["mcp__db"]})
    plan = machine.plan(
        servers={"db": {"command": "x"}}, allow="mcp__db", permission_mode="bypassPermissions"
    )
    assert [plan.permissions.check("db", tool, f"mcp__db__{tool}", {}).action for tool in "ab"] == [
        "allow",
        "ask",
    ]
    with pytest.raises(ConfigError, match="permission_mode must be one of"):
        machine.plan(permission_mode="yolo")
