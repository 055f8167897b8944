"""`add` and `import` write no secret into a committed file, and lose no restriction."""

import json
import shlex

import pytest

from mcpledger.config.importers import OTHER_HOSTS

URL = "https://example.com/mcp"


@pytest.mark.parametrize(
    "line",
    [
        "add -s project a -e DB_PASS=hunter2 -- x",
        "add -s project a -e 'TOKEN=${T:-hunter2}' -- x",
        "add -s project a -e DB=postgres://me:hunter2@db/app -- x",
        "add -s project a -- x --api-key hunter2",
        "add -s project a -- docker run -e DB_PASS=hunter2 image",
        f"add -s project a {URL}?api_key=hunter2",
        f"add -s project a {URL} -H 'Authorization: Bearer hunter2'",
        """add-json -s project a '{"url": "https://a.example", "headersHelper": "get --token hunter2"}'""",
        """add-json -s project a '{"url": "https://a", "oauth": """
        """{"clientId": "a", "clientSecret": "hunter2"}}'""",
        """add-json -s project a '{"command": "x", "apiKey": "hunter2"}'""",
    ],
)
def test_add_writes_a_secret_into_the_shared_file_only_when_asked(machine, command, line):
    verb, *rest = shlex.split(line)
    refusal = command(verb, *rest, status=2).err
    assert ("${NAME}" in refusal, "hunter2" in refusal, machine.mcp_json.exists()) == (True, False, False)
    command(verb, "--allow-secrets", *rest)
    assert "hunter2" in machine.mcp_json.read_text()


@pytest.mark.parametrize(
    "line",
    [
        "a -e NODE_ENV=production -e 'PORT=${PORT:-8080}' -e 'TOKEN=${T:-}' -e USE_AUTH=true -- x@1.2.3",
        "a -e 'DB=postgres://me:${PASSWORD}@db/app' -- x --token '${T}' --key-file ./key",
        f"a {URL}?region=eu -H 'Authorization: Bearer ${{T}}' -H 'X-Team: blue' --client-id me",
    ],
)
def test_add_writes_settings_and_variables_into_the_shared_file(machine, command, line):
    command("add", "-s", "project", *shlex.split(line))
    assert "a" in json.loads(machine.mcp_json.read_text())["mcpServers"]


def test_import_copies_no_tokens_and_shares_no_secret(machine, command):
    session = {"tokens": {"access_token": "hunter2"}, "clientInformation": {"client_secret": "hunter2"}}
    servers = {
        "web": {"transport": {"type": "streamableHttp", "url": URL}, "oauth": session, "metadata": session},
        "db": {"command": "x", "env": {"DB_PASS": "hunter2"}},
    }
    machine.write(OTHER_HOSTS["cline"].user_files()[0], {"mcpServers": servers})
    assert "db is left out: env.DB_PASS" in command("import", "cline", "-s", "project", status=1).err
    assert json.loads(machine.mcp_json.read_text()) == {"mcpServers": {"web": {"type": "http", "url": URL}}}


@pytest.mark.parametrize(
    ("host", "content", "forced"),
    [
        ("codex", '[mcp_servers.s]\ncommand = "x"\nenabled = false', {"disabled": True}),
        ("codex", '[mcp_servers.s]\ncommand = "x"\nenabled_tools = []', {"allowedTools": []}),
        ("codex", '[mcp_servers.s]\ncommand = "x"\nenvironment_id = "box"', None),
        ("gemini", {"mcpServers": {"s": {"command": "x", "includeTools": ["a"]}}}, {"allowedTools": ["a"]}),
        ("gemini", {"mcp": {"allowed": ["t"]}, "mcpServers": {"s": {"command": "x"}}}, {"disabled": True}),
        ("gemini", {"mcpServers": {"Off": {"command": "x"}}}, {"disabled": True}),
        ("cline", {"mcpServers": {"s": {"command": "x", "disabled": True}}}, {"disabled": True}),
        ("vscode", {"servers": {"s": {"command": "x", "sandboxEnabled": True}}}, None),
    ],
)
def test_import_leaves_out_what_claude_code_would_run_unrestricted(machine, command, host, content, forced):
    machine.write(machine.home / ".gemini" / "mcp-server-enablement.json", {"off": {"enabled": False}})
    machine.write(OTHER_HOSTS[host].user_files()[0], content)
    assert "is left out" in command("import", host, status=1).err
    assert machine.plan().servers == {}
    command("import", host, "--force", status=0 if forced else 1)
    written = [server.resolved.source.raw for server in machine.plan().servers.values()]
    assert written == ([{"type": "stdio", "command": "x"} | forced] if forced else [])


def test_import_turns_disabled_tools_into_rules_that_claude_code_reads(machine, command):
    settings = machine.settings("user", permissions={"deny": ["Bash"]}, model="any")
    content = (
        '[mcp_servers.db]\ncommand = "x"\ndisabled_tools = ["drop.table"]\nenv_vars = ["A", {name = "B"}]'
    )
    machine.write(OTHER_HOSTS["codex"].user_files()[0], content)
    command("import", "codex")
    assert json.loads(settings.read_text()) == {
        "permissions": {"deny": ["Bash", "mcp__db__drop_table"]},
        "model": "any",
    }
    raw = machine.plan().servers["db"].resolved.source.raw
    assert (raw["disabledTools"], raw["inheritEnv"]) == (["drop.table"], ["A", "B"])
