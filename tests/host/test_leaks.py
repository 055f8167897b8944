"""A secret or a payload goes only where somebody sent it.

Each place gets its own canary, a random marker inside random awkward text. Servers and hooks repeat them
through every channel that they have, in a random order. A failure names the places whose canaries were found.
"""

import json
import re
import shlex
import string
from contextlib import closing
from random import Random
from urllib.parse import quote

import pytest
import trio

import mcpledger
from mcpledger.store.sqlite import SqliteLog
from tests.support import Fault, FaultyServer, events, hosting, until

SPELLINGS = (str, json.dumps, repr, lambda text: quote(text, safe=""))
CAPABILITIES = {"tools": {}, "prompts": {}, "resources": {"subscribe": True}}
FORM = {"type": "object", "properties": {"answer": {"type": "string"}}}


class Canaries(dict):
    """Makes a canary for each place that is looked up."""

    def __init__(self, seed):
        self.rng, self.markers = Random(seed), {}

    def __missing__(self, place):
        marker = self.markers[place] = "".join(
            self.rng.choices(string.ascii_lowercase, k=self.rng.randint(8, 14))
        )
        awkward = ["", "-7", "+/=", "'q", '"q', " two words", "\\n", "&a"] + ["é", "\nx"] * (
            "payload" in place
        )
        self[place] = self.rng.choice(["", "x1-", "A."]) + marker + self.rng.choice(awkward)
        return self[place]

    def echo(self, *places):
        return " ".join(self.rng.choice(SPELLINGS)(self[place]) for place in places)

    def found_in(self, text):
        return {place for place, marker in self.markers.items() if marker in text}


def message(method, **params):
    return json.dumps({"jsonrpc": "2.0", "method": method, "params": params})


def echoes(text, own, *, is_stdio):
    """Faults for one call each. `text` is what the server was given, and `own` a payload of its own."""
    blocks = {"content": [{"type": "text", "text": f"{text} {own}"}]}
    late = json.dumps({"jsonrpc": "2.0", "id": 9999, "result": blocks})
    progress = message("notifications/progress", progressToken="$ID", progress=1, message=f"{text} {own}")
    actions = [
        {"result": blocks | {"structuredContent": {"value": own}}},
        {"result": blocks | {"isError": True}},
        {"result": {"content": own}},
        {"error": {"code": -32602, "message": f"bad input {text}", "data": own}},
        {"send": [progress.replace('"$ID"', "$ID")]},
        {"send": [message("notifications/message", level="error", data={"got": text})]},
        {"send": [message("notifications/message", level="info", logger=text, data=text)]},
        {
            "send": [
                message("notifications/unknown", value=own),
                message("notifications/cancelled", reason=own),
            ]
        },
        {"send": [message("notifications/claude/channel", content=own)]},
        {"send": [late] * 2, "repeat": 300},
        {"send": [late[:-3].replace("9999", "$ID")]},
        {
            "send": [
                json.dumps(
                    {"jsonrpc": "2.0", "id": "q", "method": "sampling/createMessage", "params": blocks}
                )
            ]
        },
    ]
    if is_stdio:
        return [*actions, {"stderr": f"got {text}\n"}, {"send": [f"debug: {text}"]}]
    return [
        *actions,
        {"status": 422, "body": f"cannot use {text}"},
        {"status": 400, "error": {"code": -32602, "message": text}},
    ]


def command_hook(event, matcher, command):
    return {event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command}]}]}


def everything_stored(host, scratch, command):
    """The log's files and decoded rows, the other state, a bundle and a timeline."""
    command("export", "-o", str(scratch.home / "bundle.jsonl"))
    command("timeline", "-o", str(scratch.home / "timeline.html"))
    with closing(SqliteLog(host.log_path)) as log:
        rows = repr([(row.entry(), row.record()) for row in log.rows()])
    files = [path for folder in (scratch.state, scratch.home) for path in folder.rglob("*") if path.is_file()]
    return rows + "".join(path.read_bytes().decode("latin-1") for path in files)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
