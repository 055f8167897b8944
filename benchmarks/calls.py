"""Calls a second beside the SDK's client and fastmcp, in turns, with our log, gates and redaction on."""

import statistics
import sys
import time

import anyio

from benchmarks.common import ECHO_ENTRY, http_echo, scratch_world, spread
from benchmarks.peers import CLIENTS, run

ROUNDS = 5
SECONDS = 1.0
SMALL = ("echo", {"text": "hello"})
LINES = ("big", {"size": 10_000_000, "unit": "A line of some tool's output.\n"})
BASE64 = ("big", {"size": 10_000_000, "unit": "bWNwbGVkZ2Vy"})  # As an image has it: nothing to unescape.


def rate(name, entry, in_flight, request):
    async def work():
        done = 0

        async def keep_calling(deadline):
            nonlocal done
            while time.perf_counter() < deadline:
                assert len(await client.call(*request)) == request[1].get("size", 5)
                done += 1

        async with CLIENTS[name](entry) as client:
            await client.tools()
            for seconds in (SECONDS / 5, SECONDS):  # The first warms up.
                done, started = 0, time.perf_counter()
                async with anyio.create_task_group() as group:
                    for _ in range(in_flight):
                        group.start_soon(keep_calling, started + seconds)
            return done / (time.perf_counter() - started)

    return run(name, work)


def main():
    print("| calls a second: median (range) | " + " | ".join(CLIENTS) + " | ratio to the SDK | target |")
    print("|---" * 6 + "|")
    with scratch_world(), http_echo() as url:
        # The secrets give redaction something to look for.
        stdio = ECHO_ENTRY | {"env": {"TOKEN": "0123456789abcdef"}}
        http = {"type": "http", "url": url, "headers": {"X-Key": "0123456789abcdef"}}
        for label, entry, in_flight, request, target in (
            ("stdio, 32 in flight", stdio, 32, SMALL, 3),
            ("stdio, one at a time", stdio, 1, SMALL, 1),
            ("HTTP, 32 in flight", http, 32, SMALL, 1.3),
            ("HTTP, one at a time", http, 1, SMALL, 1),
            ("10 MB of lines, stdio", stdio, 1, LINES, None),
            ("10 MB of lines, HTTP", http, 1, LINES, None),
            ("10 MB of base64, stdio", stdio, 1, BASE64, None),
            ("10 MB of base64, HTTP", http, 1, BASE64, None),
        ):
            if not all(word in label for word in sys.argv[1:]):
                continue
            rounds = [
                {name: rate(name, entry, in_flight, request) for name in CLIENTS} for _ in range(ROUNDS)
            ]
            rates = [spread([item[name] for item in rounds], int(request is not SMALL)) for name in CLIENTS]
            ratios = [item["mcpledger"] / item["SDK"] for item in rounds]
            verdict = (
                f"{target}, missed" if target and statistics.median(ratios) < target else target or "none"
            )
            print(f"| {label} | {' | '.join(rates)} | {spread(ratios, 2)} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
