"""Which servers may run at all."""

import re

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcpledger.gates.globs import glob
from mcpledger.gates.urls import split_url, url_matches
from tests.config.machine import warnings

SERVERS = {
    "db": {"command": "npx", "args": ["db"]},
    "web": {"type": "http", "url": "https://a.example.com/mcp"},
}
NAMES = [{"serverName": "db"}, {"serverName": "web"}]


def running(machine, servers=SERVERS, **options):
    states = machine.states(servers=servers, **options)
    assert set(states.values()) <= {None, "policy-rejected"}
    return {name for name, blocked in states.items() if blocked is None}


@pytest.mark.parametrize(
    ("allowed", "denied", "expected"),
    [
        (None, None, {"db", "web"}),
        ([], None, set()),
        ("db", None, set()),
        (NAMES, [{"serverName": "db"}], {"web"}),
        (None, [{"serverCommand": ["npx", "db"]}], {"web"}),
        (None, [{"serverCommand": ["npx"]}], {"db", "web"}),
        (None, [{"serverUrl": "*"}], {"db"}),
        ([*NAMES, {"serverUrl": "https://other.example/*"}], None, {"db"}),
        ([*NAMES, {"serverCommand": ["npx", "db", "-v"]}], None, {"web"}),
        ([{"serverUrl": "https://*.example.com/*"}, {"serverCommand": ["npx", "db"]}], None, {"db", "web"}),
        ([{"serverName": "db", "serverUrl": "*"}, {"serverName": "web"}], None, {"web"}),
        (None, [7], set()),
        (None, [{"serverUrl": "https://${UNSET}/*"}], set()),
        (None, [{"serverName": "DB "}], {"web"}),
        (None, {"serverName": "db", "why": "a remark"}, {"web"}),
    ],
)
def test_lists(machine, allowed, denied, expected):
    machine.settings("managed", allowedMcpServers=allowed, deniedMcpServers=denied)
    assert running(machine) == expected


def test_a_refusal_names_its_rule_and_file_and_judges_expanded_values(machine, monkeypatch):
    monkeypatch.setenv("WHERE", "https://evil.example")
    file = machine.settings("user", deniedMcpServers=[{"serverUrl": "https://evil.example/*"}])
    verdict = machine.one({"url": "${WHERE}/mcp"}).verdict
    assert (verdict.gate, verdict.file) == ("policy", str(file))
    assert verdict.rule == 'deniedMcpServers {"serverUrl": "https://evil.example/*"}'


def test_a_denial_that_just_misses_is_warned_of(machine):
    machine.settings("user", deniedMcpServers=[{"serverName": "webb"}])
    assert "matches no server; did you mean web?" in warnings(machine.plan(servers=SERVERS))


def test_lists_merge_unless_the_managed_one_stands_alone(machine):
    machine.settings("managed", allowedMcpServers=NAMES[:1])
    machine.settings("user", allowedMcpServers=NAMES[1:])
    assert running(machine) == {"db", "web"}
    machine.write(
        machine.locations.managed / "managed-settings.d/10.json", {"allowManagedMcpServersOnly": "yes"}
    )
    machine.write(machine.locations.managed / "managed-settings.d/.hidden.json", "not JSON")
    assert running(machine) == {"db"}
    machine.settings("project", deniedMcpServers=NAMES[:1])
    assert running(machine) == set()


def test_an_untrusted_repository_cannot_widen_an_allowlist(machine):
    machine.settings("user", allowedMcpServers=NAMES[:1])
    machine.settings("project", allowedMcpServers=NAMES[1:])
    assert running(machine) == {"db"}
    assert running(machine, trust_project=True) == {"db", "web"}


@pytest.mark.parametrize("file", ["managed-settings.json", "managed-settings.d/a.json", "managed-mcp.json"])
@pytest.mark.parametrize("content", ['{"deniedMcpServers": [', "", "a folder", "a dead link"])
def test_a_managed_file_that_cannot_be_read_fails_closed(machine, file, content):
    path = machine.locations.managed / file
    machine.write(path, content)
    if content.startswith("a "):
        path.unlink()
        path.mkdir() if content == "a folder" else path.symlink_to("gone")
    plan = machine.plan(servers=SERVERS)
    assert {(item.blocked, item.verdict.file) for item in plan.servers.values()} == {
        ("policy-rejected", str(path))
    }


