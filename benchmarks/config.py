"""How long it takes to plan a host beside a 10 MB user's file, and to check a call against 1,000 rules.

Run: python -m benchmarks.config
"""

import json
import statistics
import sys
import time
import timeit
from pathlib import Path

from benchmarks.common import scratch_world
from mcpledger.config.locations import Locations
from mcpledger.config.options import ConfigOptions
from mcpledger.events.redaction import Digester
from mcpledger.gates.planner import make_plan

DIGESTER = Digester(b"benchmark")
SERVERS = {f"s{number}": {"command": "server", "env": {"TOKEN": f"secret-{number}"}} for number in range(20)}
LOAD_SECONDS_MAX = 0.3
CHECK_MICROSECONDS_MAX = 20


def options_in(folder: Path) -> ConfigOptions:
    locations = Locations(
        state=folder / "state", managed=folder / "managed", user_dir=folder, user_file=folder / ".claude.json"
    )
    return {"project": folder, "locations": locations}


def load_seconds(folder: Path, ending: str) -> tuple[float, float]:
    """The file's megabytes, and the time of the whole plan."""
    history = [{"display": f"prompt {number}: café {ending}", "pastedContents": {}} for number in range(100)]
    projects = {f"/code/project-{number}": {"history": history, "lastCost": 0.25} for number in range(1010)}
    document = {"mcpServers": SERVERS, "projects": projects | {str(folder): {"history": history}}}
    size = (folder / ".claude.json").write_text(json.dumps(document, indent=2))
    times = []
    for _ in range(7):
        start = time.perf_counter()
        plan = make_plan(options_in(folder), DIGESTER)
        times.append(time.perf_counter() - start)
        assert plan.servers.keys() == SERVERS.keys()
    return size / 1e6, statistics.median(times)


def check_microseconds(folder: Path) -> dict[str, float]:
    rules = {
        "deny": [f"mcp__s{number % 20}__drop_{number}*" for number in range(400)],
        "ask": [f"mcp__s{number % 20}__write_{number % 40}(path:/srv/{number}/*)" for number in range(200)],
        "allow": [f"mcp__s{number % 20}__read_{number}" for number in range(400)],
    }
    (folder / "settings.json").write_text(json.dumps({"permissions": rules}))
    check = make_plan(options_in(folder), DIGESTER).permissions.check
    cases = {
        "the last allow rule": ("read_399", "allow"),
        "no rule": ("other", "ask"),
        "five argument rules, none matching": ("write_19", "ask"),
    }
    figures = {}
    for label, (tool, expected) in cases.items():
        call = ("s19", tool, f"mcp__s19__{tool}", {"path": "/home/a"})
        assert check(*call).action == expected
        figures[label] = (
            min(timeit.repeat(lambda call=call: check(*call), number=20_000, repeat=5)) / 20_000 * 1e6
        )
    return figures


def main() -> int:
    is_met = True
    with scratch_world() as scratch:
        folder = scratch.resolve()
        for label, ending in {"well-formed": "", "with cut emoji": "\ud83d"}.items():
            megabytes, seconds = load_seconds(folder, ending)
            print(f"plan with a {megabytes:.1f} MB user's file, {label}: {seconds * 1000:.0f} ms")
            is_met &= seconds < LOAD_SECONDS_MAX
        for label, microseconds in check_microseconds(folder).items():
            print(f"warm check of 1,000 rules, {label}: {microseconds:.2f} µs")
            is_met &= microseconds < CHECK_MICROSECONDS_MAX
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
