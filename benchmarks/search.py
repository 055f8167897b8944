"""Tool search: its speed over 10,000 tools, the tokens that deferral saves, and its recall on a data set.

    python -m benchmarks.search [--embed] [DATA.json ...]

A data file is:
    {"servers": {SERVER: [MCP tool, ...]},
     "queries": [{"query": TEXT, "gold": [[SERVER, TOOL], ...]}]}.
"""

import argparse
import json
import os
import random
import statistics
import time
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import trio

import mcpledger
from benchmarks.common import scratch_world
from mcpledger.events.tokens import estimate_tokens
from mcpledger.replay.faulty import FaultyServer

TOOLS, QUERIES, TARGET_MS = 10_000, 500, 20
VERBS = "get list create update delete search add remove set move export archive"
NOUNS = (
    "user file issue project message record order invoice event page comment branch table report task team "
    "contact ticket channel document payment product image folder review release alert metric job secret"
)
# What a model might type, and the tool that it means. Model-labelled, before any search was run.
NEEDS = {
    "add two numbers": "mcp__everything__get-sum",
    "environment variables": "mcp__everything__get-env",
    "compress a file": "mcp__everything__gzip-file-as-resource",
    "read file contents": "mcp__files__read_text_file",
    "save text to a file": "mcp__files__write_file",
    "rename a file": "mcp__files__move_file",
    "make a folder": "mcp__files__create_directory",
    "find files by pattern": "mcp__files__search_files",
    "file size and modification time": "mcp__files__get_file_info",
    "remember a fact about a person": "mcp__memory__add_observations",
    "search knowledge graph": "mcp__memory__search_nodes",
    "+memory delete relation": "mcp__memory__delete_relations",
}


def catalogue(rng):
    """Few verbs and nouns, so that a query's words match thousands of tools, as in generated API wrappers."""
    rare = ["".join(rng.choices("bcdfgklmnprstaeiou", k=7)) for _ in range(5_000)]
    words = [*NOUNS.split(), *VERBS.split(), *rare]
    weights = list(accumulate(1 / (rank + 10) for rank in range(len(words))))
    tools = []
    for number in range(TOOLS):
        verb, noun, own = rng.choice(VERBS.split()), rng.choice(NOUNS.split()), rng.choice(rare)
        name = (
            f"{verb}_{own}_{noun}_{number}" if number % 2 else f"{verb}{own.title()}{noun.title()}V{number}"
        )
        about = f"{verb.title()} a {noun}. {' '.join(rng.choices(words, cum_weights=weights, k=25))}"
        properties = {
            f"{word}_id": {"type": "string"} for word in rng.choices(words, cum_weights=weights, k=3)
        }
        tools.append({"name": name, "description": about, "inputSchema": {"properties": properties}})
    return tools, rare


async def until_ready(host):
    """A search would go by keywords alone if the vectors took longer than it waits."""
    await host.wait_ready()
    with trio.fail_after(900):
        while (vectors := host.components.catalog.vectors) and not vectors.is_current:
            await trio.sleep(0.1)


async def recall(path, embed):
    data = json.loads(path.read_text(encoding="utf-8"))
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(FaultyServer(tools=tools)).entry
            for name, tools in data["servers"].items()
        }
        async with mcpledger.open_host(servers=servers, embed=embed) as host:
            await until_ready(host)
            hits = empty = 0
            for item in data["queries"]:
                found = [[tool.server, tool.own_name] for tool in await host.search(item["query"])]
                hits += any(tool in item["gold"] for tool in found)
                empty += not found
            count = len(data["queries"])
            print(f"{path.name}: {len(host.tools()):,} tools, {count:,} queries")
    print(f"  a right tool is among the first 5 for {hits / count:.1%}; {empty} find nothing")


