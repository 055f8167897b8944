"""Records the bundles in this folder afresh: `python -m tests.bundles.record`.

Run it after a change to the machine's decisions. At a release, copy them into a folder named for it: those
stay as they are, to show that what the release wrote can still be replayed.
"""

import os
import re
import socket
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import trio
import trio.testing

import mcpledger
from mcpledger.events.records import encode
from mcpledger.host.environment import Environment
from mcpledger.host.host import opened
from mcpledger.host.options import HostConfig
from mcpledger.replay.bundle import Bundle, save_bundle
from mcpledger.replay.export import ExportScope, cut_rows
from mcpledger.store.history import events_of
from mcpledger.store.sqlite import SqliteLog
from mcpledger.testing import Fault, FaultyServer
from tests.support import reaches, skip_time

HERE = Path(__file__).parent
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "count")]
TOKEN = "s3cret-token-of-the-db"


async def crash(open_host):
    """The third call kills the process, which names its token as it dies."""
    fault = Fault("tools/call:count", run=True, stderr=f"fatal: pool closed for {TOKEN}\n", exit=3)
    with FaultyServer(fault, tools=TOOLS) as server:
        async with open_host(server.entry | {"env": {"DB_TOKEN": TOKEN}}) as host:
            await host.call("mcp__db__echo", {"text": "first"})
            await host.call("mcp__db__echo", {"text": "second"})
            with suppress(mcpledger.OutcomeUnknown):
                await host.call("mcp__db__count")


async def expiry(open_host):
    """The server forgets its session between two calls."""
    forgets = Fault(
        "tools/call", skip=1, expire=True, status=404, error={"code": -32001, "message": "Session not found"}
    )
    with FaultyServer(forgets, Fault("GET", times=0, status=405), transport="http", tools=TOOLS) as server:
        async with open_host(server.entry) as host:
            await host.call("mcp__db__echo", {"text": "first"})
            await host.call("mcp__db__echo", {"text": "second"})


async def outage(open_host):
    """A modern server goes away after an hour, and is still away two hours later. Then it is back."""
    with FaultyServer(transport="http", era="modern", tools=TOOLS) as server:
        async with open_host(server.entry) as host:
            await host.call("mcp__db__echo", {"text": "before"})
            skip_time(3_600)
            server.stop()
            await reaches(host, "failed", "db", skipping=0.5)
            skip_time(7_200)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_refused_call, host)
                await reaches(host, "pending", "db")
                await reaches(host, "failed", "db", skipping=0.1)
            skip_time(60)
            server.start()
            await host.call("mcp__db__echo", {"text": "after"})


async def _refused_call(host):
    with suppress(mcpledger.ServerUnavailable):
        await host.call("mcp__db__echo", {"text": "during"})


def record(scenario, path, *, payloads=False):
    clock = trio.testing.MockClock(rate=1)

    class SkippingTime(Environment):
        def clock(self):
            made, began = super().clock(), time.time()
            made._wall = lambda: began + made.mono_ms() / 1000  # Skipped time passes on the wall too.
            return made

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        places = mcpledger.Locations(state=folder, managed=folder, user_dir=folder, user_file=folder / "none")
        options = {"allow": ["mcp__db"], "log": folder / "log.db", "locations": places, "capture": "full"}
        trio.run(
            scenario,
            lambda entry: opened(HostConfig.parse({"servers": {"db": entry}, **options}), SkippingTime()),
            clock=clock,
        )
        with closing(SqliteLog(folder / "log.db")) as log:
            assert not [event for event in events_of(log.rows()) if event.type == "faulted"]
            rows = cut_rows(log, ExportScope(keeps_payloads=payloads))
            save_bundle(path, (row._replace(body=_anonymous(row.body, folder)) for row in rows), log.page)


def _anonymous(body, folder):
    """Without the paths and names of the machine that records it."""
    checkout = HERE.parents[1]
    for real, shown in (
        (sys.executable, "python3"),
        (checkout, "/app"),
        (folder, "/state"),
        (Path.cwd(), "/app"),
    ):
        body = body.replace(str(real).encode(), shown.encode())
    body = re.sub(rb'"[^"]*/faulty-\w+"', b'"/app/db"', body)
    return body.replace(encode(socket.gethostname()), b'"example"')


def forge_divergence(source, path):
    """As if an earlier host had thought the lost call safe to send again."""
    bundle = Bundle(source)
    rows = [
        row._replace(body=row.body.replace(b'"outcome":"unknown"', b'"outcome":"not-sent"'))
        for row in bundle.rows()
    ]
    save_bundle(path, rows, bundle.page)


def main():
    with mock.patch.dict(os.environ, {"PATH": os.defpath, "USER": "ada"}, clear=True):
        record(crash, HERE / "crash.jsonl")
        record(expiry, HERE / "expiry.jsonl", payloads=True)
        record(outage, HERE / "outage.jsonl")
    forge_divergence(HERE / "crash.jsonl", HERE / "must-diverge.jsonl")


if __name__ == "__main__":
    main()
