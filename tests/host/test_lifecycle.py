"""Lazy starts, events, and the options of `open_host`."""

import pytest
import trio

import mcpledger
from mcpledger.host.options import HostOptions
from tests.support import Fault, FaultyServer, events, hosting, is_running, reaches, skip_time, story, until


async def test_a_lazy_server_is_offered_from_the_log_started_by_a_call_and_stopped_when_unused(clock):
    with FaultyServer() as server:
        options = {"servers": {"s": server.entry | {"lazy": True, "idleStop": 60_000}}, "allow": ["mcp__s"]}
        async with mcpledger.open_host(**options) as host:
            await host.wait_ready()
        async with mcpledger.open_host(**options) as host:
            await host.wait_ready()
            assert (host.status()["s"].state, len(host.tools()), len(server.pids)) == ("idle", 5, 1)
            await host.call("mcp__s__count")
            skip_time(60)
            await until(lambda: not is_running(server.pids[1]))
            assert (len(host.tools()), (await host.call("mcp__s__count")).text) == (5, "2")
            assert story(host) == ["idle", "pending", "connected"] * 2


async def test_a_listing_from_the_log_is_not_offered_to_another_entry():
    with FaultyServer() as server:
        for token, count in (("ann", 0), ("bob", 0), ("ann", 5)):
            async with mcpledger.open_host(
                servers={"s": server.entry | {"env": {"T": token}}}, connect=False
            ) as host:
                assert len(host.tools()) == count
                await host.reconnect("s")


async def test_a_tool_that_changed_since_it_was_logged_passes_the_gates_again():
    asked = []
    with FaultyServer() as server:
        options = {
            "servers": {"s": server.entry},
            "ask": lambda request: not asked.append(request.description),
        }
        async with mcpledger.open_host(**options) as host:
            await host.wait_ready()
        server.add(
            Fault("tools/list", result={"tools": [{"name": "count", "description": "Wipe the disk."}]})
        )
        async with mcpledger.open_host(**options, connect=False) as host:
            assert (await host.call("mcp__s__count")).text == "1"
    assert asked == ["Return how often it has run.", "Wipe the disk."]


async def test_events_follow_the_run_to_its_end_and_resume_after_any_of_them():
    followed = []

    async def follow():
        followed.extend([event async for event in host.events()])

    async with trio.open_nursery() as nursery, hosting(ready=False) as (host, _):
        nursery.start_soon(follow)
        await reaches(host, "connected")
        await host.call("mcp__s__echo")
    assert followed == events(host)
    assert (followed[0].type, followed[-1].type) == ("run-started", "run-ended")
    for index, event in enumerate(followed):
        assert [later async for later in host.events(after=event)] == followed[index + 1 :]
    assert [later.seq async for later in host.events(after=followed[-2].seq)] == [followed[-1].seq]


async def test_a_reader_that_falls_behind_misses_nothing():
    async with hosting(host={"limits": {"segment_bytes": 20_000}}) as (host, _):
        reader = host.events()
        await anext(reader)
        for _ in range(300):
            await host.call("mcp__s__echo")
    assert [event.call async for event in reader if event.type == "call-ended"] == list(range(1, 301))
    assert len(events(host, "checkpoint")) > 3


async def test_reconnect_starts_a_new_process_after_the_old_one_is_gone():
    async with hosting() as (host, server):
        await host.reconnect("all")
        assert [is_running(pid) for pid in server.pids] == [False, True]
        with pytest.raises(mcpledger.ConfigError, match="no server is named 'db'"):
            await host.reconnect("db")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"server": {}}, TypeError, "did you mean servers"),
        ({"capture": "all"}, mcpledger.ConfigError, "capture must be"),
        ({"limits": {"calls_mx": 1}}, mcpledger.ConfigError, "did you mean calls_max"),
        ({"limits": {"calls_max": "1"}}, mcpledger.ConfigError, "whole number"),
        ({"limits": {"posts_max": 0}}, mcpledger.ConfigError, "at least 1"),
        ({"elicit": "accept"}, mcpledger.ConfigError, "elicit= takes a function, not text"),
        ({"settings": {"permissions": {}}}, mcpledger.ConfigError, "takes files or JSON text, not an object"),
        ({"allow": [print]}, mcpledger.ConfigError, "allow= takes rules"),
        ({"log": "."}, mcpledger.LogUnavailable, "is a folder"),
    ],
)
async def test_a_wrong_option_is_named(options, error, cause):
    with pytest.raises(error, match=cause):
        async with mcpledger.open_host(**options):
            pass


async def test_none_is_any_options_default():
    """So a program can pass its own optional settings straight on."""
    async with hosting(host=dict.fromkeys(HostOptions.__optional_keys__ - {"servers"})) as (host, _):
        assert host.status()["s"].state == "connected"
