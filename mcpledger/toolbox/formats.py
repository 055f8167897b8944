"""The shapes in which model APIs take tools and results, and give calls. Blocks are MCP text or images."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import msgspec

from mcpledger.tools.values import ToolResult

Json = dict[str, Any]


class Use(NamedTuple):
    """A model's wish to call a tool."""

    id: str
    name: str
    arguments: Any  # An object, unless the model got it wrong.
    is_cut: bool = False  # The model ran out of tokens while it wrote them.


class Format(ABC):
    tools_max: ClassVar[float] = float("inf")

    @abstractmethod
    def definition(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def uses(self, message: Any) -> list[Use]:
        """The calls in an assistant's message, which is a dict or an SDK's object."""

    @abstractmethod
    def answers(self, results: list[tuple[Use, ToolResult]], news: list[Json]) -> list[Json]:
        """The messages that carry these results, and then some further blocks."""

    @abstractmethod
    def block(self, block: Json) -> Json: ...

    def message(self, role: str, blocks: list[Json]) -> Json:
        return {"role": role, "content": [self.block(block) for block in blocks]}


class Anthropic(Format):
    """The Messages API."""

    def definition(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def uses(self, message: Any) -> list[Use]:
        content = message if isinstance(message, list) else _member(message, "content")
        if content is None or _member(message, "tool_calls"):
            raise TypeError('this is no message of the Anthropic API; for OpenAI, use toolbox("openai")')
        blocks = [] if isinstance(content, str) else list(content)
        is_cut = _member(message, "stop_reason") in ("max_tokens", "model_context_window_exceeded")
        return [
            Use(
                _member(block, "id"),
                _member(block, "name"),
                _member(block, "input"),
                is_cut and at == len(blocks),
            )
            for at, block in enumerate(blocks, 1)
            if _member(block, "type") == "tool_use"
        ]

    def answers(self, results: list[tuple[Use, ToolResult]], news: list[Json]) -> list[Json]:
        content = [
            {
                "type": "tool_result",
                "tool_use_id": use.id,
                "content": [self.block(block) for block in result.content],
                "is_error": result.is_error,
            }
            for use, result in results
        ]
        return [{"role": "user", "content": [*content, *map(self.block, news)]}] if content or news else []

    def block(self, block: Json) -> Json:
        if block["type"] == "text":
            return block
        source = {"type": "base64", "media_type": block["mimeType"], "data": block["data"]}
        return {"type": "image", "source": source}


class OpenAI(Format):
    """The Chat Completions API."""

    tools_max = 128

    def definition(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def uses(self, message: Any) -> list[Use]:
        is_cut = False
        if choices := _member(message, "choices"):
            message, is_cut = _member(choices[0], "message"), _member(choices[0], "finish_reason") == "length"
        content = _member(message, "content")
        kinds = [_member(block, "type") for block in content] if isinstance(content, list) else []
        if "tool_use" in kinds or all(
            _member(message, key) is None for key in ("role", "content", "tool_calls")
        ):
            raise TypeError('this is no message of Chat Completions; for Anthropic, use toolbox("anthropic")')
        calls = [(call, _member(call, "function")) for call in _member(message, "tool_calls") or ()]
        return [
            Use(
                _member(call, "id"),
                _member(function, "name"),
                _parsed(_member(function, "arguments")),
                is_cut and at == len(calls),
            )
            for at, (call, function) in enumerate(calls, 1)
            if function is not None
        ]

    def answers(self, results: list[tuple[Use, ToolResult]], news: list[Json]) -> list[Json]:
        messages: list[Json] = []
        pictures: list[Json] = []  # A tool's message holds only text.
        for use, result in results:
            images = [block for block in result.content if block["type"] == "image"]
            lines = [result.text, "[Its images are in the next user message.]" if images else ""]
            content = "Error: " * result.is_error + "\n".join(filter(None, lines))
            messages.append({"role": "tool", "tool_call_id": use.id, "content": content})
            if images:
                pictures += [{"type": "text", "text": f"Images from the call {use.id}:"}, *images]
        return [*messages, self.message("user", pictures + news)] if pictures or news else messages

    def block(self, block: Json) -> Json:
        if block["type"] == "text":
            return block
        return {"type": "image_url", "image_url": {"url": f"data:{block['mimeType']};base64,{block['data']}"}}


FORMATS: dict[str, Format] = {"anthropic": Anthropic(), "openai": OpenAI()}


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)


def _parsed(arguments: Any) -> Any:
    try:
        return msgspec.json.decode(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return arguments
