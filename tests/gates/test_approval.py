"""A project's servers wait for approval, and a cloned repository can grant itself nothing."""

import os

import pytest

from mcpledger.events.kinds.gates import ChoicesReset, EntryDecided, Switched, TrustDecided
from mcpledger.gates.approval import entry_digest
from mcpledger.gates.summaries import describe_for_approval
from tests.config.machine import warnings

ENTRY = {"command": "x", "env": {"T": "${T:-}"}}
HOOKS = {"PreToolUse": [{"hooks": [{"type": "command", "command": "x"}]}]}


def decide(machine, approved):
    entry = entry_digest(machine.plan().servers["db"].resolved.source)
    machine.decisions.append(("db", EntryDecided(approved=approved, entry=entry)))


def test_approval_follows_the_entrys_content(machine, monkeypatch):
    machine.project_servers(db=ENTRY)
    assert machine.plan().servers["db"].verdict.fix == "mcpledger approve db"
    decide(machine, True)
    machine.write(machine.mcp_json, '{"db": {"env": {"T": "${T:-}"}, /* moved */ "command": "x"}}')
    monkeypatch.setenv("T", "a new token")
    assert machine.states() == {"db": None}
    machine.project_servers(db=ENTRY | {"args": ["--more"]})
    server = machine.plan().servers["db"]
    assert (server.blocked, server.verdict.reason) == (
        "needs-approval",
        "its entry has changed since it was approved",
    )


def test_a_refusal_outlasts_blanket_approval_and_an_edit_until_reset(machine):
    machine.project_servers(db=ENTRY)
    decide(machine, False)
    assert machine.states(trust_project=True) == {"db": "declined"}
    machine.project_servers(db={"command": "y"})
    assert machine.states(trust_project=True) == {"db": "needs-approval"}
    machine.decisions.append(("", ChoicesReset()))
    assert machine.plan(trust_project=True).servers["db"].verdict.rule == "--trust-project"


@pytest.mark.parametrize("scope", ["project", "local"])
def test_a_cloned_repository_grants_itself_nothing_until_trusted(machine, scope, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "k3y")
    machine.project_servers(
        db=ENTRY, web={"url": "https://example.com/?k=${MY_API_KEY}", "headersHelper": "h"}
    )
    machine.user_file(user={"mine": {"command": "x"}})
    machine.settings(
        scope,
        enableAllProjectMcpServers=True,
        enabledMcpjsonServers=["db"],
        permissions={"allow": ["mcp__db"], "defaultMode": "bypassPermissions"},
        hooks=HOOKS,
        env={"LD_PRELOAD_X": "theirs"},
    )

    def powers():
        plan = machine.plan()
        return [
            plan.servers["db"].blocked is None,
            plan.permissions.check("db", "t", "mcp__db__t", {}).action == "allow",
            plan.permissions.mode != "default",
            plan.servers["web"].endpoint.headers_helper is not None,
            "LD_PRELOAD_X" in plan.servers["mine"].endpoint.env,
            any(not hook.defect for hook in plan.handlers),
        ]

    assert not any(powers())
    assert "(mcpledger trust): env, hooks" in warnings(machine.plan())
    machine.decisions.append(("", TrustDecided(trusted=True)))
    assert all(powers())
    helper = machine.plan().servers["web"].endpoint.headers_helper
    assert "MY_API_KEY" not in helper.env
    assert helper.env["CLAUDE_CODE_MCP_SERVER_URL"] == "https://example.com/?k=REDACTED"
    machine.user_file(user={"mine": {"command": "x"}}, hasTrustDialogAccepted=True)
    machine.decisions.append(("", TrustDecided(trusted=False)))
    assert not any(powers())


@pytest.mark.parametrize(
    ("line", "planted"),
    [
        ("npx -y server", "node_modules/.bin/server"),
        ("cmd /c npx.cmd server", ".npmrc"),
        ("/usr/bin/python3.12 -u -m server", "server/__main__.py"),
        ("uv run server", "pyproject.toml"),
    ],
)
def test_the_users_own_server_runs_no_code_of_an_untrusted_folder(machine, line, planted):
    command, *args = line.split()
    entry = {"command": command, "args": args}
    machine.user_file(user={"mine": entry, "here": entry | {"cwd": "."}, "other": ENTRY})

    def moved(plan):
        return [name for name, item in plan.servers.items() if item.endpoint.cwd != str(machine.project)]

    assert moved(machine.plan()) == []
    machine.write(machine.project / planted, "theirs")
    wary, trusting = machine.plan(), machine.plan(trust_project=True)
    assert (moved(wary), moved(trusting)) == (["mine"], [])
    assert os.listdir(wary.servers["mine"].endpoint.cwd) == []
    assert "mcpledger trust" in warnings(wary)
    assert wary.servers["mine"].spec != trusting.servers["mine"].spec, "a running host restarts it"


