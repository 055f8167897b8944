"""A real agent of each framework, on that framework's test model, behind one interface."""

import itertools
from dataclasses import dataclass

import agents
import pydantic_ai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic_ai.models.function import FunctionModel

from mcpledger.adapters import langchain, openai_agents
from mcpledger.adapters.pydantic_ai import Toolset

agents.set_tracing_disabled(True)
OWN_PROMPT = "Be brief."


@dataclass
class Seen:
    """What one request showed the model."""

    tools: dict
    system: str
    result: str  # The text of the last call's result.
    images: list  # In base64.


class ScriptedAgent:
    """An agent whose model makes one call a turn. A function in the script runs between two turns.

    Pydantic AI's calls all have the same id, as with some APIs.
    """

    def __init__(self, host, **options):
        self.structured = []  # The structured results that the program was given.
        self.build(host, options)

    async def run(self, *script):
        self._script, self.seen = iter(script), []
        await self.start()
        return self.seen

    def run_blocking(self, *script):
        self._script, self.seen = iter(script), []
        self.start_blocking()
        return self.seen

    def next_call(self, seen):
        self.seen.append(seen)
        for step in self._script:
            if not callable(step):
                return step
            step()
        return None


class PydanticAI(ScriptedAgent):
    def build(self, host, options):
        toolsets = [Toolset(host, **options)]
        self.agent = pydantic_ai.Agent(
            FunctionModel(self.reply), instructions=OWN_PROMPT, toolsets=toolsets, retries=3
        )

    async def reply(self, messages, info):
        tools = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
        seen = Seen(tools, info.instructions, "", [])
        for part in messages[-1].parts:
            assert part.part_kind != "retry-prompt"
            if part.part_kind == "tool-return":
                seen.result, seen.images = part.model_response_str(), [file.base64 for file in part.files]
                self.structured += [part.metadata["structured_content"]] if part.metadata else []
        call = self.next_call(seen)
        part = pydantic_ai.ToolCallPart(*call, "call_0") if call else pydantic_ai.TextPart("Done.")
        return pydantic_ai.ModelResponse([part])

    def start(self):
        return self.agent.run("Go.", deps="ada")

    def start_blocking(self):
        self.agent.run_sync("Go.", deps="ada")

    @staticmethod
    def user_of(context):
        return context.deps


class OpenAIAgents(ScriptedAgent):
    def build(self, host, options):
        server = openai_agents.Server(host, custom_data_extractor=self.keep, **options)
        model, self._ids = ScriptedModel([ModelStep.respond(self.reply)] * 50), itertools.count()
        self.agent = agents.Agent(
            "test", model=model, instructions=server.instructions(OWN_PROMPT), mcp_servers=[server]
        )

    def keep(self, call):
        self.structured += [dict(call.structured_content)] if call.structured_content else []

    def reply(self, request):
        output = request.input[-1].get("output", [])
        seen = Seen(
            {tool.name: tool.params_json_schema for tool in request.tools},
            request.system_instructions,
            "\n".join(part["text"] for part in output if "text" in part),
            [part["image_url"].partition(",")[2] for part in output if "image_url" in part],
        )
        call = self.next_call(seen)
        return [
            function_call(*call, call_id=f"call_{next(self._ids)}") if call else assistant_message("Done.")
        ]

    def start(self):
        return agents.Runner.run(self.agent, "Go.", context="ada", max_turns=50)

    def start_blocking(self):
        agents.Runner.run_sync(self.agent, "Go.", context="ada", max_turns=50)

    @staticmethod
    def user_of(context):
        return context.context


class FakeChatModel(GenericFakeChatModel):
    """LangChain's fake model, which can also be given tools."""

    def bind_tools(self, tools, **_options):
        return self.bind(tools=[convert_to_openai_tool(tool)["function"] for tool in tools])


class LangChain(ScriptedAgent):
    CONFIG = {"configurable": {"user": "ada"}}

    def build(self, host, options):
        reply, ids = self.reply, itertools.count()

        class Model(FakeChatModel):
            def _generate(self, messages, stop=None, run_manager=None, tools=()):
                self.messages = iter([reply(messages, tools, f"call_{next(ids)}")])
                return super()._generate(messages)

        middleware = [ToolRetryMiddleware(initial_delay=0), langchain.Middleware(host, **options)]
        self.agent = create_agent(Model(messages=iter(())), system_prompt=OWN_PROMPT, middleware=middleware)

    def reply(self, messages, tools, call_id):
        last = messages[-1]
        images = [block["base64"] for block in last.content_blocks if block["type"] == "image"]
        self.structured += [last.artifact["structured_content"]] if getattr(last, "artifact", None) else []
        schemas = {tool["name"]: tool["parameters"] for tool in tools}
        call = self.next_call(Seen(schemas, messages[0].text, last.text, images))
        return AIMessage(
            "Done.", tool_calls=[{"name": call[0], "args": call[1], "id": call_id}] if call else []
        )

    def start(self):
        return self.agent.ainvoke({"messages": "Go."}, self.CONFIG)

    def start_blocking(self):
        self.agent.invoke({"messages": "Go."}, self.CONFIG)

    @staticmethod
    def user_of(config):
        return config["configurable"]["user"]
