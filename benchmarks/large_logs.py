"""Large logs, and commands timed on them."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.common import spread
from mcpledger.store.sqlite import SqliteLog
from mcpledger.store.writer import Batch, SqliteWriter

SIZES = (100_000, 1_000_000)
# A first run, on a small log, does the imports. The peak is that of the largest process.
_MEASURED = """
import re, resource, sys, time
import typer.main
from mcpledger.cli.app import build
command, (rounds, small, large, *args) = typer.main.get_command(build()), sys.argv[1:]
seconds = []
for log in [small] + [large] * int(rounds):
    start = time.perf_counter()
    assert not command([*args, "--log", log], standalone_mode=False)
    seconds.append(time.perf_counter() - start)
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss), *seconds[1:], file=sys.stderr)
"""


def command_figures(args: list[str], small: Path, large: Path, records: int, rounds: int = 5) -> str:
    command = [sys.executable, "-c", _MEASURED, str(rounds), small, large, *args]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    peak_kib, *seconds = map(float, done.stderr.splitlines()[-1].split())
    return f"{spread([records / item / 1000 for item in seconds])}, {peak_kib / 1024:.0f} MiB"


def multiply(source: Path, target: Path, records: int) -> int:
    """Copies of one run, as further runs. Returns the number of records."""
    with closing(SqliteLog(source)) as log:
        rows = [(row.entry().time, row.body.partition(b",")[2]) for row in log.rows()]
        checkpoints = log.checkpoints(0, log.last_seq())
        pages = {digest: log.page_content(digest) for digest in log.page_digests()}
    copies = round(records / len(rows))
    for copy in range(copies):
        run, shift = f"run{copy}", (copies - copy) * (rows[-1][0] - rows[0][0] + 1)
        bodies = [b'{"time":%d,%s' % (at - shift, rest) for at, rest in rows]
        segments = {seq - 1: rows[seq - 1][0] - shift for seq in checkpoints}
        with closing(SqliteWriter(target, run, fsync=False)) as writer:
            writer.write(Batch(bodies, segments, pages), wait=True)
    return copies * len(rows)