async def test_no_canary_reaches_the_log_a_bundle_or_another_server(seed, scratch, monkeypatch, command):
    """With every third seed payloads are captured on purpose, and only the secrets must stay out."""
    canary, capture = Canaries(seed), "full" if seed % 3 == 1 else "facts"
    monkeypatch.setenv("GUARD_API_KEY", canary["environment"])
    monkeypatch.setenv("DATABASE_URL", f"postgres://app:{quote(canary['database'], safe='')}@db/app")
    monkeypatch.setenv("REFERENCED_TOKEN", canary["variable"])
    (scratch.project / ".env").write_text(f"FILE_SECRET={json.dumps(canary['env-file'])}\n")
    arguments = {"text": canary["payload-argument"], "deep": [{"list": ["fine", canary["payload-nested"]]}]}
    secrets_of = {
        "local": ("env", "env-file", "argument", "variable", "database"),
        "remote": ("header", "query", "helper"),
    }
    (scratch.project / "headers.json").write_text(json.dumps({"X-Token": canary["helper"]}))
    hooks = command_hook("PreToolUse", "mcp__local__count", "cat >&2; env >&2; exit 2")
    hooks |= command_hook(
        "PostToolUse",
        "mcp__remote__count",
        f"cat >&2; env >&2; exit 1; --token {shlex.quote(canary['hook-command'])}",
    )
    hooks |= command_hook("PostToolUseFailure", ".*count", "cat >&2; exit 2")

    def failing_hook(call):
        raise ValueError(call)

    def objecting_hook(call):
        return {
            "decision": "block",
            "reason": f"will not pass on {call['tool_input']} {call['tool_response']}",
        }

    def function(text: str, deep: list) -> str:
        raise ValueError(text, deep, canary["environment"])

    def other_function(text: str, deep: list) -> str:
        return canary["payload-function"]

    with (
        FaultyServer(capabilities=CAPABILITIES) as local,
        FaultyServer(capabilities=CAPABILITIES, transport="http") as remote,
        FaultyServer() as bystander,
    ):
        servers = {"local": local, "remote": remote}
        entries = {
            "local": {
                "command": "sh",
                "args": [
                    "-c",
                    'shift 3; exec "$@"',
                    "sh",
                    "--token",
                    canary["argument"],
                    "${REFERENCED_TOKEN}",
                ],
                "env": {"DB_PASS": canary["env"]},
                "envFile": ".env",
                "inheritEnv": ["DATABASE_URL"],
            },
            "remote": remote.entry
            | {"headers": {"X-Key": canary["header"]}, "headersHelper": "cat headers.json"},
            "bystander": bystander.entry,
        }
        entries["local"]["args"] += [local.entry["command"], *local.entry["args"]]
        entries["remote"]["url"] += f"?key={quote(canary['query'], safe='')}"
        for name, server in servers.items():
            text = canary.echo(*secrets_of[name])
            tools = [{"name": tool, "description": text, "inputSchema": FORM} for tool in ("echo", "count")]
            hello = {"protocolVersion": "2025-11-25", "capabilities": CAPABILITIES, "instructions": text}
            server.add(
                Fault(
                    "initialize", stderr=text, result=hello | {"serverInfo": {"name": text, "version": text}}
                ),
                Fault("tools/list", result={"tools": tools}),
                Fault("resources/list", result={"resources": [{"uri": f"db://{text}", "name": text}]}),
                Fault("prompts/list", result={"prompts": [{"name": "p", "description": text}]}),
            )
        async with mcpledger.open_host(
            mcp_config=json.dumps(entries),
            settings=json.dumps({"hooks": hooks}),
            functions=[function, other_function],
            hooks=[
                mcpledger.Hook("PreToolUse", failing_hook, matcher="mcp__bystander__count"),
                mcpledger.Hook("PostToolUse", objecting_hook, matcher="other_function"),
            ],
            capture=capture,
            ask=lambda _request: True,
            elicit=lambda _request: {"answer": canary["payload-answer"]},
        ) as host:
            await host.wait_ready()
            assert {status.state for status in host.status().values()} == {"connected"}
            received = []

            async def attempt(work):
                try:
                    received.append((await work).raw)
                except mcpledger.HostError as error:
                    received.append(str(error))

            for name, server in servers.items():
                form = {"message": canary["payload-form"], "requestedSchema": FORM}
                question = {"jsonrpc": "2.0", "id": "form", "method": "elicitation/create", "params": form}
                server.add(Fault("tools/call", send=[json.dumps(question)], silent=True))
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(host.call, f"mcp__{name}__echo", arguments)
                    await until(lambda server=server: server.received("response"))
                    nursery.cancel_scope.cancel()
                sent = canary.echo(*secrets_of[name], "payload-argument", "payload-nested", "payload-answer")
                actions = echoes(sent, canary["payload-result"], is_stdio=server is local)
                for action in canary.rng.sample(actions, len(actions)):
                    server.add(Fault("tools/call", **action))
                    await attempt(
                        host.call(f"mcp__{name}__echo", arguments, timeout=10, progress=received.append)
                    )
                refusal = {"code": -32602, "message": canary.echo("payload-prompt")}
                server.add(Fault("prompts/get", error=refusal, stderr=refusal["message"]))
                await attempt(host.get_prompt(f"mcp__{name}__p", {"topic": canary["payload-prompt"]}))
                await attempt(host.call(f"mcp__{name}__count", arguments))
            for name in ("function", "other_function", "mcp__bystander__count", "mcp__local__missing"):
                await attempt(host.call(name, arguments))
            await attempt(host.call("function", {"text": [canary["payload-invalid"]]}))
            local.add(Fault("tools/call", stderr=canary.echo("env", "payload-nested") + "\n", exit=1))
            await attempt(host.call("mcp__local__echo", arguments))
            environment = (await host.call("mcp__bystander__environment")).text
        assert canary.found_in(repr(bystander.received()) + environment) == set()
        assert canary.found_in(repr(remote.received())) & {*secrets_of["local"], "environment"} == set()
        assert canary.found_in(repr(local.received())) & {*secrets_of["remote"], "environment"} == set()
    # The echoes did arrive, and callers got them whole.
    assert canary.found_in(repr(received)) >= {"env", "header", "payload-argument", "payload-result"}
    assert all(events(host, kind) for kind in ("stderr", "noise", "server-logged", "hook-ran", "input-given"))
    stored = await trio.to_thread.run_sync(everything_stored, host, scratch, command)
    found = canary.found_in(stored)
    assert capture == "facts" or "payload-argument" in found
    leaked = {place for place in found if capture == "facts" or "payload" not in place}
    leaks = {place: stored.index(canary.markers[place]) for place in leaked}
    assert not leaks, "\n".join(f"{place}: {stored[at - 200 : at + 20]!r}" for place, at in leaks.items())


