"""The embedder's own transport and in-process servers: their faults end one connection and no more."""

import asyncio
import math
import sys
from contextlib import asynccontextmanager

import pytest
import trio
from mcp.server.mcpserver import MCPServer

import mcpledger
import mcpledger.aio
from tests.support import story
from tests.transports.wires import QUICK, answer_to


class Channel:
    """A working server. `on_call(channel, request)` replaces its answer to a call."""

    def __init__(self, on_call=None, on_close=trio.lowlevel.checkpoint):
        self.on_call, self.on_close, self.story = on_call, on_close, []

    @asynccontextmanager
    async def connect(self):
        self.outbox, self._inbox = trio.open_memory_channel(math.inf)
        try:
            with trio.CancelScope() as self.scope:
                yield self
        finally:
            await self.on_close()
            self.story.append("closed")

    async def send(self, message):
        self.story.append(message["method"])
        if message["method"] == "tools/call" and self.on_call:
            self.on_call(self, message)
        elif "id" in message:
            await self.outbox.send(answer_to(message))

    async def receive(self):
        message = await self._inbox.receive()
        if isinstance(message, BaseException):
            raise message
        return message


def hosted(channel, **entry):
    servers = {"s": {"type": "custom", "connect": channel.connect} | entry}
    servers["other"] = {"type": "custom", "connect": Channel().connect}
    return mcpledger.open_host(servers=servers, allow=["mcp__s", "mcp__other"], limits=QUICK)


def giving(*messages):
    return lambda channel, _request: [channel.outbox.send_nowait(message) for message in messages]


@pytest.mark.parametrize(
    ("on_call", "reason"),
    [
        (giving(None), "the server closed its channel"),
        (lambda channel, _request: channel.scope.cancel(), "the server closed its channel"),
        (giving(OSError("unplugged")), "it failed: OSError: unplugged"),
        (giving(asyncio.CancelledError()), "it failed: CancelledError"),
        (giving({"id": object()}), "which JSON cannot carry"),
        (lambda *_: 1 / 0, "a message could not be sent: ZeroDivisionError"),
        (lambda *_: sys.exit(3), "SystemExit: 3"),
    ],
)
async def test_a_channel_that_fails_is_closed_and_fails_alone(on_call, reason):
    async with hosted(channel := Channel(on_call)) as host:
        with pytest.raises(mcpledger.OutcomeUnknown, match=reason):
            await host.call("mcp__s__t")
        assert (await host.call("mcp__other__t")).text == "ok"
        assert host.status()["s"].state == "failed"
    assert channel.story[-2:] == ["tools/call", "closed"]


async def test_restart_opens_the_channel_again():
    async with hosted(channel := Channel(giving(None)), restart=True) as host:
        with pytest.raises(mcpledger.OutcomeUnknown):
            await host.call("mcp__s__t")
        channel.on_call = None
        assert (await host.call("mcp__s__t")).text == "ok"
        assert story(host) == ["pending", "connected", "reconnecting", "connected"]


async def test_noise_and_a_lone_surrogate_pass_as_on_any_wire():
    def on_call(channel, request):
        giving("banner", 7, b"\xff", answer_to(request, "a\ud800b"))(channel, request)

    async with hosted(Channel(on_call)) as host:
        assert (await host.call("mcp__s__t")).text == "a\ufffdb"


async def test_a_closing_host_cancels_open_calls_before_it_closes_the_channel(nursery):
    async def call():
        with pytest.raises(mcpledger.OutcomeUnknown):
            await host.call("mcp__s__t")

    is_called = trio.Event()
    async with hosted(channel := Channel(lambda *_: is_called.set())) as host:
        nursery.start_soon(call)
        await is_called.wait()
    assert channel.story[-3:] == ["tools/call", "notifications/cancelled", "closed"]


async def test_a_channel_that_never_opens_or_never_closes_holds_nothing_up(autojump_clock):
    @asynccontextmanager
    async def never_opens():
        yield await trio.sleep_forever()

    async with hosted(Channel(), connect=never_opens) as host:
        await host.wait_ready()
        assert "start-up limit" in host.status()["s"].reason
    async with hosted(Channel(on_close=trio.sleep_forever)) as host:
        await host.wait_ready()
        closing = trio.current_time()
    assert trio.current_time() - closing < 1


async def test_an_in_process_server_has_a_lifespan_for_each_connection():
    steps = []

    @asynccontextmanager
    async def lifespan(_server):
        steps.append("up")
        if len(steps) == 1:
            raise ValueError("no database")
        yield
        await trio.sleep(0.01)
        steps.append("down")

    servers = {"s": MCPServer("s", lifespan=lifespan), "odd": {"type": "in-process", "server": "text"}}
    async with mcpledger.open_host(servers=servers) as host:
        await host.wait_ready()
        assert "ValueError: no database" in host.status()["s"].reason
        assert "a str is neither an MCPServer nor a Server" in host.status()["odd"].reason
        for _ in range(2):
            await host.reconnect("s")
            assert host.status()["s"].state == "connected"
    assert steps == ["up", "up", "down", "up", "down"]


def test_channels_and_the_bridge_run_on_an_asyncio_programs_own_loop():
    steps = []

    class Queued:
        def __init__(self):
            self.queue = asyncio.Queue()
            self.receive = self.queue.get

        async def send(self, message):
            if message["method"] == "tools/call" and message["params"]["arguments"]:
                await self.queue.put(None)
            elif "id" in message:
                await self.queue.put(answer_to(message, "custom"))

    @asynccontextmanager
    async def connect():
        try:
            yield Queued()
        finally:
            await asyncio.sleep(0.01)
            steps.append("closed")

    async def write(line):
        await asyncio.sleep(0)
        if "id" in (message := line["request"]["message"]):
            answer = {"mcp_response": answer_to(message, "bridged")}
            response = {"subtype": "success", "request_id": line["request_id"], "response": answer}
            bridge.receive({"type": "control_response", "response": response})

    async def main():
        servers = {"c": {"type": "custom", "connect": connect, "restart": True}, "b": {"type": "sdk"}}
        options = {"bridge": bridge, "allow": ["mcp__b", "mcp__c"], "limits": {"first_backoff_ms": 1}}
        async with mcpledger.aio.open_host(servers=servers, **options) as host:
            with pytest.raises(mcpledger.OutcomeUnknown, match="closed its channel"):
                await host.call("mcp__c__t", {"leave": True})
            steps.extend([(await host.call(f"mcp__{name}__t")).text for name in "cb"])

    bridge = mcpledger.Bridge(write)
    asyncio.run(main())
    assert steps == ["closed", "custom", "bridged", "closed"]
