"""A server behind a gateway gets its client's roots, and nobody else's."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
import trio
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from tests.gateway.harness import either_version, gateway, text
from tests.support import story, until

SERVER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("roots_server.py"))]
SHARED = {"roots": [{"uri": "file:///projects/public"}]}


def entry(*arguments):
    return {"command": SERVER[0], "args": [*SERVER[1:], *arguments]}


def having(roots):
    async def list_roots(_context):
        return types.ListRootsResult.model_validate(roots)

    return {"list_roots_callback": list_roots}


async def seen_by_server(client, tool="mcp__s__roots"):
    return json.loads(await text(client, tool))


@asynccontextmanager
async def serve_command(*flags, **options):
    arguments = ["-m", "mcpledger", "serve", *flags, "--", *SERVER]
    command = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    async with Client(command, mode="legacy", **options) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("roots", [SHARED, None])
async def test_the_command_offers_roots_only_if_its_client_does(roots):
    """The gateway's own folder is never a root, so a server stays confined by its arguments."""
    async with serve_command(**(having(roots) if roots else {})) as client:
        assert await seen_by_server(client, "roots") == roots


@either_version
async def test_a_stateless_server_gets_the_roots_during_its_call(version):
    async with gateway({"s": entry("stateless")}) as front, front.client(version, **having(SHARED)) as client:
        assert await seen_by_server(client) == SHARED


@pytest.mark.parametrize(("version", "options"), [("legacy", {}), ("2026-07-28", having(SHARED))])
async def test_a_server_that_cannot_be_given_the_clients_roots_gets_none(version, options, scratch):
    async with (
        gateway({"s": entry()}, project=scratch.project) as front,
        front.client(version, **options) as client,
    ):
        assert await seen_by_server(client) == "refused"


@pytest.mark.filterwarnings("ignore:.*deprecated")
async def test_a_server_loses_a_root_that_the_client_removes():
    roots = {"roots": [*SHARED["roots"], {"uri": "file:///projects/private"}]}
    async with gateway({"s": entry()}) as front, front.client(**having(roots)) as client:
        assert await seen_by_server(client) == roots
        roots["roots"].pop()
        await client.send_roots_list_changed()
        await until(lambda: story(front.host).count("connected") == 2)
        assert await seen_by_server(client) == SHARED


@pytest.mark.slow
async def test_over_http_no_clients_roots_reach_the_servers_that_all_share():
    env = os.environ | {"MCPLEDGER_SERVE_TOKEN": "a-token-for-this-test"}
    command = [sys.executable, "-m", "mcpledger", "serve", "--http", "0", "--", *SERVER]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, env=env)
    try:
        url = (await process.stdout.receive_some()).decode().strip()
        headers = {"Authorization": f"Bearer {env['MCPLEDGER_SERVE_TOKEN']}"}
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, verify=False) as web,
            Client(streamable_http_client(url, http_client=web), mode="legacy", **having(SHARED)) as client,
        ):
            assert await seen_by_server(client, "roots") is None
    finally:
        process.terminate()
        await process.wait()
        await process.stdout.aclose()
