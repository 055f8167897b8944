"""Hosts for asyncio and for plain code, on a faulty server."""

import asyncio
import functools
import threading
import time
from contextlib import asynccontextmanager, contextmanager

from mcpledger import aio, sync
from tests.support import FaultyServer


def on_asyncio(test):
    """Async tests run on Trio unless they have this."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@asynccontextmanager
async def aio_host(*faults, **options):
    with FaultyServer(*faults) as server:
        async with aio.open_host(**{"servers": {"s": server.entry}, "allow": ["mcp__s"]} | options) as host:
            assert await host.wait_ready(60) == []
            yield host, server


@contextmanager
def sync_host(*faults, **options):
    with (
        FaultyServer(*faults) as server,
        sync.open_host(**{"servers": {"s": server.entry}, "allow": ["mcp__s"]} | options) as host,
    ):
        assert host.wait_ready(60) == []
        yield host, server


def wait_until(condition):
    for _ in range(3_000):
        if result := condition():
            return result
        time.sleep(0.01)
    raise AssertionError("the condition never held")


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("mcpledger")]
