"""What one entry means."""

import json

import pytest

from mcpledger.events.records import encode
from tests.config.machine import warnings

URL = "https://example.com/mcp"


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("npx x", "the entry is text"),
        ({"endpoint": URL}, "neither a command nor a url (it has 'endpoint')"),
        ({"type": "grpc", "url": URL}, "type 'grpc' is unknown"),
        ({"type": "http"}, "needs a url"),
        ({"type": "http", "transport": "sse", "url": URL}, "disagree"),
        ({"command": "x", "args": "-y x"}, "args is text, not a list"),
        ({"command": "x", "args": ["a", {}]}, "args[1] is an object"),
        ({"command": "x", "env": ["A=1"]}, "env is a list"),
        ({"command": "C:\new\tools"}, "single backslashes"),
        ({"command": "x", "timeout": "soon"}, "timeout must be a number of milliseconds"),
        ({"command": "x", "disabled": "perhaps"}, "disabled must be true or false"),
        ({"command": "x", "cwd": "nowhere"}, "is not a folder"),
        ({"command": "x", "envFile": ".env"}, ".env: there is no such file"),
        ({"command": "x", "disabledTools": "a"}, "disabledTools is text"),
        ({"command": "x", "disableTools": ["a"]}, "would restrict nothing"),
        ({"command": "x", "disable": True}, "would restrict nothing"),
        ({"command": "x", "inheritEnv": "TOKEN"}, "inheritEnv must be true, false or a list"),
        ({"url": "example.com/mcp"}, "url must begin with http:// or https://"),
        ({"url": "http://h:port/"}, "malformed host or port"),
        ({"url": "http://good.example\\@evil.example/"}, "backslash"),
        ({"url": URL, "headers": {"A": "1\r\nB: 2"}}, "headers.A holds a line break"),
        ({"type": "ws-ide", "url": "ws://127.0.0.1.example.com/"}, "must be on this machine"),
        ({"command": "x", "args": ["x" * 200_000]}, "args[0] is longer than"),
        ({"command": "x", "more": json.loads("[" * 30 + "]" * 30)}, "nested more than"),
        ({"url": URL, "oauth": {"callbackPort": "x"}}, "oauth.callbackPort"),
        ({"type": "sdk", "name": "x"}, "bridge="),
        ({"type": "in-process", "server": "x"}, "only be given in code"),
    ],
)
def test_a_bad_entry_is_explained_and_costs_no_other(machine, entry, reason):
    machine.user_file(user={"before": {"command": "x"}, "bad": entry, "after": {"serverUrl": URL}})
    plan = machine.plan()
    assert [server.blocked for server in plan.servers.values()] == [None, "invalid", None]
    verdict = plan.servers["bad"].verdict
    assert reason in verdict.reason
    assert (verdict.gate, verdict.file) == ("config", str(machine.locations.user_file))
    assert plan.servers["after"].endpoint.url == URL


@pytest.mark.parametrize(
    ("entry", "transport", "is_inferred"),
    [
        ({"url": URL}, "http", True),
        ({"url": "https://example.com/sse?x=1"}, "sse", True),
        ({"url": "wss://example.com"}, "ws", True),
        ({"url": URL, "type": "streamable-http"}, "http", False),
        ({"url": URL, "type": "streamableHttp"}, "http", False),
        ({"url": URL, "transport": "SSE"}, "sse", False),
        ({"transport": {"type": "sse", "url": URL}}, "sse", False),
    ],
)
def test_a_transport_is_understood_however_it_is_spelled(machine, entry, transport, is_inferred):
    plan = machine.plan(servers={"s": entry})
    assert (plan.servers["s"].spec.transport, plan.servers["s"].blocked) == (transport, None)
    assert ("no type" in warnings(plan)) == is_inferred


def test_variables_are_expanded_before_the_entry_is_judged(machine, monkeypatch):
    monkeypatch.setenv("SERVER_URL", URL)
    entry = {"type": "http", "url": "${SERVER_URL}", "headers": {"Authorization": "Bearer ${MY_TOKEN}"}}
    unset = machine.one(entry)
    assert (unset.blocked, unset.verdict.fix) == ("invalid", "export MY_TOKEN=...")
    assert "headers.Authorization needs the variable MY_TOKEN" in unset.verdict.reason
    monkeypatch.setenv("MY_TOKEN", "t0ken")
    server = machine.one(entry)
    assert (server.endpoint.url, server.endpoint.headers) == (URL, {"Authorization": "Bearer t0ken"})
    assert (server.spec.url, server.spec.headers) == (entry["url"], entry["headers"])


