"""`ttlMs` and `cacheScope` on reads."""

import pytest

from tests.support import Fault, events, hosting, skip_time, until

OPTIONS = {"era": "modern", "capabilities": {"tools": {}, "resources": {}}}


def reads(*texts, **hints):
    return [
        Fault("resources/read", result={"contents": [{"uri": "a://1", "text": text}]} | hints)
        for text in texts
    ]


async def read(host, uri="a://1"):
    return (await host.read_resource("s", uri)).text


@pytest.mark.parametrize("scope", ["public", "private"])
async def test_a_read_is_kept_for_its_time_to_live_and_only_on_its_connection(clock, scope):
    """So it never reaches another account, which is all that `private` asks."""
    answers = reads("oldest", "other", "second", "third", ttlMs=600_000, cacheScope=scope)
    async with hosting(*answers, **OPTIONS) as (host, _):
        assert [await read(host), await read(host), await read(host, "a://2")] == [
            "oldest",
            "oldest",
            "other",
        ]
        skip_time(600)
        assert await read(host) == "second"
        await host.reconnect("s")
        assert await read(host) == "third"
        assert [ended.cached for ended in events(host, "call-ended")] == [False, True, False, False, False]
    assert b"oldest" not in host.log_path.read_bytes()


async def test_a_notification_ends_a_kept_read_at_once():
    updated = '{"jsonrpc":"2.0","method":"notifications/resources/updated","params":{"uri":"a://1"}}'
    faults = [*reads("old", "new", ttlMs=600_000), Fault("tools/call", send=[updated])]
    async with hosting(*faults, **OPTIONS) as (host, _):
        await read(host)
        await host.call("mcp__s__echo")
        await until(lambda: events(host, "resource-updated"))
        assert await read(host) == "new"


@pytest.mark.parametrize("hints", [{}, {"ttlMs": 0}, {"ttlMs": -5}, {"ttlMs": "soon"}])
async def test_without_a_time_to_live_every_read_is_sent(hints):
    async with hosting(*reads("old", "new", **hints), **OPTIONS) as (host, _):
        assert [await read(host), await read(host)] == ["old", "new"]