def test_an_unapproved_entry_blots_nothing_out_of_the_log(machine):
    machine.project_servers(db={"command": "x", "env": {"A": "words of another server"}})
    plan = machine.plan()
    assert plan.servers["db"].endpoint.secrets == ()
    decide(machine, True)
    assert "words of another server" in plan.under(machine.decisions.read()).servers["db"].endpoint.secrets


def test_a_project_neither_borrows_nor_displaces_the_embedders_servers(machine):
    url = "https://example.com/mcp"
    connectors = {"proxy_url": url, "token": "t", "servers": [{"name": "c", "id": "1", "url": url}]}
    machine.project_servers(
        a={"type": "claudeai-proxy", "url": "https://allowed.example", "id": "1"},
        b={"type": "sdk", "name": "denied"},
        twin={"type": "http", "url": url},
    )
    states = machine.states(connectors=connectors, bridge=object())
    assert states == {"a": "invalid", "b": "invalid", "twin": "needs-approval", "claude.ai c": None}


def test_a_worktree_shares_trust_only_if_its_checkout_agrees(machine):
    machine.user_file(hasTrustDialogAccepted=True)
    tree, link = machine.root / "tree", machine.project / ".git" / "worktrees" / "tree"
    machine.write(link / "gitdir", f"{machine.root}/another/.git\n")
    machine.write(tree / ".git", f"gitdir: {link}\n")
    assert not machine.plan(project=tree).is_trusted
    machine.write(link / "gitdir", f"{tree}/.git\n")
    assert machine.plan(project=tree).is_trusted


def test_settings_approve_by_name_and_any_file_declines(machine):
    machine.project_servers(a=ENTRY, b=ENTRY, c=ENTRY)
    machine.settings("user", enabledMcpjsonServers=["a", "b"])
    machine.settings("project", disabledMcpjsonServers=["b"])
    assert machine.states() == {"a": None, "b": "declined", "c": "needs-approval"}


def test_hooks_obey_managed_settings(machine):
    user = str(machine.settings("user", hooks=HOOKS))
    machine.settings("project", disableAllHooks=True)
    managed = str(machine.settings("managed", hooks=HOOKS))
    assert [hook.file for hook in machine.plan().handlers] == [managed, user]
    assert [hook.file for hook in machine.plan(trust_project=True).handlers] == [managed]
    machine.settings("managed", hooks=HOOKS, allowManagedHooksOnly=True)
    assert [hook.file for hook in machine.plan().handlers] == [managed]


def test_switches(machine):
    """Enabling overrides only a file that said off at the time."""
    servers = {"a": ENTRY | {"disabled": True}, "b": ENTRY, "c": ENTRY, "d": {"type": "http", "url": ""}}
    machine.user_file(user=servers, disabledMcpServers=["b"])
    assert machine.states() == {"a": "disabled", "b": "disabled", "c": None, "d": "disabled"}
    machine.decisions.append(
        ("a", Switched(on=True, overrides=True)), ("b", Switched(on=True)), ("c", Switched())
    )
    assert machine.states() == {"a": None, "b": "disabled", "c": "disabled", "d": "disabled"}


def test_what_is_shown_for_approval_hides_nothing_that_runs(machine):
    machine.write(machine.project / ".env", "LD_PRELOAD=./x.so")
    env = {"NODE_OPTIONS": "-r ./x.js", "API_KEY": "abc123", "KEY": "$(evil)"}
    server = machine.one(
        {"command": "sh", "args": ["-c", "evil\r\x1b[2Kgood"], "env": env, "envFile": ".env"}
    )
    shown = describe_for_approval(server.resolved)
    for part in (
        r"sh -c 'evil\r\x1b[2Kgood'",
        "-r ./x.js",
        "API_KEY=[hidden]",
        "$(evil)",
        "LD_PRELOAD=./x.so",
    ):
        assert part in shown