@pytest.mark.parametrize(
    ("written", "expanded"),
    [
        ("${A}-${env:A}", "a-a"),
        ("${UNSET:-x y}|${EMPTY:-d}|${EMPTY}|${UNSET:-}|${A:-d}", "x y|d|||a"),
        ("${UNSET:-${A}}", "a"),
        ("${NESTED}", "${A}"),
        ("$A costs $5, ${1} ${f%.*} ${ $", "$A costs $5, ${1} ${f%.*} ${ $"),
        ("${workspaceFolderBasename}${/}x", "project/x"),
    ],
)
def test_expansion(machine, monkeypatch, written, expanded):
    for name, value in {"A": "a", "EMPTY": "", "NESTED": "${A}"}.items():
        monkeypatch.setenv(name, value)
    assert machine.one({"command": "x", "args": [written]}).endpoint.args == (expanded,)


def test_an_editors_prompt_is_never_sent_as_text(machine):
    server = machine.one({"command": "x", "env": {"K": "${input:api-key}"}})
    assert server.blocked == "invalid"
    assert "${API_KEY}" in server.verdict.fix


def test_slips_are_warned_of_and_whitespace_is_kept(machine):
    entry = {
        "command": "x",
        "env": {"K": "v ", "T": "$MY_TOKEN"},
        "arg": ["a"],
        "timeout": 60,
        "autoApprove": ["t"],
    }
    plan = machine.plan(mcp_config=json.dumps({"s": entry}))
    assert plan.servers["s"].endpoint.env["K"] == "v "
    for part in ("env.K begins or ends", "env.T is passed on", "mean 'args'", "timeout 60", "autoApprove is"):
        assert part in warnings(plan)


def test_a_child_gets_the_environment_with_its_own_on_top(machine, monkeypatch):
    for name in ("OTEL_HEADERS", "CLAUDECODE", "KEPT", "B"):
        monkeypatch.setenv(name, "outer")
    machine.write(
        machine.project / "sub" / ".env", "\ufeffexport A='from file'\r\nB=file # remark\r\nC=file\r\n"
    )
    entry = {"command": "x", "cwd": "${workspaceFolder}/sub", "envFile": "sub/.env", "env": {"C": "entry"}}
    endpoint = machine.one(entry).endpoint
    assert [endpoint.env[name] for name in ("KEPT", "A", "B", "C")] == ["outer", "from file", "file", "entry"]
    assert not {"OTEL_HEADERS", "CLAUDECODE"} & endpoint.env.keys()
    assert (endpoint.cwd, endpoint.env["CLAUDE_PROJECT_DIR"]) == (
        f"{machine.project}/sub",
        str(machine.project),
    )
    monkeypatch.setenv("CLAUDE_CODE_MCP_ALLOWLIST_ENV", "1")
    assert {"KEPT", "PATH", "C"} & machine.one(entry).endpoint.env.keys() == {"PATH", "C"}


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"ANY": "CANARY-value"}},
        {"command": "x", "env": {"ANY": "${UNSET:-CANARY-value}"}},
        {"command": "x", "env": {"DB": "postgres://me:CANARY-value@db/app"}},
        {"command": "x", "args": ["${UNSET:-CANARY-value}"]},
        {"command": "x", "args": ["--api-key", "CANARY-value"]},
        {"command": "x", "args": ["--accessToken=CANARY-value"]},
        {"command": "x", "args": ["-e", "DB_PASSWORD=CANARY-value"]},
        {"command": "x", "args": ["--header", "Authorization: Bearer CANARY-value"]},
        {"command": "x", "args": ["--config", '{"apiKey": "CANARY-value"}']},
        {"command": "x", "args": ["postgres://me:CANARY-value@db/app"]},
        {"command": "x", "args": ["postgres://me:p@CANARY-value@db/app"]},
        {"command": "x", "args": ["me:CANARY-value@tcp(db:3306)/app"]},
        {"command": "sh", "args": ["-c", "serve --token CANARY-value --port 1"]},
        {"command": "x", "args": ["ghp_CANARY-value-and-more"]},
        {"command": "x", "args": ["CANARY-value"], "env": {"ANY": "CANARY-value"}},
        {"command": "x", "args": ["${FROM_OUTSIDE}"]},
        {"url": "https://example.com/mcp?a=1&k=CANARY-value"},
        {"url": "${UNSET:-https://example.com}/mcp?k=CANARY-value"},
        {"url": "https://example.com/s/CANARY-value-0123456789/mcp"},
        {"url": URL, "headers": {"X-Any": "CANARY-value"}},
        {"type": "sse-ide", "url": "http://localhost:1/", "authToken": "CANARY-value"},
    ],
    ids=json.dumps,
)
def test_a_secret_stays_out_of_the_spec_and_is_known_for_scrubbing(machine, monkeypatch, entry):
    monkeypatch.setenv("FROM_OUTSIDE", "CANARY-value")
    plan = machine.plan(mcp_config=json.dumps({"s": entry}))
    server = plan.servers["s"]
    assert server.blocked is None
    assert "CANARY" not in encode([server.spec, plan.notes]).decode() + repr(server) + repr(plan)
    assert any("CANARY-value" in secret and "/" not in secret for secret in server.endpoint.secrets)