def test_managed_entries_skip_the_allowlist_only_if_literal(machine, monkeypatch):
    monkeypatch.setenv("CHOSEN", "x")
    machine.write(machine.managed_mcp, SERVERS | {"chosen": {"command": "${CHOSEN}"}})
    machine.settings("managed", allowedMcpServers=[], deniedMcpServers=NAMES[:1])
    assert running(machine, {}) == {"web"}


@pytest.mark.parametrize(("team", "expected"), [("a", {"web"}), ("*", set()), ("a.example.com/mcp#", set())])
def test_a_variable_cannot_widen_an_allowed_url(machine, monkeypatch, team, expected):
    monkeypatch.setenv("TEAM", team)
    machine.settings("managed", allowedMcpServers=[{"serverUrl": "https://${TEAM}.example.com/*"}])
    assert running(machine) == expected
    assert ("is skipped" in warnings(machine.plan())) == (not expected)


@pytest.mark.parametrize(
    ("pattern", "url", "allows", "denies"),
    [
        ("https://*.example.com/*", "https://A.b.Example.com./x", True, True),
        ("https://*.example.com/*", "https://evil.test/.example.com/", False, False),
        ("https://*.example.com/*", "https://a.example.com@evil.test/", False, False),
        ("https://*.example.com/*", "https://evil.test?.example.com/", False, False),
        ("https://*.example.com/*", "https://evil.test#.example.com/", False, False),
        ("https://*.example.com/*", "https://a.example.com.evil.test/", False, False),
        ("https://example.com", "https://user@example.com:443/any?x", True, True),
        ("https://example.com/*", "https://example.com", True, True),
        ("https://example.com/*", "https://example.com:8443/", False, True),
        ("https://example.com/*", "http://example.com/", False, False),
        ("*://localhost:*/*", "ws://localhost:1/x", True, True),
        ("https://*", "https://example.com:8443/x", True, True),
        ("https://example.com/mcp", "https://example.com/MCP", False, False),
        ("https://example.com/mcp", "https://example.com/mcp/", False, True),
        ("https://example.com/ok/*", "https://example.com/ok/%2e%2e/admin", False, True),
        ("https://example.com/admin/*", "https://example.com/ok/..//%61dmin/x", False, True),
        ("https://example.com/mcp?team=a*", "https://example.com/mcp?team=b", False, False),
        ("http://127.0.0.1:*", "http://0x7f.1:80/", True, True),
        ("http://127.0.0.1:*", "http://[::ffff:127.0.0.1]:1/", True, True),
        ("https://bücher.example", "https://xn--bcher-kva.example/", True, True),
    ],
)
def test_urls(pattern, url, allows, denies):
    parts = split_url(pattern), split_url(url)
    assert (url_matches(*parts, denying=False), url_matches(*parts, denying=True)) == (allows, denies)


@given(
    st.lists(st.sampled_from(["evil.test", "a.example.com", ".example.com", *"/@?#:.", "443"]), max_size=7)
)
@settings(max_examples=200)
def test_an_allowed_url_is_dialled_at_an_allowed_host(pieces):
    """The HTTP client's own parser is the judge."""
    url = "https://" + "".join(pieces)
    if url_matches(split_url("https://*.example.com/*"), split_url(url), denying=False):
        assert httpx.URL(url).host.rstrip(".").endswith(".example.com")


@given(st.text("ab*[?", max_size=6), st.text("ab[?\n", max_size=8))
@settings(max_examples=200)
def test_a_glob_agrees_with_its_regular_expression(pattern, text):
    expression = ".*".join(map(re.escape, pattern.split("*")))
    assert glob(pattern)(text) == bool(re.fullmatch(expression, text, re.DOTALL))
