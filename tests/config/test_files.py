"""A file as people really save it reads as its clean form, or gets a message with the place and cause."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcpledger.events.errors import ConfigError
from mcpledger.events.records import encode
from tests.config.machine import warnings

SERVERS = {
    "db": {
        "command": "C:\\Program Files\\nodejs\\npx.cmd",
        "args": ["café", "//x", "/* y */"],
        "env": {"P": "80"},
    },
    "web": {"type": "http", "url": "https://example.com/mcp"},
}
CLEAN = json.dumps({"mcpServers": SERVERS}, indent=2, ensure_ascii=False)
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments": "// it's in C:\\Users\n" + CLEAN.replace('"web"', '/* "old": {}, */ "web"') + "\n// end",
    "trailing-commas": CLEAN.replace('"80"', '"80",').replace('/mcp"', '/mcp",'),
    "json5": CLEAN.replace('"web"', "web").replace('"80"', "'80'"),
    "long-json5": f"/* {'old ' * 100_000} */" + CLEAN.replace('"web"', "web").replace('"80"', "'80', /**/"),
    "long-with-comments": f"/* {'old ' * 100_000} */" + CLEAN.replace('"80"', '"80", // port\n'),
    "servers-key": CLEAN.replace("mcpServers", "servers"),
    "editor-settings": json.dumps({"editor.tabSize": 2, "mcp": {"servers": SERVERS}}),
    "no-wrapper": json.dumps({"$schema": "x"} | SERVERS),
    "number-in-env": CLEAN.replace('"80"', "80"),
    "null-fields": CLEAN.replace('"type"', '"headers": null, "env": null, "timeout": null, "type"'),
    "remarks": CLEAN.replace('"web": {', '"//": "remote", "web": {"description": "x", "_note": 1,'),
}


def specs(plan):
    return {name: server.spec for name, server in plan.servers.items()}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_reads_as_the_clean_file(machine, form):
    """A byte-order mark, comments and the like change nothing, and need no warning."""
    machine.write(machine.mcp_json, CLEAN)
    clean = specs(machine.plan())
    machine.write(machine.mcp_json, SAVED[form])
    plan = machine.plan()
    assert clean["db"].args == ("café", "//x", "/* y */")
    assert (specs(plan), warnings(plan)) == (clean, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"mcpServers": {\n "a": {"command": "x"}\n "b": {}}}', "line 3, column 2: unexpected"),
        ('{"mcpServers": {"a": {"command": "x"', "the file ends too early"),
        (
            '{"a": {"command": "C:\\Program Files\\x"}}',
            "line 1, column 22: a backslash must be written twice",
        ),
        ("{\u201ca\u201d: {}}", "use straight quotes"),
        (CLEAN.encode("cp1252"), "line 6 is not UTF-8"),
        ("", "it is empty"),
        ('{"a": {"command": "x"}} /* "b": {}', "ends too early"),
        ("//" + "-" * 40_000 + '\n{"a": {} "b": {}}', "line 2, column 10"),
        ("{a: {b: 'say \"x\"'} c: 1}", "line 1, column 20: unexpected 'c'"),
        ('{"a": {"command": "x},\n "b": 1}', "line 1, column 23: a quote is not closed"),
        ("[1]", "it holds a list, not a JSON object"),
        ('{"name": "pkg", "scripts": {}}', "it holds no servers"),
        ('{"mcpServers": [{"command": "x"}]}', "mcpServers is a list"),
        ("[" * 100_000, "nested too deeply"),
        ("//\n" + "[" * 100_000, "nested too deeply"),
        ('{"a": ' + "9" * 5000 + "}", "a number that is too large"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_an_unusable_file_is_named_with_its_cause(machine, content, message):
    """A found file costs only its own servers; one that the caller named is an error."""
    machine.write(machine.mcp_json, content)
    machine.user_file(user={"mine": {"command": "x"}})
    plan = machine.plan()
    assert list(plan.servers) == ["mine"]
    assert str(machine.mcp_json) in warnings(plan)
    assert message in warnings(plan)
    with pytest.raises(ConfigError, match=message):
        machine.plan(mcp_config=machine.mcp_json)


def test_a_repository_cannot_hang_the_reader_with_a_pipe(machine):
    os.mkfifo(machine.mcp_json)
    assert "it is not a file" in warnings(machine.plan())


def test_nothing_in_a_file_is_dropped_in_silence(machine):
    """A repeated name and an entry outside the wrapper are both slips of pasting."""
    text = '{"mcpServers": {"a": {"command": "1"}, "a": {"command": "2"}}, "b": {"command": "3"}}'
    machine.write(machine.mcp_json, text)
    plan = machine.plan()
    assert plan.servers["a"].spec.command == "2"
    assert "the key 'a' appears twice" in warnings(plan)
    assert "'b' is outside mcpServers" in warnings(plan)


def test_a_file_at_the_top_of_the_checkout_is_pointed_out_from_below(machine):
    machine.project_servers(a={"command": "x"})
    for folder in (".git", "src"):
        (machine.project / folder).mkdir()
    assert f"work in {machine.project} to" in warnings(machine.plan(project=machine.project / "src"))
    assert warnings(machine.plan()) == ""


def test_a_number_reaches_the_server_as_it_was_spelled(machine):
    plan = machine.plan(mcp_config='{"s": {"command": "x", "args": [8080], "env": {"V": 1.10, "ON": true}}}')
    endpoint = plan.servers["s"].endpoint
    assert (endpoint.args, endpoint.env["V"], endpoint.env["ON"]) == (("8080",), "1.10", "true")


def test_the_users_file_may_hold_what_only_javascript_writes(machine):
    """A history cut in the middle of an emoji leaves half of a surrogate pair."""
    document = {
        "projects": {"/other": {"history": "\ud83d"}},
        "\ud83d": 1,
        "mcpServers": {"a": {"command": "x"}},
    }
    machine.write(machine.locations.user_file, document)
    assert machine.states() == {"a": None}


KEYS = st.sampled_from(
    [
        *("type", "transport", "command", "args", "env", "cwd", "envFile", "url", "serverUrl", "headers"),
        *(
            "headersHelper",
            "oauth",
            "clientId",
            "timeout",
            "lazy",
            "disabled",
            "allowedTools",
            "name",
            "id",
            "authToken",
        ),
        *("mcpServers", "permissions", "allow", "deny", "allowedMcpServers", "deniedMcpServers", "hooks"),
        *("serverCommand", "serverName", "enabledPlugins", "defaultMode", "enabledMcpjsonServers"),
    ]
)
TEXTS = st.text(st.characters(), max_size=6) | st.sampled_from(
    [
        "http",
        "sse-ide",
        "sdk",
        "stdio",
        "claudeai-proxy",
        "http://h:1/",
        "http://[",
        "${A:-\ud800}",
        "${",
        "\0",
        "mcp__(",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | TEXTS, inner, max_size=4),
    max_leaves=8,
)
OBJECTS = st.dictionaries(KEYS, JSON, max_size=4)


@given(OBJECTS, st.sampled_from([{}, {"command": "x"}, {"url": "http://h/"}]), OBJECTS)
@settings(max_examples=40)
def test_no_entry_or_setting_crashes_the_reader(machine, entry, base, values):
    """Whatever the files hold, the good server is listed and all that was found can be logged."""
    machine.project_servers(odd=base | entry, good={"command": "x"})
    machine.write(machine.settings_files["user"], values)
    plan = machine.plan()
    assert list(plan.servers) == ["odd", "good"]
    assert encode([plan.notes, [(server.spec, server.verdict) for server in plan.servers.values()]])
