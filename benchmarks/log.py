"""The log at 100,000 and 1,000,000 records: status, opening, verify, audit, shipping and the timeline.

The records are those of one real run of 5,000 calls, copied as further runs. The last two figures need
PostgreSQL and Chromium, which `make interop` installs.
"""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import trio

import mcpledger
from benchmarks.common import ECHO_ENTRY, scratch_world
from mcpledger.audit.timeline import timeline
from mcpledger.audit.walking import Scope, Walk
from mcpledger.cli.logs import find_moment, open_log
from mcpledger.events.records import chain, chain_start
from mcpledger.store.shipping import Shipper
from mcpledger.store.sqlite import SqliteLog, SqliteWriter
from mcpledger.store.views import fold_run
from tests.interop import devtools, postgres

CALLS = 5_000
SIZES = (100_000, 1_000_000)
COMMANDS = (
    ["verify"],
    ["audit", "calls", "--json"],
    ["audit", "calls", "--csv"],
    ["audit", "calls"],
    ["audit", "decisions"],
    ["audit", "health"],
    ["audit", "exposure"],
    ["audit", "what-if", '{"permissions": {"deny": ["mcp__s__drop"]}}'],
)
# Times a command past its imports, and reports its peak memory.
_MEASURED = """
import re, sys, time
from mcpledger.cli.app import build
app, start = build(), time.perf_counter()
app(sys.argv[1:], standalone_mode=False)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - start, peak, file=sys.stderr)
"""


async def record(path: Path, settings: Path | None = None) -> None:
    rules = {"settings": settings} if settings else {"allow": ["mcp__s"]}
    async with mcpledger.open_host(servers={"s": ECHO_ENTRY}, log=path, **rules) as host:
        for number in range(CALLS):
            await host.call("mcp__s__echo", {"text": str(number)})


async def opening_ms(path: Path) -> float:
    samples = []
    for _ in range(9):
        start = time.perf_counter()
        async with mcpledger.open_host(servers={"s": ECHO_ENTRY}, connect=False, log=path):
            samples.append((time.perf_counter() - start) * 1000)
    return statistics.median(samples)


def multiply(source: Path, target: Path, records: int) -> int:
    with closing(SqliteLog(source)) as log:
        rows = [(row.entry().time, row.body.partition(b",")[2]) for row in log.rows()]
        checkpoints = log.checkpoints(0, log.last_seq())
        pages = {digest: log.page_content(digest) for digest in log.page_digests()}
    copies = round(records / len(rows))
    for copy in range(copies):
        run, shift = f"run{copy}", (copies - copy) * (rows[-1][0] - rows[0][0] + 1)
        head, chained = chain_start(run), []
        for at, rest in rows:
            body = b'{"time":%d,%s' % (at - shift, rest)
            chained.append((body, head := chain(head, body)))
        segments = {seq - 1: rows[seq - 1][0] - shift for seq in checkpoints}
        with closing(SqliteWriter(target, run, fsync=False)) as writer:
            writer.write(chained, segments, pages, {}, 0, wait=True)
    return copies * len(rows)


def status(path: Path) -> None:
    with open_log(str(path)) as log:
        fold_run(log, *find_moment(log, None))


def median_ms(work: Callable[[], object], times: int = 9) -> float:
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        samples.append((time.perf_counter() - start) * 1000)
    return statistics.median(samples)


def command_figures(args: list[str], path: Path, records: int) -> str:
    command = [sys.executable, "-c", _MEASURED, *args, "--log", path]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    seconds, peak_kib = map(float, done.stderr.split()[-2:])
    return f"{records / seconds:,.0f}/s, {peak_kib / 1024:.0f} MiB"


def shipping_rate(path: Path, records: int) -> float:
    with postgres.cluster(fsync="on") as cluster, closing(Shipper(path, cluster.new_fleet())) as shipper:
        return records / median_ms(lambda: sum(shipper.ship()), times=1) * 1000


def timeline_figures(path: Path) -> str:
    """Each call is two events."""
    page = path.with_suffix(".html")
    with closing(SqliteLog(path)) as log:
        page.write_text(timeline(Walk(log, Scope())).html, "utf-8")
    with devtools.chromium(path.with_name("profile")) as tab:
        opening = median_ms(lambda: tab.open(page), times=3)
        drawing = median_ms(lambda: tab.evaluate("draw()"))
        filtering = median_ms(lambda: tab.evaluate("byId('filter').value = 'echo'; applyFilter()"))
    size = page.stat().st_size / 1e6
    return (
        f"{size:.1f} MB; opens in {opening:.0f} ms, draws in {drawing:.0f} ms, filters in {filtering:.0f} ms"
    )


def show(label: str, *cells: str) -> None:
    print(f"{label:<24}" + "".join(f"{cell:<24}" for cell in cells).rstrip(), flush=True)


def main() -> None:
    with scratch_world() as folder:
        trio.run(record, real := folder / "real.db")
        show("log per call", f"{real.stat().st_size / CALLS:.0f} bytes", "", "floor: under 1,000")
        (settings := folder / "billing-service/.claude/settings.local.json").parent.mkdir(parents=True)
        settings.write_text('{"permissions": {"allow": ["mcp__s"]}}')
        trio.run(record, filed := folder / "filed.db", settings)
        show(
            "  allowed by a file",
            f"{filed.stat().st_size / CALLS:.0f} bytes",
            "",
            f"floor: under 1,000 (a path of {len(str(settings))})",
        )
        paths = {size: folder / f"{size}.db" for size in SIZES}
        logs = {path: multiply(real, path, size) for size, path in paths.items()}
        show("records", *(f"{records:,}" for records in logs.values()))
        for label, times in (
            ("status", [median_ms(functools.partial(status, path)) for path in logs]),
            ("opening a host", [trio.run(opening_ms, path) for path in logs]),
        ):
            show(label, *(f"{ms:.1f} ms" for ms in times), "floor: the same, and under 50 ms")
        for args in COMMANDS:
            figures = (command_figures(args, path, records) for path, records in logs.items())
            show(" ".join(args[:3]).partition(" {")[0], *figures, "floor: 100,000/s, in flat memory")
        small = paths[SIZES[0]]
        show("ship", f"{shipping_rate(small, logs[small]):,.0f}/s", "", "floor: 20,000/s")
        show("timeline", timeline_figures(small))


if __name__ == "__main__":
    main()
