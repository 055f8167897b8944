"""Calls a second from asyncio: `mcpledger.aio`, with log and gates on, beside the SDK's client, in turns."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import mcpledger.aio
from benchmarks.common import ECHO_ENTRY, scratch_world, spread
from benchmarks.peers import sdk

ROUNDS = 9
SECONDS = 1.0


@asynccontextmanager
async def ours(entry):
    async with mcpledger.aio.open_host(servers={"s": entry}, allow=["mcp__s"]) as host:

        async def call(tool, arguments):
            return (await host.call(f"mcp__s__{tool}", arguments)).text

        yield SimpleNamespace(call=call)


async def rate(connect, in_flight):
    async def keep_calling(deadline):
        done = 0
        while time.perf_counter() < deadline:
            assert await client.call("echo", {"text": "hello"}) == "hello"
            done += 1
        return done

    async with connect(ECHO_ENTRY) as client:
        await client.call("echo", {"text": "hello"})
        for seconds in (SECONDS / 5, SECONDS):  # The first warms up.
            started = time.perf_counter()
            counts = await asyncio.gather(*(keep_calling(started + seconds) for _ in range(in_flight)))
        return sum(counts) / (time.perf_counter() - started)


def main():
    print("| calls a second over stdio: median (range) | mcpledger.aio | SDK | ratio | target |")
    print("|---" * 5 + "|")
    with scratch_world():
        for label, in_flight, target in (("32 in flight", 32, 2), ("one at a time", 1, 0.7)):
            rounds = [[asyncio.run(rate(item, in_flight)) for item in (ours, sdk)] for _ in range(ROUNDS)]
            rates, ratios = map(spread, zip(*rounds, strict=True)), [mine / theirs for mine, theirs in rounds]
            verdict = "" if statistics.median(ratios) >= target else ", missed"
            print(f"| {label} | {' | '.join(rates)} | {spread(ratios, 2)} | {target}{verdict} |", flush=True)


if __name__ == "__main__":
    main()
