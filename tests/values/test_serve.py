"""Any JSON passes through `serve` exactly, in both directions, or is refused with the reason."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from mcpledger.config.locations import Locations
from tests.host.test_audit_rows import rows
from tests.values.samples import MIRROR, at, carrying, exact, replies, samples

MODERN, LEGACY, META = "2026-07-28", "2025-11-25", "io.modelcontextprotocol/"
CAPABILITIES = {"elicitation": {"form": {}}}
TOKEN = "a-token-for-this-test"
REASONS = ("not JSON", "not valid U", "valid Unicode", "twice", "nested", "not a finite", "arse error")


class RawClient:
    """Writes and reads bytes, since the SDK's client would itself round numbers."""

    def __init__(self, process, revision, web):
        self._process, self._revision, self._web, self._ids = process, revision, web, itertools.count(1)
        self._headers = {
            "Authorization": f"Bearer {TOKEN}",
            "Accept": "*/*",
            "Content-Type": "application/json",
        }
        self._url = process.stdout.readline().decode().strip() if web else ""
        if revision == LEGACY:
            about = {"capabilities": CAPABILITIES, "clientInfo": {"name": "test", "version": "1"}}
            self.request("initialize", about | {"protocolVersion": LEGACY})
            self.send(b'{"jsonrpc":"2.0","method":"notifications/initialized"}', is_answered=False)

    def request(self, method, params, data=b""):
        """`data` takes the place of the string "DATA" in the params."""
        headers = {}
        if self._revision == MODERN:
            meta = {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": CAPABILITIES}
            params = params | {"_meta": params.get("_meta", {}) | meta}
            name = params.get("name") or params["uri"]
            headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method, "Mcp-Name": name}
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        return self.send(json.dumps(message).encode().replace(b'"DATA"', data), headers)

    def send(self, body, headers=None, *, is_answered=True):
        if not self._web:
            self._process.stdin.write(body + b"\n")
            self._process.stdin.flush()
            return exact(self._process.stdout.readline().decode()) if is_answered else None
        response = self._web.post(self._url, content=body, headers=self._headers | (headers or {}))
        if session := response.headers.get("mcp-session-id"):
            self._headers["Mcp-Session-Id"] = session
        return exact(response.content.rpartition(b"\ndata: ")[2].decode()) if is_answered else None


@contextmanager
def serving(*flags):
    command = [sys.executable, "-m", "mcpledger", "serve", *flags, "--", MIRROR["command"], *MIRROR["args"]]
    env = os.environ | {"MCPLEDGER_SERVE_TOKEN": TOKEN}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def client(revision, *, http=False):
    with serving(*(["--http", "0"] if http else [])) as process, httpx.Client(verify=False) as web:
        yield RawClient(process, revision, web if http else None)


def assert_refused(answer):
    """The reason is in an error, or in a tool's result that is marked as one."""
    assert "error" in answer or answer["result"]["isError"], answer
    assert any(reason in str(answer) for reason in REASONS), answer


@pytest.mark.parametrize(
    ("revision", "http"),
    [
        (LEGACY, False),
        pytest.param(MODERN, False, marks=pytest.mark.slow),
        pytest.param(LEGACY, True, marks=pytest.mark.slow),
        pytest.param(MODERN, True, marks=pytest.mark.slow),
    ],
)
def test_any_json_passes_exactly_or_is_refused(revision, http):
    with client(revision, http=http) as front:
        for data, is_valid in samples(20):
            params = {"name": "seen", "arguments": "DATA", "_meta": {"own": "DATA"}}
            answer = front.request("tools/call", params, data)
            if is_valid:
                seen = exact(answer["result"]["content"][0]["text"])["params"]
                assert seen["arguments"] == seen["_meta"]["own"] == exact(data)
            else:
                assert_refused(answer)
            for method, params, paths in replies(data):
                answer = front.request(method, params)
                if not is_valid:
                    assert_refused(answer)
                for path in paths if is_valid else ():
                    assert at(answer.get("result") or answer["error"], path) == exact(data)["v"]


@pytest.mark.parametrize("revision", [LEGACY, pytest.param(MODERN, marks=pytest.mark.slow)])
def test_a_form_and_its_answer_keep_their_digits(revision):
    field = b'{"type":"number","default":0.12345678901234567891}'
    form = b'{"message":"m","requestedSchema":{"type":"object","properties":{"n":%b}}}' % field
    answer, call = b'{"action":"accept","content":{"n":12345678901234567.89}}', {"name": "ask"}
    call["arguments"] = carrying(form)
    with client(revision) as front:
        question = front.request("tools/call", call)
        if revision == LEGACY:
            question_id = question["id"][1]
            done = front.send(b'{"jsonrpc":"2.0","id":%d,"result":%b}' % (int(question_id), answer))
        else:
            state, [(key, question)] = (
                question["result"]["requestState"],
                question["result"]["inputRequests"].items(),
            )
            retry = call | {"requestState": state, "inputResponses": {key: "DATA"}}
            assert_refused(front.request("tools/call", retry, b'{"action":"accept","action":"decline"}'))
            done = front.request("tools/call", retry, answer)
    assert question["params"]["requestedSchema"]["properties"]["n"] == exact(field)
    assert exact(done["result"]["content"][0]["text"])["result"] == exact(answer)


def test_a_call_that_is_refused_for_its_values_has_an_audit_row():
    with client(LEGACY) as front:
        assert_refused(front.request("tools/call", {"name": "seen", "arguments": "DATA"}, b'{"x":NaN}'))
        (row,) = rows(Locations.from_environment().default_log(Path.cwd()), None)
    assert (row.outcome, row.reason) == ("not-sent", "its parameters cannot be passed on exactly")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems lower the backlog, or cannot be paused")
def test_500_connections_wait_while_the_gateway_is_busy():
    """With Hypercorn's backlog of 100, the system turned the others away."""
    with serving("--http", "0") as process, ExitStack() as stack:
        url = httpx.URL(process.stdout.readline().decode().strip())
        assert httpx.get(url, verify=False).status_code == 401
        process.send_signal(signal.SIGSTOP)
        stack.callback(process.send_signal, signal.SIGCONT)
        waiting = [
            stack.enter_context(socket.create_connection((url.host, url.port), 10)) for _ in range(500)
        ]
        process.send_signal(signal.SIGCONT)
        for connection in waiting:
            connection.sendall(b"GET /mcp HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.1 401"}
