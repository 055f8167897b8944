"""Replay's speed and memory, and shrinking, on the log of a real run that ends in a crash."""

import time
import tracemalloc
from contextlib import closing, suppress
from pathlib import Path

import trio

import mcpledger
from benchmarks.common import scratch_world, spread
from mcpledger.replay.bundle import open_recording, save_bundle
from mcpledger.replay.replayer import replay_rows
from mcpledger.replay.simulation.runner import simulate
from mcpledger.testing import Fault, FaultyServer, Recording

ROUNDS = 5
CALLERS = 20


async def record(path: Path, calls: int) -> None:
    """Two records for each call, and then one that kills the server."""

    async def caller(host: mcpledger.Host) -> None:
        for _ in range(calls // CALLERS):
            await host.call("mcp__db__echo", {"text": "x"})

    with FaultyServer(Fault("tools/call:count", stderr="fatal\n", exit=3)) as server:
        async with mcpledger.open_host(servers={"db": server.entry}, allow=["mcp__db"], log=path) as host:
            async with trio.open_nursery() as nursery:
                for _ in range(CALLERS):
                    nursery.start_soon(caller, host)
            with suppress(mcpledger.OutcomeUnknown):
                await host.call("mcp__db__count")


def replay(path: Path) -> int:
    with closing(open_recording(path)) as log:
        report = replay_rows(log.rows(), log.page)
    assert not (report.diverged or report.skipped)
    return report.records


def rate(path: Path) -> float:
    began = time.perf_counter()
    return replay(path) / (time.perf_counter() - began)


def peak_kib(path: Path) -> tuple[int, float]:
    tracemalloc.start()
    records = replay(path)
    peak = tracemalloc.get_traced_memory()[1] / 1024
    tracemalloc.stop()
    return records, peak


def main() -> None:
    with scratch_world() as folder:
        short, long, bundle = folder / "short.db", folder / "long.db", folder / "long.jsonl"
        trio.run(record, short, 5_000)
        trio.run(record, long, 15_000)
        with closing(open_recording(long)) as log:
            save_bundle(bundle, log.rows(), log.page)

        for name, path in (("a log", long), ("a bundle, checksums included", bundle)):
            print(
                f"replay of {name}: {spread([rate(path) for _ in range(ROUNDS)])} records/s (floor 100,000)"
            )
        for path in (short, long):
            print("peak memory for {:,} records: {:,.0f} KiB".format(*peak_kib(path)))

        records, began = replay(short), time.perf_counter()
        inputs = sum(bool(step.server) for step in Recording(short).shrink().steps())
        took = time.perf_counter() - began
        print(f"shrinking {records:,} records: {inputs} inputs in {took:.1f} s (at most 15, in 10 s)")

        began, tally = time.perf_counter(), simulate(range(200))
        print(f"simulator, with every check: {tally.inputs / (time.perf_counter() - began):,.0f} inputs/s")


if __name__ == "__main__":
    main()
