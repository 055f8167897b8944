"""What a warm OAuth token adds to a call: the same server with a sign-in and without, in turns."""

import statistics
import time

import trio

import mcpledger
from benchmarks.common import http_echo, scratch_world, spread
from tests.auth.authority import Authority
from tests.auth.people import consent

ROUNDS = 5
CALLS = 600
CEILING_PERCENT = 5


async def median_us(hosts):
    times = [[] for _ in hosts]
    for number in range(CALLS):
        for index in (0, 1) if number % 2 else (1, 0):
            started = time.perf_counter()
            result = await hosts[index].call("mcp__s__echo", {"text": "hello"})
            times[index].append((time.perf_counter() - started) * 1e6)
            assert result.text == "hello"
    return [statistics.median(item) for item in times]


async def one_round(url, authority):
    plain = {"type": "http", "url": url}
    guarded = plain | {"oauth": {"authServerMetadataUrl": f"{authority.url}/about", "scopes": "read"}}
    # A host each, so that only one has tokens to redact.
    async with (
        mcpledger.open_host(servers={"s": plain}, allow=["mcp__s"]) as without,
        mcpledger.open_host(servers={"s": guarded}, allow=["mcp__s"]) as with_token,
    ):
        await with_token.login("s", sign_in=consent)
        assert (
            with_token.components.auth.oauth["s"].headers()
            and not without.components.auth.oauth["s"].headers()
        )
        return await median_us([without, with_token])


def main():
    with scratch_world(), http_echo() as url, Authority() as authority:
        rounds = [trio.run(one_round, url, authority) for _ in range(ROUNDS)]
    added = [100 * (warm / bare - 1) for bare, warm in rounds]
    print("| one HTTP call: median (range) | no token, µs | a warm token, µs | added, % | ceiling, % |")
    print("|---" * 5 + "|")
    bare, warm = (spread(times) for times in zip(*rounds, strict=True))
    verdict = "met" if statistics.median(added) < CEILING_PERCENT else "MISSED"
    print(f"| one at a time | {bare} | {warm} | {spread(added, 1)} | {CEILING_PERCENT}: {verdict} |")
