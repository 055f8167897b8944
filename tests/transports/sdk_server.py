"""A server made with the official SDK. As a script it serves standard input and output."""

import sys
from collections import Counter
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel


class Name(BaseModel):
    name: str


def ask_name() -> Elicit[Name]:
    return Elicit("Who is there?", Name)


def make_server(seen: Counter) -> MCPServer:
    """`seen` counts what happens inside it."""
    server, all_here = MCPServer("contract", log_level="CRITICAL"), anyio.Event()

    @server.tool(structured_output=False)
    async def echo(text: str, times: int = 1) -> str:
        return text * times

    @server.tool(structured_output=False)
    async def meet(number: int, of: int) -> str:
        seen["met"] += 1
        if seen["met"] == of:
            all_here.set()
        await all_here.wait()
        return str(number)

    @server.tool(structured_output=False)
    async def greet(who: Annotated[Name, Resolve(ask_name)], ctx: Context) -> str:
        await ctx.report_progress(1, 2, "half")
        return f"hello {who.name}"

    @server.tool(structured_output=False)
    async def hang() -> str:
        seen["hanging"] += 1
        try:
            while not seen["crash"]:
                await anyio.sleep(0.01)
        finally:
            seen["released"] += 1
        sys.exit(3)

    @server.tool(structured_output=False)
    async def grow(ctx: Context) -> str:
        server.add_tool(echo, "new")
        await (
            ctx.notify_tools_changed if ctx.protocol_version >= "2026" else ctx.session.send_tool_list_changed
        )()
        return "grown"

    return server


if __name__ == "__main__":
    make_server(Counter()).run()
