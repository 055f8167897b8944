"""A server gets a credential of the host's only if its entry asks for it."""

import json

import pytest

import mcpledger
from mcpledger.config.masker import environment_secrets
from mcpledger.events.redaction import Redactor
from tests.config.machine import DIGESTER, warnings
from tests.support import Fault, FaultyServer, hosting, until

CREDENTIALS = {  # By name: the value, with the secret in angle brackets.
    "OPENAI_API_KEY": "<swordfish>",
    "OPENAI_APIKEY": "<marlinspike>",
    "AWS_SECRET_ACCESS_KEY": "<wJalr/K7MDENG>",
    "PGPASSWORD": "<hunter2>",
    "MYSQL_PWD": "<tiger>",
    "DB_PASS": "<s3cr3t>",
    "PIN_PASSWORD": "<7391846>",
    "ENCRYPTIONKEY": "<rosebud>",
    "GH_TOKENS": "<rosebud>",
    "githubToken": "<octopus-ink>",
    "DATABASE_URL": "postgres://app:<pa55w0>@db/app",
    "REDIS": "redis://:<cachepw>@cache:6379",
    "JDBC": "jdbc:mysql://db/app?user=a&password=<jdbcpw1>",
    "STORAGE": "AccountName=a;AccountKey=<Zm9vYmFy>;Suffix=x",
    "GH": "<ghp_" + "example" * 4 + ">",
    "UNMARKED": "<q7LwZp0uT3vXn8KdR2mYb5Hc>",
}
SETTINGS = {
    "NODE_ENV": "production",
    "PWD": "/srv/app",
    "SSH_AUTH_SOCK": "/tmp/ssh-x/agent.1",
    "GIT_ASKPASS": "helper",
    "AUTH_MODE": "oauth",
    "USE_AUTH": "true",
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_MCP_OUTPUT_TOKENS": "25000",
    "API_URL": "https://example.com/v1?region=eu",
    "GITHUB_SHA": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "OS_AUTH_URL": "https://example.com/v3",
    "KEYBOARD": "colemak",
}
PROXY = "http://me:proxypw@127.0.0.1:9"


