"""A Pydantic AI agent with a host's tools. Needs the extra `pydantic-ai`, and mcp-server-everything on PATH.

python examples/pydantic_ai_agent.py [MODEL]    such as openai:gpt-5; the default needs no API key
"""

import asyncio
import sys

from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

import mcpledger.aio
from mcpledger.adapters.pydantic_ai import Toolset

SERVERS = {"everything": {"command": "mcp-server-everything", "restart": True}}
ADD = "mcp__everything__get-sum"


async def main():
    model = sys.argv[1] if sys.argv[1:] else TestModel(call_tools=[ADD])
    async with mcpledger.aio.open_host(servers=SERVERS, allow=[ADD]) as host:
        agent = Agent(model, toolsets=[Toolset(host)])
        print((await agent.run("Add two numbers.")).output)


asyncio.run(main())
