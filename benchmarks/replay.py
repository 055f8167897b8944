"""Replay's speed and memory, and shrinking, on the log of a real run that ends in a crash."""

import time
from contextlib import closing, suppress
from pathlib import Path

import trio

import mcpledger
from benchmarks.common import scratch_world, spread
from benchmarks.large_logs import SIZES, command_figures, multiply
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


def rate_on_one_core(path: Path) -> float:
    began = time.perf_counter()
    return replay(path) / (time.perf_counter() - began) / 1000


def main() -> None:
    with scratch_world() as folder:
        trio.run(record, short := folder / "short.db", 5_000)
        print("thousands of records a second, and peak memory")
        for size in SIZES:
            log, bundle = folder / f"{size}.db", folder / f"{size}.jsonl"
            records = multiply(short, log, size)
            with closing(open_recording(log)) as opened:
                save_bundle(bundle, opened.rows(), opened.page)
            for name, path in (("log", log), ("bundle", bundle)):
                figures = command_figures(["replay"], short, path, records)
                print(f"replay of a {name} of {records:,}: {figures}", flush=True)
            if size == SIZES[0]:
                print(f"  the log on one core: {spread([rate_on_one_core(log) for _ in range(ROUNDS)])}")

        records, began = replay(short), time.perf_counter()
        inputs = sum(bool(step.server) for step in Recording(short).shrink().steps())
        took = time.perf_counter() - began
        print(f"shrinking {records:,} records: {inputs} inputs in {took:.1f} s (at most 15, in 10 s)")

        began, tally = time.perf_counter(), simulate(range(200))
        print(f"simulator, with every check: {tally.inputs / (time.perf_counter() - began):,.0f} inputs/s")


if __name__ == "__main__":
    main()
