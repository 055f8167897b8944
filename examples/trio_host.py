"""A Trio program that embeds a host: one MCP server, one function of its own, a hook, and a scripted model.

Run it with: python examples/trio_host.py
"""

import trio
from mcp.server.mcpserver import MCPServer

import mcpledger

pantry = MCPServer("pantry", instructions="Amounts are in grams.")


@pantry.tool()
def stock(item: str) -> str:
    """Say how much of an ingredient is left."""
    return f"{({'flour': 1200}).get(item, 0)} g of {item}"


@pantry.tool()
def discard(item: str) -> str:
    """Throw an ingredient away."""
    return f"the {item} is gone"


def loaves(grams: int) -> int:
    """Work out how many loaves some flour makes."""
    return grams // 500


def lower_case(call):
    arguments = {name: value.lower() for name, value in call["tool_input"].items()}
    return {"hookSpecificOutput": {"updatedInput": arguments}}


# What a model would ask for, turn by turn. A real one gets `box.definitions()` and `box.instructions()`.
TURNS = [
    ("ToolSearch", {"query": "ingredient left", "max_results": 1}),
    ("mcp__pantry__stock", {"item": "Flour"}),
    ("loaves", {"grams": 1200}),
    ("mcp__pantry__discard", {"item": "flour"}),
]


async def main():
    async with mcpledger.open_host(
        servers={"pantry": {"type": "in-process", "server": pantry}},
        functions=[loaves],
        allow=["mcp__pantry__stock", "loaves"],
        hooks=[mcpledger.Hook("PreToolUse", lower_case, "mcp__pantry__.*")],
    ) as host:
        await host.wait_ready()
        box = host.toolbox()
        print(box.instructions())
        for name, arguments in TURNS:
            result = await box.call(name, arguments)
            print(f"\n> {name} {arguments}\n{result.text}")

    print()
    async for event in host.events():
        if event.type in ("tools-loaded", "hook-ran", "call-ended"):
            print(f"{event.server:10} {event.type:13} {event.summary}")


if __name__ == "__main__":
    trio.run(main)
