"""The HTTP+SSE transport against the TypeScript SDK's, through the reference server."""

import os
import socket
import subprocess
from contextlib import contextmanager

import mcpledger
from tests.support import events, story, until
from tests.transports.wires import QUICK


@contextmanager
def everything(port):
    command, env = ["mcp-server-everything", "sse"], os.environ | {"PORT": str(port)}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as server:
        try:
            assert any(str(port).encode() in line for line in server.stderr)
            yield
        finally:
            server.kill()


async def test_an_http_entry_finds_the_old_transport_and_outlasts_a_restart():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    servers = {"s": {"type": "http", "url": f"http://127.0.0.1:{port}/sse"}}
    limits = QUICK | {"backoff_ms": 200, "reconnect_attempts": 8}
    async with mcpledger.open_host(servers=servers, allow=["mcp__s"], limits=limits, connect=False) as host:
        for text in ("before", "after"):
            with everything(port):
                assert text in (await host.call("mcp__s__echo", {"message": text})).text
            await until(lambda: story(host)[-1] == "reconnecting")
        assert [event.to for event in events(host, "fell-back")] == ["sse", "sse"]
