"""An OpenAI Agents SDK agent with a host's tools.

Needs the extra `openai-agents`, and mcp-server-everything on PATH.

python examples/openai_agents_agent.py [MODEL]    such as gpt-5; the default needs no API key
"""

import asyncio
import sys

from agents import Agent, RunConfig, Runner
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import mcpledger.aio
from mcpledger.adapters.openai_agents import Server

SERVERS = {"everything": {"command": "mcp-server-everything", "restart": True}}
ADD = "mcp__everything__get-sum"


def scripted_model():
    report = ModelStep.respond(lambda request: [assistant_message(request.input[-1]["output"][0]["text"])])
    return ScriptedModel([[function_call(ADD, {"a": 2, "b": 3}, call_id="call_1")], report])


async def main():
    model = sys.argv[1] if sys.argv[1:] else scripted_model()
    async with mcpledger.aio.open_host(servers=SERVERS, allow=[ADD]) as host:
        server = Server(host)
        agent = Agent(
            "adder", model=model, instructions=server.instructions("Be brief."), mcp_servers=[server]
        )
        result = await Runner.run(agent, "Add 2 and 3.", run_config=RunConfig(tracing_disabled=True))
        print(result.final_output)


asyncio.run(main())