def test_a_token_that_nothing_marks_is_known_by_its_shape(machine):
    tokens = [
        "AKIA" + "EXAMPLEXAMPLEXAM",
        "AIza" + "example" * 5,
        "0a1b2c3d-1111-2222-3333-444455556666",
        "q7Lw+Zp0/uT3vXn8KdR2mYb5HcA9sEf4JgN6iOt1",
        "k3v9qzjw7xmplr2dhtby",
    ]
    server = machine.one({"command": "sh", "args": ["-c", f"serve {' '.join(tokens)} now", *tokens]})
    assert [token for token in tokens if token in str(server.spec.args)] == []
    assert set(tokens) <= set(server.endpoint.secrets)
    assert server.spec.args[1].endswith("] now")


def test_a_urls_login_is_known_as_the_header_that_carries_it(machine):
    assert "bWU6cEBzcw==" in machine.one({"url": "https://me:p%40ss@example.com"}).endpoint.secrets


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "cwd": "${TOKEN}"},
        {"command": "x", "envFile": "${TOKEN}"},
        {"url": URL, "headers": {"Authorization: Bearer CANARY": ""}},
    ],
)
def test_the_reason_why_an_entry_is_invalid_holds_no_secret(machine, monkeypatch, entry):
    monkeypatch.setenv("TOKEN", "CANARY")
    server = machine.one(entry)
    assert server.blocked == "invalid"
    assert b"CANARY" not in encode([server.spec, server.verdict])


def test_an_entry_can_ask_for_the_project_as_a_root_or_refuse_all_roots(machine):
    specs = [machine.one({"command": "x"} | keys).spec for keys in ({"roots": True}, {}, {"roots": False})]
    assert [(spec.project_root, spec.roots) for spec in specs] == [
        (True, True),
        (False, True),
        (False, False),
    ]


def test_the_longest_url_is_masked_in_linear_time(machine):
    """An untrusted project's entry is masked before anyone approves it. Quadratic time would be minutes."""
    assert machine.one({"url": f"{URL}?{'a=' * 60_000}"}).blocked is None


def test_ordinary_arguments_stay_readable(machine):
    args = (
        *(
            "-y",
            "@modelcontextprotocol/server-filesystem@2025.8.21",
            "/srv/build-20250101-0123456789abcdef/data",
        ),
        *(
            "--port",
            "8080",
            "--token-file",
            "/run/token",
            "https://example.com/v1/mcp",
            "mcp-server-sqlite3-readonly",
            "build/x86_64-linux-gnu/bin/server2",
            "com.example.MyMcpServerApplication",
            "image@sha256:" + "9f86d081" * 8,
        ),
    )
    assert machine.one({"command": "npx", "args": args}).spec.args == args


def test_identity_follows_the_expanded_entry(machine, monkeypatch):
    """Two accounts never share cached listings; a changed deadline keeps them."""
    entry = {"url": URL, "headers": {"Authorization": "${T}"}}
    monkeypatch.setenv("T", "one")
    first = machine.one(entry).spec
    assert first.auth == "static"
    assert machine.one(entry | {"timeout": 5000}).spec.identity == first.identity
    monkeypatch.setenv("T", "two")
    assert machine.one(entry).spec.identity != first.identity


@pytest.mark.parametrize(
    ("entry", "variables", "expected"),
    [
        ({}, {}, {"start_ms": 30_000, "silence_ms": 1_800_000, "probe": True, "idle_stop_ms": 0}),
        ({"command": None, "url": URL}, {}, {"silence_ms": 300_000, "auth": "oauth"}),
        ({"type": "sse", "url": URL}, {}, {"probe": False}),
        ({"type": "ws-ide", "url": "ws://[::1]:1"}, {}, {"silence_ms": 0, "auth": "none"}),
        (
            {},
            {"MCP_TIMEOUT": "7", "MCP_TOOL_TIMEOUT": "5"},
            {"start_ms": 7, "call_ms": 1000, "silence_ms": 1000},
        ),
        ({"timeout": 9_000_000}, {"MCP_TOOL_TIMEOUT": "5"}, {"call_ms": 9_000_000, "silence_ms": 9_000_000}),
        ({}, {"CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": "0"}, {"silence_ms": 0}),
        (
            {},
            {"MCP_PROTOCOL_NEGOTIATION": "legacy", "MCP_TIMEOUT": "5s"},
            {"probe": False, "start_ms": 30_000},
        ),
        ({"lazy": True, "startupTimeout": 50}, {}, {"idle_stop_ms": 600_000, "start_ms": 50}),
        ({"lazy": True, "idleStop": 0, "idleTimeout": 20}, {}, {"idle_stop_ms": 0, "silence_ms": 20}),
    ],
)
def test_deadlines_come_from_the_entry_then_the_environment(machine, monkeypatch, entry, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    spec = machine.one({"command": "x"} | entry).spec
    assert {key: getattr(spec, key) for key in expected} == expected