@pytest.fixture
def environment(monkeypatch):
    values = {name: value.replace("<", "").replace(">", "") for name, value in CREDENTIALS.items()}
    values |= SETTINGS | {
        "HTTPS_PROXY": PROXY,
        "MCPLEDGER_SERVE_TOKEN": "t" * 16,
        "MCP_CLIENT_SECRET": "s" * 8,
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    return values


async def test_a_real_server_gets_settings_and_the_proxy_but_no_credential(environment):
    async with hosting() as (host, _):
        seen = (await host.call("mcp__s__environment")).text
        notes = " ".join(host.why("s").notes)
    assert {name for name in environment if f'"{name}"' in seen} == {*SETTINGS, "HTTPS_PROXY"}
    assert all(name in notes for name in CREDENTIALS)


@pytest.mark.parametrize(
    ("keys", "passed"),
    [
        ({"inheritEnv": True}, set(CREDENTIALS)),
        ({"inheritEnv": False}, set()),
        ({"inheritEnv": ["DB_PASS", "UNSET"]}, {"DB_PASS"}),
        ({"env": {"GH": "${GH}"}}, {"GH"}),
        (
            {"args": ["run", "-e", "GH", "--env=REDIS", "--env", "JDBC", "-e", "DB_PASS=x"]},
            {"GH", "REDIS", "JDBC"},
        ),
        ({"args": ["-c", "serve --key $GH"]}, {"GH"}),
        ({"args": ["GH"]}, set()),
    ],
)
def test_an_entry_names_the_credentials_that_it_needs(machine, environment, keys, passed):
    server = machine.one({"command": "x"} | keys)
    assert server.endpoint.env.keys() & CREDENTIALS.keys() == passed
    assert set(server.spec.withheld) == CREDENTIALS.keys() - passed
    assert not server.endpoint.env.keys() & {"MCPLEDGER_SERVE_TOKEN", "MCP_CLIENT_SECRET"}


def test_a_launcher_gets_its_registrys_credentials_but_an_untrusted_npmrc_names_none(machine, monkeypatch):
    names = ("NPM_TOKEN", "npm_config__authToken", "UV_INDEX_CORP_PASSWORD", "OPENAI_API_KEY")
    for name in names:
        monkeypatch.setenv(name, "swordfish")
    machine.write(
        machine.home / ".npmrc", "; ${OPENAI_API_KEY}\r\n//example.com/:_authToken=${NPM_TOKEN}\r\n"
    )
    machine.write(machine.project / ".npmrc", "//example.org/:_authToken=${OPENAI_API_KEY}")

    def passed(command, *args, **options):
        env = machine.one({"command": command, "args": args}, **options).endpoint.env
        return tuple(name for name in names if name in env)

    assert passed("npx", "x") == passed("cmd", "/c", "npx.cmd", "x") == names[:2]
    assert passed("/usr/bin/uvx", "x") == names[2:3]
    assert passed("node", "x") == ()
    assert "OPENAI_API_KEY" in passed("npx", "x", trust_project=True)


async def test_a_server_that_lacks_a_variable_fails_with_the_line_that_passes_it(environment):
    crash = Fault("start", times=0, stderr="Error: PGPASSWORD is not set\n", exit=1)
    async with hosting(crash, entry={"inheritEnv": ["GH"]}) as (host, _):
        with pytest.raises(mcpledger.ServerUnavailable) as raised:
            await host.call("mcp__s__echo")
        for message in (str(raised.value), host.why("s").fix):
            assert 'add "inheritEnv": ["GH", "PGPASSWORD"] to its entry' in message
            assert "MYSQL_PWD" in message


async def test_a_missing_command_is_not_blamed_on_a_variable(environment):
    async with mcpledger.open_host(servers={"s": {"command": "no-such-command"}}) as host:
        await host.wait_ready()
        assert "inheritEnv" not in host.why("s").fix


@pytest.mark.parametrize("exit_code", [None, 1])
async def test_a_server_that_asks_for_roots_gets_the_line_that_offers_them(exit_code):
    complaint = Fault("start", times=0, stderr="waiting for client to provide roots\n", exit=exit_code)
    async with hosting(complaint) as (host, _):
        await until(lambda: 'add "roots": true to its entry' in host.why("s").fix)


async def test_values_given_in_code_cannot_read_the_environment(machine, monkeypatch):
    monkeypatch.setenv("SERVICE_DB_PASSWORD", "swordfish")
    typed = "${SERVICE_DB_PASSWORD}"
    with FaultyServer(Fault("initialize", times=0, status=403), transport="http") as server:
        async with mcpledger.open_host(servers={"s": server.entry | {"headers": {"x-key": typed}}}) as host:
            await host.wait_ready()
            assert "headers.x-key is not expanded" in host.why("s").fix
        assert {message["headers"]["x-key"] for message in server.received()} == {typed}
    connectors = {
        "proxy_url": "https://example.com",
        "token": "t",
        "servers": [{"id": "i", "url": f"https://a/{typed}"}],
    }
    plan = machine.plan(
        servers={"s": {"command": "x", "args": [typed], "env": {"K": typed}}}, connectors=connectors
    )
    endpoint = plan.servers["s"].endpoint
    assert (endpoint.args, endpoint.env["K"]) == ((typed,), typed)
    assert "swordfish" not in json.dumps(endpoint.env) + plan.servers["claude.ai None"].resolved.expanded.url
    assert "os.environ" in warnings(plan)
    assert (
        "mcp_config=" in machine.plan(servers={"s": {"type": "http", "url": typed}}).servers["s"].verdict.fix
    )


def test_a_printed_environment_loses_its_secrets_and_nothing_else(environment):
    redactor = Redactor(DIGESTER)
    redactor.learn(environment_secrets(environment))
    secrets = ["proxypw", *(value.split("<")[1].split(">")[0] for value in CREDENTIALS.values())]
    for printed in (json.dumps(environment), "\n".join(map("=".join, environment.items()))):
        clean = redactor.redact(printed)
        assert [secret for secret in secrets if secret in clean] == []
        assert [value for value in SETTINGS.values() if value not in clean] == []
    assert redactor.redact("tigers 17391846") == "tigers 17391846"


def test_settings_in_an_entry_are_no_secrets(machine):
    server = machine.one({"command": "x", "env": SETTINGS | {"KEYBOARD": "1", "GITHUB_SHA": "1"}})
    assert (server.spec.env["NODE_ENV"], server.spec.env["AUTH_MODE"]) == ("production", "oauth")
    assert server.endpoint.secrets == ()


def test_the_commands_print_the_line_to_add(machine, command, environment):
    refusal = {"isError": True, "content": [{"type": "text", "text": "401: set GH"}]}
    faults = Fault("start", times=0, stderr="no roots\n"), Fault("tools/call", result=refusal)
    with FaultyServer(*faults) as server:
        machine.user_file(user={"s": server.entry, "down": {"command": "sh", "args": ["-c", "exit 1"]}})
        assert '"inheritEnv": ["AWS_SECRET_ACCESS_KEY", ' in command("list", status=1).err
        advice = command("call", "mcp__s__echo", status=1).err
    assert '"roots": true' in advice and '"inheritEnv": ["GH"]' in advice
