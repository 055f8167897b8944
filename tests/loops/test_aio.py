"""A host in an asyncio program."""

import asyncio
import contextvars
import gc
import json
import time
from contextlib import asynccontextmanager, suppress
from random import Random

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import mcpledger
from mcpledger import aio
from tests.loops.hosts import aio_host, on_asyncio, our_threads, until, wait_until
from tests.support import Fault, FaultyServer, events, is_running


@on_asyncio
async def test_many_tasks_get_their_own_answers():
    """Results, errors and progress reach the task that asked, and progress comes before its result."""
    async with aio_host() as (host, _):
        results = await asyncio.gather(*(host.call("mcp__s__echo", {"text": n}) for n in range(64)))
        assert [result.text for result in results] == list(map(str, range(64)))
        with pytest.raises(mcpledger.UnknownTool, match="did you mean mcp__s__echo"):
            await host.call("mcp__s__ecko")
        steps = []
        await host.call("mcp__s__sleep", {"seconds": 0.003, "step": 0.001}, progress=steps.append)
        assert [step.progress for step in steps] == [1, 2, 3]
        with pytest.raises(TypeError, match="plain function"):
            await host.call("mcp__s__count", progress=asyncio.sleep)
        assert (await host.toolbox(search=False).call("mcp__s__count")).text == "1"


@on_asyncio
async def test_each_call_has_its_own_callers_variables():
    """Nothing carries over from one call to the next."""
    user, seen = contextvars.ContextVar("user", default=None), []

    async def call_as(name):
        if name:
            user.set(name)
        await host.call("mcp__s__count")

    def ask(_request):
        seen.append(user.get())
        return True

    async with aio_host(allow=[], ask=ask) as (host, _):
        for name in ("ada", None, "bob", "ada", None):
            await asyncio.create_task(call_as(name))
    assert seen == ["ada", None, "bob", "ada", None]


@on_asyncio
async def test_a_cancellation_never_reaches_another_call():
    """Calls are cancelled at any moment, also as they end, while others are running."""

    async def impatient(rng):
        for _ in range(25):
            with suppress(TimeoutError):
                await asyncio.wait_for(host.call("mcp__s__echo"), rng.random() / 100)

    async def patient():
        return [(await host.call("mcp__s__echo", {"text": n})).text for n in range(25)]

    async with aio_host() as (host, _):
        done = await asyncio.gather(*(patient() if n % 2 else impatient(Random(n)) for n in range(8)))
    assert done[1::2] == [list(map(str, range(25)))] * 4
    await until(lambda: not our_threads())


@on_asyncio
async def test_cancelling_a_task_cancels_its_call():
    """The server is told, the log says that the outcome is unknown, and the host goes on."""
    async with aio_host() as (host, server):
        call = asyncio.create_task(host.call("mcp__s__sleep", {"seconds": 60}))
        await until(lambda: server.received("tools/call"))
        call.cancel()
        await until(lambda: server.received("notifications/cancelled"))
        assert [event.data["outcome"] for event in events(host, "call-ended")] == ["unknown"]
        assert (await host.call("mcp__s__count")).text == "1"


@on_asyncio
async def test_a_blocked_loop_does_not_stop_the_host():
    """Deadlines are kept while the program holds up its own loop."""
    async with aio_host() as (host, server):
        call = asyncio.create_task(host.call("mcp__s__sleep", {"seconds": 60}, timeout=0.05))
        await asyncio.sleep(0.01)
        wait_until(lambda: server.received("notifications/cancelled"))
        with pytest.raises(mcpledger.CallTimeout):
            await call


@on_asyncio
async def test_a_closed_host_can_be_read_and_leaves_nothing():
    """The block's own error comes out unwrapped, readers get the last events, and calls are refused."""

    async def read():
        return [event.type async for event in host.events()]

    with pytest.raises(KeyError):
        async with aio_host() as (host, server):
            reader, (pid,) = asyncio.create_task(read()), server.pids
            await anext(host.events())
            raise KeyError
    assert not is_running(pid)
    assert host.status()["s"].state == "closed"
    with pytest.raises(mcpledger.ServerUnavailable, match="the host is closed"):
        await host.call("mcp__s__echo")
    assert await reader == await read() == [event.type for event in events(host)]
    gc.collect()
    await until(lambda: not our_threads())


@on_asyncio
async def test_a_host_that_cannot_open_says_why():
    """The error is the one that Trio's callers get, and no thread stays."""
    with pytest.raises(mcpledger.ConfigError, match="no such project folder"):
        async with aio.open_host(project="missing"):
            pass
    await until(lambda: not our_threads())


@pytest.mark.parametrize("has_opened", [False, True])
@on_asyncio
async def test_no_cancellation_cuts_closing_short(has_opened):
    """A task that is cancelled again and again, even as its host opens, ends only after its servers."""

    async def own():
        async with aio.open_host(servers={"s": server.entry}):
            await asyncio.Event().wait()

    with FaultyServer() as server:
        owner = asyncio.create_task(own())
        await (until(lambda: server.pids) if has_opened else asyncio.sleep(0))
        while owner.cancel():
            await asyncio.sleep(0.001)
        assert owner.cancelled()
        assert not any(map(is_running, server.pids))


@on_asyncio
async def test_a_cancelled_reader_loses_no_message():
    """A channel's message that was crossing when its reader was cancelled goes to the next reader."""
    pushes = [
        json.dumps({"jsonrpc": "2.0", "method": "notifications/claude/channel", "params": {"content": n}})
        for n in "ab"
    ]
    declared = {"tools": {}, "experimental": {"claude/channel": {}}}
    with FaultyServer(Fault("tools/call", send=pushes), capabilities=declared) as server:
        async with aio.open_host(servers={"s": server.entry}, allow=["mcp__s"], channels=["s"]) as host:
            await host.call("mcp__s__echo")
            reader = asyncio.ensure_future(anext(host.channel_messages()))
            await asyncio.sleep(0)
            time.sleep(0.1)  # The first message crosses meanwhile.
            reader.cancel()
    assert [message.content async for message in host.channel_messages()] == ["a", "b"]


def test_a_fastapi_lifespan():
    """A host opened at start-up serves requests, and its servers end at shutdown."""

    @asynccontextmanager
    async def lifespan(app):
        async with aio.open_host(servers={"s": server.entry}, allow=["mcp__s"]) as app.state.host:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/count")
    async def count():
        return (await app.state.host.call("mcp__s__count")).text

    @app.get("/state")
    def state():  # FastAPI runs this one in a thread.
        return app.state.host.status()["s"].state

    with FaultyServer() as server:
        with TestClient(app) as client:
            assert [client.get(path).json() for path in ("/count", "/count", "/state")] == [
                "1",
                "2",
                "connected",
            ]
        assert not is_running(*server.pids)


@on_asyncio
async def test_other_loops_can_use_it_open_or_closed():
    """Each loop gets its own answers, even while the host's thread keeps ending and starting again."""

    async def use(number):
        calls = (host.call("mcp__s__echo", {"text": number}) for _ in range(4))
        return {
            getattr(item, "text", None) or item.cause
            for item in await asyncio.gather(*calls, return_exceptions=True)
        }

    def on_own_loop(number):
        return set().union(*(asyncio.run(asyncio.wait_for(use(number), 30)) for _ in range(5)))

    async def from_threads():
        return await asyncio.gather(*(asyncio.to_thread(on_own_loop, number) for number in "abcd"))

    async with aio_host() as (host, _):
        assert await from_threads() == [{number} for number in "abcd"]
    assert await from_threads() == [{"the host is closed"}] * 4
    await until(lambda: not our_threads())
