"""Many HTTP connections in one host, each with its stream of changes open: memory, idle CPU and time."""

import gc
import resource
import subprocess
import sys
import time

import psutil
import trio

import mcpledger
from benchmarks.common import http_echo, scratch_world

IDLE_S = 10


async def measure(url, count):
    async def connect(host):
        await host.wait_ready()
        assert len(host.tools()) == 2 * len(host.status())

    def entries(number):
        return {f"s{n}": {"type": "http", "url": f"{url}/{n}"} for n in range(number)}

    async with mcpledger.open_host(servers=entries(1)) as host:
        await connect(host)  # So that imports are not counted.
    gc.collect()
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    async with mcpledger.open_host(servers=entries(count)) as host:
        await connect(host)
        each_ms = (time.perf_counter() - started) * 1000 / count
        await trio.sleep(IDLE_S / 2)
        cpu = time.process_time()
        await trio.sleep(IDLE_S)
        idle = (time.process_time() - cpu) / IDLE_S
        each_kb = (psutil.Process().memory_info().rss - before) / 1000 / count
        print(f"| {count:,} | {each_ms:.1f} | {each_kb:.0f} | {idle:.2%} |", flush=True)


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16_384), hard))
    print(
        "| connections | ms to connect, each (target: flat) | KB each (target: 200) | idle CPU (target: 1%) |"
    )
    print("|---" * 4 + "|", flush=True)
    with scratch_world(), http_echo() as url:
        for count in (100, 1_000):
            subprocess.run([sys.executable, "-m", "benchmarks.connections", url, str(count)], check=True)


if __name__ == "__main__":
    trio.run(measure, sys.argv[1], int(sys.argv[2]))