async def speed(embed):
    rng = random.Random(1)
    tools, rare = catalogue(rng)
    shapes = ("{verb} {noun}", "{verb} {rare} {noun}", "+{noun} {verb}", "{verb} the {noun} of a {other}")
    with FaultyServer(tools=tools, page_size=500) as server:
        async with mcpledger.open_host(servers={"api": server.entry}, embed=embed) as host:
            began = time.perf_counter()
            await until_ready(host)
            ready_s = time.perf_counter() - began
            box, times, cpu_began = host.toolbox(), [], 0
            for number in range(QUERIES + 1):
                noun, other = rng.sample(NOUNS.split(), 2)
                parts = {"verb": rng.choice(VERBS.split()), "rare": rng.choice(rare)}
                query = shapes[number % len(shapes)].format(noun=noun, other=other, **parts)
                began = time.perf_counter()
                result = await box.call("ToolSearch", {"query": query})
                times.append(1000 * (time.perf_counter() - began))
                cpu_began = cpu_began or time.process_time()
                assert result.text.count("\n- mcp__api__") == 5, result.text
            cpu_ms = 1000 * (time.process_time() - cpu_began) / QUERIES
    first, *rest = times
    print(f"ToolSearch over {len(tools):,} tools, with its permission check, load and log records:")
    p95 = statistics.quantiles(rest, n=20)[-1]
    print(
        f"  median {statistics.median(rest):.1f} ms, 95th percentile {p95:.1f} ms (target: under {TARGET_MS})"
    )
    print(f"  {cpu_ms:.1f} ms of CPU each; listing and embedding the tools took {ready_s:.0f} s")
    print(f"  the first, which converts and indexes every tool: {first:,.0f} ms")


def context_tokens(box):
    upfront = [definition for definition in box.definitions() if not definition.get("defer_loading")]
    return estimate_tokens(json.dumps(upfront, separators=(",", ":")) + box.instructions())


async def savings(programs, project):
    servers = {
        "everything": {"command": "mcp-server-everything"},
        "files": {"command": "mcp-server-filesystem", "args": [str(project)]},
        "memory": {"command": "mcp-server-memory", "env": {"MEMORY_FILE_PATH": str(project / "graph")}},
    }
    os.environ["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
    async with mcpledger.open_host(servers=servers) as host:
        await host.wait_ready()
        if down := [item for item in host.status().values() if item.state != "connected"]:
            raise SystemExit(
                f"{down[0].name}: {down[0].reason}\n`make interop` installs the reference servers"
            )
        upfront, deferred = context_tokens(host.toolbox(search=False)), context_tokens(host.toolbox())
        after, misses = [], []
        for query, meant in NEEDS.items():
            box = host.toolbox()
            before = context_tokens(box)
            if f"- {meant}:" not in (found := (await box.call("ToolSearch", {"query": query})).text):
                misses.append(query)
            after.append(before + estimate_tokens(found))  # The result holds the definitions.
        print(f"Estimated tokens for the {len(host.tools())} tools of the three reference servers:")
    searched = round(statistics.mean(after))
    print(f"  {upfront:,} upfront; {deferred:,} deferred ({1 - deferred / upfront:.0%} saved)")
    print(f"  {searched:,} after one search ({1 - searched / upfront:.0%} saved)")
    print(
        f"  {len(NEEDS) - len(misses)} of {len(NEEDS)} model-labelled queries load their tool; not: {misses}"
    )


def main(embed=False):
    interop = Path(os.environ.get("INTEROP_DIR") or Path(__file__).parents[1] / ".interop").absolute()
    with scratch_world() as project:
        trio.run(speed, embed)
        trio.run(savings, [*interop.glob("*/bin"), interop / "node_modules" / ".bin"], project)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="*", type=lambda path: Path(path).absolute())
    parser.add_argument("--embed", action="store_true", help="search by meaning too")
    arguments = parser.parse_args()
    folder = False
    if arguments.embed:  # Fetched now, since the scratch world has neither the hub's cache nor its settings.
        from mcpledger.toolbox.onnx_model import model_files

        folder = model_files(None)[1].parent
    if not arguments.data:
        main(folder)
    for path in arguments.data:
        with scratch_world():
            trio.run(recall, path, folder)
