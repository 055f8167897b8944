"""The SDK bridge, seen from the program at the other end of the control channel."""

import itertools
from contextlib import asynccontextmanager

import pytest
import trio

import mcpledger
from tests.support import events, until
from tests.transports.wires import answer_to


class App:
    """Serves every name but `missing`. `on_call(line)` gives the response to a call, or None for silence."""

    def __init__(self, on_call=None):
        self.bridge, self.lines, self.on_call = mcpledger.Bridge(self.read), [], on_call
        self._numbers = itertools.count()

    def read(self, line):
        self.lines.append(line)
        if line["type"] != "control_request":
            return
        message = line["request"]["message"]
        answer = answer_to(message, line["request"]["server_name"]) if "id" in message else {"result": {}}
        if line["request"]["server_name"] == "missing":
            answer = {
                "jsonrpc": "2.0",
                "id": message["id"],
                "error": {"code": -32601, "message": "No server"},
            }
        response = {"subtype": "success", "response": {"mcp_response": answer}}
        if message["method"] == "tools/call" and self.on_call:
            response = self.on_call(line)
        if response is not None:
            assert self.respond(line, response)

    def respond(self, line, response):
        return self.bridge.receive(
            {"type": "control_response", "response": response | {"request_id": line["request_id"]}}
        )

    def tell(self, **request):
        request_id = f"req_{next(self._numbers)}"
        assert self.bridge.receive({"type": "control_request", "request_id": request_id, "request": request})
        return request_id

    def responses(self, request_id):
        given = [line["response"] for line in self.lines if line["type"] == "control_response"]
        return [response for response in given if response["request_id"] == request_id]

    async def ask(self, **request):
        request_id = self.tell(**request)
        return (await until(lambda: self.responses(request_id)))[0]


@asynccontextmanager
async def hosted(app, **more):
    servers = {"a": {"type": "sdk", "name": "first"}, "b": {"type": "sdk"}} | more
    async with mcpledger.open_host(servers=servers, bridge=app.bridge, allow=["mcp__a", "mcp__b"]) as host:
        await host.wait_ready()
        yield host


async def test_servers_share_the_channel_and_acknowledgements_leave_no_trace():
    async with hosted(app := App(), missing={"type": "sdk"}) as host:
        assert [(await host.call(f"mcp__{name}__t")).text for name in "ab"] == ["first", "b"]
        assert "No server" in host.status()["missing"].reason
        assert events(host, "noise", "ignored") == []
    assert {tuple(line) for line in app.lines} == {("type", "request_id", "request")}
    assert {tuple(line["request"]) for line in app.lines} == {("subtype", "server_name", "message")}


async def test_other_traffic_is_left_to_the_program():
    lines = [
        {"type": "user"},
        {"type": "control_request", "request_id": "1", "request": {"subtype": "interrupt"}},
        {"type": "control_request", "request_id": [], "request": {"subtype": []}},
        {"type": "control_response", "response": {"subtype": "success", "request_id": "req_1"}},
        {"type": "control_response", "response": None},
        {"type": "control_cancel_request", "request_id": "1"},
        ["not an object"],
    ]
    async with hosted(app := App()):
        assert [line for line in lines if app.bridge.receive(line)] == []


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ({"subtype": "error", "error": "it crashed"}, "the bridge reported: it crashed"),
        ({"subtype": "success", "response": {}}, "holds no answer"),
        ({"subtype": "success", "response": {"mcp_response": {"id": 99, "result": {}}}}, "holds no answer"),
    ],
)
async def test_a_response_without_an_answer_leaves_the_outcome_unknown(response, reason):
    async with hosted(App(lambda _line: response)) as host:
        with pytest.raises(mcpledger.OutcomeUnknown, match=reason):
            await host.call("mcp__a__t")
        assert host.status()["a"].state == "connected"


async def test_a_call_that_is_given_up_is_cancelled_and_its_late_response_swallowed():
    calls = []
    async with hosted(app := App(calls.append)) as host:
        with pytest.raises(mcpledger.CallTimeout):
            await host.call("mcp__a__t", timeout=0.05)
        cancellation = {"type": "control_cancel_request", "request_id": calls[0]["request_id"]}
        await until(lambda: cancellation in app.lines)
        assert await trio.to_thread.run_sync(app.respond, calls[0], {"subtype": "error"})


async def test_a_channel_that_cannot_be_written_fails_its_servers():
    def refuse(_line):
        raise BrokenPipeError("closed")

    async with hosted(App(refuse)) as host:
        with pytest.raises(mcpledger.OutcomeUnknown, match="cannot be written: BrokenPipeError"):
            await host.call("mcp__a__t")
        await until(lambda: {status.state for status in host.status().values()} == {"failed"})


async def test_the_program_can_read_reconnect_and_toggle():
    async def statuses():
        listed = (await app.ask(subtype="mcp_status"))["response"]["mcpServers"]
        return {item["name"]: (item["status"], [tool["name"] for tool in item["tools"]]) for item in listed}

    async with hosted(app := App(), missing={"type": "sdk"}) as host:
        assert (await app.ask(subtype="mcp_toggle", serverName="b", enabled=False))["subtype"] == "success"
        assert await statuses() == {
            "a": ("connected", ["t"]),
            "b": ("disabled", []),
            "missing": ("failed", []),
        }
        await app.ask(subtype="mcp_toggle", serverName="b", enabled=True)
        assert (await host.call("mcp__b__t")).text == "b"
        assert (await app.ask(subtype="mcp_reconnect", serverName="a"))["subtype"] == "success"
        assert [event.server for event in events(host, "connected")].count("a") == 2
        for request, error in [
            ({"subtype": "mcp_reconnect", "serverName": "missing"}, "No server"),
            ({"subtype": "mcp_reconnect", "serverName": "c"}, "no server is named 'c'"),
            ({"subtype": "mcp_toggle", "serverName": "a"}, "needs `enabled`"),
            ({"subtype": "mcp_message", "server_name": "c", "message": {}}, "no server named 'c'"),
        ]:
            assert error in (await app.ask(**request))["error"]


async def test_a_cancelled_request_gets_no_response():
    async with hosted(app := App()):
        request_id = app.tell(subtype="mcp_reconnect", serverName="a")
        assert app.bridge.receive({"type": "control_cancel_request", "request_id": request_id})
        await app.ask(subtype="mcp_reconnect", serverName="a")
    assert app.responses(request_id) == []


async def test_a_bridge_serves_one_host_at_a_time():
    async with hosted(app := App()):
        for bridge, complaint in [(app.bridge, "already serves"), (print, "takes an mcpledger.Bridge")]:
            with pytest.raises(mcpledger.ConfigError, match=complaint):
                async with mcpledger.open_host(servers={}, bridge=bridge):
                    pass
    async with hosted(app) as host:
        assert (await host.call("mcp__b__t")).text == "b"
