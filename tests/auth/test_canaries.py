"""Secrets are planted wherever one can be, echoed by every server, and looked for wherever text ends up."""

import json
import logging
from urllib.parse import quote

import pytest
import trio

import mcpledger
from tests.auth.people import consent, state
from tests.support import Fault, FaultyServer, events

PLACES = "env variable argument header query login helper helper-noise client-secret assertion key"
CANARY = {place: f"canary-{index}-7f3a9c/{place}+" for index, place in enumerate(PLACES.split())}
CANARY["key"] *= 2
CANARY["assertion"] = "canary.7f3a9c.assertion"


def _servers(authority, scratch, noisy):
    echo = 'echo "$TOKEN" "$FROM_VARIABLE" "$@" >&2; echo "$TOKEN"; exit 1'
    (scratch.project / "headers.json").write_text(json.dumps({"Authorization": f"Bearer {CANARY['helper']}"}))
    (scratch.project / "noise").write_text(CANARY["helper-noise"])
    (scratch.project / "assertion").write_text(CANARY["assertion"])
    url = authority.entry["url"]
    robot = {"grant": "client_credentials", "clientId": "robot", "clientSecret": CANARY["client-secret"]}
    return {
        "s": authority.entry,
        "process": {
            "command": "sh",
            "args": ["-c", echo, "sh", "--api-key", CANARY["argument"]],
            "env": {"TOKEN": CANARY["env"], "FROM_VARIABLE": CANARY["variable"]},
        },
        "header": {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {CANARY['header']}"}},
        "query": noisy.entry | {"url": f"{noisy.entry['url']}?token={quote(CANARY['query'], safe='')}"},
        "login": {"type": "http", "url": url.replace("//", f"//ada:{quote(CANARY['login'], safe='')}@")},
        "helper": {"type": "http", "url": url, "headersHelper": "cat headers.json"},
        "bad-helper": {"type": "http", "url": url, "headersHelper": "cat noise; cat noise >&2; exit 1"},
        "robot": {"type": "http", "url": url, "oauth": robot},
        "workload": {
            "type": "http",
            "url": url,
            "oauth": {"grant": "jwt_bearer", "assertionFile": "assertion"},
        },
    }


async def test_no_secret_reaches_a_log_a_bundle_a_message_or_a_repr(
    authority, scratch, cli, monkeypatch, caplog
):
    monkeypatch.setenv("MCPLEDGER_TOKEN_KEY", CANARY["key"])
    caplog.set_level(logging.DEBUG, "mcp")
    refuse = authority._token

    def echo_the_request(form):
        status, body, headers = refuse(form)
        sent = [form["headers"].get("authorization"), form.get("refresh_token"), form.get("assertion")]
        return status, body | ({"error_description": str(sent)} if status != 200 else {}), headers

    monkeypatch.setattr(authority, "_token", echo_the_request)
    seen = []

    async def sign_in(request):
        seen.append(request)
        await consent(request)

    refusal = Fault("initialize", times=0, status=403, body=f"unknown token {CANARY['query']}")
    with FaultyServer(refusal, transport="http") as noisy:
        servers = _servers(authority, scratch, noisy)
        options = {"allow": ["mcp__s"], "capture": "full", "limits": {"first_retries": 0}}
        async with mcpledger.open_host(servers=servers, **options) as host:
            await host.wait_ready()
            await host.login("s", sign_in=sign_in)
            authority.says = " ".join(authority.secrets)
            assert authority.says in (await host.call("mcp__s__read")).text
            authority.access.clear()
            authority.refresh.clear()
            for name in servers:
                with pytest.raises(mcpledger.HostError) as raised:
                    await host.call(f"mcp__{name}__read")
                seen += [raised.value, raised.value.__cause__, host.why(name)]
            assert {name: state(host, name) for name in servers} == dict.fromkeys(servers, "failed") | {
                "s": "needs-auth"
            }
            # Each echo did arrive, and was caught.
            assert [item.reason for item in host.status().values() if "[secret:" not in item.reason] == []
            credentials = [
                actor.runner.credentials for actor in host.components.runtime.supervisor.actors.values()
            ]
            seen += [
                host,
                host.status(),
                host.tools(),
                host.components.runtime.plan.servers,
                credentials,
                events(host),
            ]
            seen += [host.components.auth._context, host.components.auth.oauth["robot"].settings]
    await trio.to_thread.run_sync(cli, "export", "-o", scratch.home / "bundle.jsonl")
    files = [path for folder in (scratch.state, scratch.home) for path in folder.rglob("*") if path.is_file()]
    haystack = (repr(seen) + caplog.text).encode() + b"".join(path.read_bytes() for path in files)
    basics = [
        sent["headers"]["authorization"][6:]
        for sent in (*authority.seen["/token"], *authority.seen["server/discover"])
        if sent["headers"].get("authorization", "").startswith("Basic ")
    ]
    assert len(authority.secrets) >= 3 and len(basics) >= 2
    assert [secret for secret in ("7f3a9c", *authority.secrets, *basics) if secret.encode() in haystack] == []