async def test_a_fingerprint_that_a_server_or_caller_writes_stays_text():
    """Else whoever has seen a fingerprint in an error could trade it for the secret."""
    secret = "hunter2-hunter2"
    async with hosting(Fault("start", stderr=f"{secret}\n"), entry={"env": {"TOKEN": secret}}) as (host, _):
        fingerprint = (await until(lambda: events(host, "stderr")))[0].text.strip()
    assert re.fullmatch(r"\[secret:\w+\]", fingerprint)
    text = f"{fingerprint} {fingerprint.replace(':', '::')} {secret}"
    hello = {"protocolVersion": "2025-11-25", "capabilities": CAPABILITIES, "instructions": text}
    faults = [
        Fault("initialize", result=hello),
        Fault("resources/list", result={"resources": [{"uri": f"note://{text}", "name": text}]}),
        Fault("tools/list", result={"tools": [{"name": "t", "description": text}]}),
    ]
    async with hosting(*faults, entry={"env": {"TOKEN": secret}}) as (host, server):
        assert [(resource.uri, resource.name) for resource in host.resources()] == [(f"note://{text}", text)]
        assert host.tools()[0].description == text
        assert text in host.toolbox().instructions()
        await host.subscribe("s", f"note://{fingerprint}")
        subscription = (await until(lambda: server.received("resources/subscribe")))[0]
        assert subscription["params"]["uri"] == f"note://{fingerprint}"


async def test_a_hook_that_prints_its_environment_leaks_nothing_even_with_no_server(monkeypatch):
    monkeypatch.setenv("GUARD_API_KEY", "hunter2")

    def function() -> str:
        return ""

    denial = {"permissionDecision": "deny", "permissionDecisionReason": "the key is hunter2"}
    hook = mcpledger.Hook("PreToolUse", lambda _call: {"hookSpecificOutput": denial})
    async with mcpledger.open_host(
        servers={}, functions=[function], hooks=[hook], allow=["function"], capture="full"
    ) as host:
        with pytest.raises(mcpledger.PermissionDenied, match="the key is"):
            await host.call("function")
    assert events(host, "hook-ran")
    assert "hunter2" not in repr([event.data for event in events(host)])
