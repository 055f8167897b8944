"""`sys.exit` in the embedder's code costs one call, on any loop."""

import asyncio
import sys

import pytest
import trio

import mcpledger
from tests.support import FaultyServer


@pytest.mark.parametrize(
    ("run", "wrapper"), [(trio.run, mcpledger), (lambda main: asyncio.run(main()), mcpledger.aio)]
)
def test_an_exit_in_the_permission_callback_means_no(run, wrapper):
    async def main():
        async with wrapper.open_host(
            servers={"s": server.entry}, allow=["mcp__s__count"], ask=sys.exit
        ) as host:
            with pytest.raises(mcpledger.PermissionDenied, match="asking raised"):
                await host.call("mcp__s__echo")
            return (await host.call("mcp__s__count")).text

    with FaultyServer() as server:
        assert (run(main), server.runs("echo")) == ("1", 0)
