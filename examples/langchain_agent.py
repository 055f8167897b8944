"""A LangChain agent with a blocking host's tools.

Needs the extra `langchain`, and mcp-server-everything on PATH.

python examples/langchain_agent.py [MODEL]    such as openai:gpt-5; the default needs no API key
"""

import sys

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import mcpledger.sync
from mcpledger.adapters.langchain import tools

SERVERS = {"everything": {"command": "mcp-server-everything", "restart": True}}
ADD = "mcp__everything__get-sum"
SCRIPT = [AIMessage("", tool_calls=[{"name": ADD, "args": {"a": 2, "b": 3}, "id": "call_1"}]), "Done."]


class ScriptedModel(GenericFakeChatModel):
    """Replies from a list, whatever tools it is given."""

    def bind_tools(self, tools, **options):
        return self


model = sys.argv[1] if sys.argv[1:] else ScriptedModel(messages=iter(SCRIPT))
with mcpledger.sync.open_host(servers=SERVERS, allow=[ADD]) as host:
    agent = create_agent(model, tools(host))
    for message in agent.invoke({"messages": "Add 2 and 3."})["messages"]:
        print(f"{message.type}: {message.text or message.tool_calls}")
