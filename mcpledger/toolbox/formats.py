"""The shapes in which model APIs take tools and results, and give calls. Blocks are MCP text or images."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from mcpledger.tools.values import ToolResult, text_block

Json = dict[str, Any]
FormatName = Literal["anthropic", "openai", "openai-responses", "gemini"]


class ToolUse(NamedTuple):
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: Any  # An object or its JSON, unless the model got it wrong.
    is_cut: bool = False  # The reply ended while the model was writing the arguments.


Results = list[tuple[ToolUse, ToolResult]]


class Format(ABC):
    """One model API: its limits, and how its requests and replies are written."""

    name: ClassVar[FormatName]
    title: ClassVar[str]
    tools_max: ClassVar[float] = math.inf
    schema_depth_max: ClassVar[int] = 64
    takes_images_in_errors: ClassVar[bool] = True
    has_fixed_tools: ClassVar[bool] = False  # Changing `tools` fails the rest of a conversation.
    # A request repeats the whole conversation. These leave room in it for text and the user's own images.
    images_max: ClassVar[int] = 450
    image_chars_max: ClassVar[int] = 40_000_000  # In base64.

    @abstractmethod
    def definition(self, name: str, description: str, schema: Json) -> Json: ...

    def tools(self, definitions: list[Json]) -> list[Json]:
        """The `tools` of a request."""
        return definitions

    def uses(self, reply: Any) -> list[ToolUse]:
        """The calls in a reply or an assistant's message, which is a dict or an SDK's object."""
        candidates = _formats_of(reply)
        if self.name not in candidates:
            other = f'use toolbox("{candidates[0]}")' if candidates else "pass the client's whole reply"
            raise TypeError(f"this is not a message of {self.title}. To fix: {other}")
        return self._uses(reply)

    @abstractmethod
    def _uses(self, reply: Any) -> list[ToolUse]: ...

    def takes_only_results(self, reply: Any) -> bool:
        """Whether the answer to this reply must hold nothing but the results of its calls."""
        return False

    def complaint(self, reply: Any) -> str:
        """What to tell a model whose call the API dropped from the reply."""
        return ""

    @abstractmethod
    def answers(self, results: Results, news: list[Json]) -> list[Json]:
        """The messages that carry these results, and then some further blocks."""

    @abstractmethod
    def block(self, block: Json) -> Json: ...

    def message(self, role: str, blocks: list[Json]) -> Json:
        return {"role": role, "content": [self.block(block) for block in blocks]}


class Anthropic(Format):
    """The Messages API. A request holds 100 images and 32 MB, or less on some cloud platforms."""

    name, title = "anthropic", "Anthropic's Messages API"
    takes_images_in_errors, has_fixed_tools = False, True
    images_max, image_chars_max = 90, 16_000_000

    def definition(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def _uses(self, reply: Any) -> list[ToolUse]:
        blocks = _items(reply, "content")
        is_cut = _get(reply, "stop_reason") not in (None, "tool_use", "end_turn", "pause_turn")
        return [
            ToolUse(
                _get(block, "id"), _get(block, "name"), _get(block, "input"), is_cut and at == len(blocks)
            )
            for at, block in enumerate(blocks, 1)
            if _get(block, "type") == "tool_use"
        ]

    def takes_only_results(self, reply: Any) -> bool:
        """So it is while a tool that Anthropic runs, such as web search, has yet to give its result."""
        blocks = _items(reply, "content")
        started = {_get(b, "id") for b in blocks if _get(b, "type") in ("server_tool_use", "mcp_tool_use")}
        return bool(started - {_get(block, "tool_use_id") for block in blocks})

    def answers(self, results: Results, news: list[Json]) -> list[Json]:
        content, moved = [], []
        for use, result in results:
            blocks = result.content
            if result.is_error and _images(blocks):
                blocks = [text_block(_joined(result.text, "[Its images follow the results.]"))]
                moved += _labelled_images(use, result)
            inner = [self.block(block) for block in blocks]
            content.append(
                {"type": "tool_result", "tool_use_id": use.id, "content": inner, "is_error": result.is_error}
            )
        content += map(self.block, moved + news)
        return [{"role": "user", "content": content}] if content else []

    def block(self, block: Json) -> Json:
        if block["type"] != "image":
            return block
        source = {"type": "base64", "media_type": block["mimeType"], "data": block["data"]}
        return {"type": "image", "source": source}


class ChatCompletions(Format):
    """OpenAI's Chat Completions API. A request holds 500 images and 50 MB."""

    name, title = "openai", "Chat Completions"
    tools_max = 128

    def definition(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def _uses(self, reply: Any) -> list[ToolUse]:
        choice = next(iter(_get(reply, "choices") or ()), None)
        is_cut = _get(choice, "finish_reason") in ("length", "content_filter")
        calls = _get(_get(choice, "message") or reply, "tool_calls") or ()
        return [
            ToolUse(
                _get(call, "id"),
                _get(function, "name"),
                _get(function, "arguments"),
                is_cut and at == len(calls),
            )
            for at, call in enumerate(calls, 1)
            if (function := _get(call, "function")) is not None
        ]

    def answers(self, results: Results, news: list[Json]) -> list[Json]:
        messages, moved = [], []  # A tool's message holds only text.
        for use, result in results:
            images = _labelled_images(use, result)
            text = _joined(result.text, "[Its images are in the next user message.]" * bool(images))
            content = "Error: " * result.is_error + text
            messages.append({"role": "tool", "tool_call_id": use.id, "content": content})
            moved += images
        return [*messages, self.message("user", moved + news)] if moved or news else messages

    def block(self, block: Json) -> Json:
        if block["type"] == "text":
            return block
        return {"type": "image_url", "image_url": {"url": _data_url(block)}}


class Responses(Format):
    """OpenAI's Responses API. A request holds 500 images and 50 MB."""

    name, title = "openai-responses", "the Responses API"

    def definition(self, name: str, description: str, schema: Json) -> Json:
        # Left to its default, `strict` makes every optional argument required.
        about = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", **about, "strict": False}

    def _uses(self, reply: Any) -> list[ToolUse]:
        items = [reply] if _get(reply, "type") == "function_call" else _items(reply, "output")
        is_cut = _get(reply, "status") not in (None, "completed")
        return [
            ToolUse(
                _get(item, "call_id"),
                _get(item, "name"),
                _get(item, "arguments"),
                _get(item, "status") != "completed" if _get(item, "status") else is_cut and at == len(items),
            )
            for at, item in enumerate(items, 1)
            if _get(item, "type") == "function_call"
        ]

    def answers(self, results: Results, news: list[Json]) -> list[Json]:
        items = []
        for use, result in results:
            output: str | list[Json] = "Error: " * result.is_error + result.text
            if _images(result.content):
                output = [
                    self.block(block) for block in [text_block("Error:")] * result.is_error + result.content
                ]
            items.append({"type": "function_call_output", "call_id": use.id, "output": output})
        return [*items, self.message("user", news)] if news else items

    def block(self, block: Json) -> Json:
        if block["type"] == "text":
            return {"type": "input_text", "text": block["text"]}
        return {"type": "input_image", "image_url": _data_url(block), "detail": "auto"}

    def message(self, role: str, blocks: list[Json]) -> Json:
        if role == "assistant":  # The API refuses `input_text` from the assistant.
            return {"role": role, "content": _text(blocks)}
        return super().message(role, blocks)


class Gemini(Format):
    """Gemini's generateContent, for Gemini 3 and later. A request holds 20 MB."""

    name, title = "gemini", "Gemini's generateContent"
    tools_max, schema_depth_max = 512, 32
    image_chars_max = 16_000_000

    def definition(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "parameters_json_schema": schema}

    def tools(self, definitions: list[Json]) -> list[Json]:
        return [{"function_declarations": definitions}] if definitions else []

    def _uses(self, reply: Any) -> list[ToolUse]:
        candidate = _candidate(reply)
        parts = _items(_get(candidate, "content") or candidate, "parts")
        is_cut = _get(candidate, "finish_reason", "finishReason") == "MAX_TOKENS"
        return [
            ToolUse(
                _get(call, "id") or "", _get(call, "name"), _get(call, "args"), is_cut and at == len(parts)
            )
            for at, part in enumerate(parts, 1)
            if (call := _get(part, "function_call", "functionCall")) is not None
        ]

    def complaint(self, reply: Any) -> str:
        reason = _get(_candidate(reply), "finish_reason", "finishReason")
        is_dropped = reason in ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL")
        return "Your last function call was not valid, and was not run. Check its definition." * is_dropped

    def answers(self, results: Results, news: list[Json]) -> list[Json]:
        """Gemini wants one part for each call and no other, so the news goes inside the last."""
        parts = []
        for at, (use, result) in enumerate(results, 1):
            more = news if at == len(results) else []
            text = "\n\n".join(filter(None, (result.text or "(see the image)", _text(more))))
            response: Json = {"name": use.name, "response": {"error" if result.is_error else "output": text}}
            if use.id:
                response["id"] = use.id
            if images := _images(result.content + more):
                response["parts"] = [self.block(image) for image in images]
            parts.append({"function_response": response})
        if parts:
            return [{"role": "user", "parts": parts}]
        return [self.message("user", news)] if news else []

    def block(self, block: Json) -> Json:
        if block["type"] == "text":
            return {"text": block["text"]}
        return {"inline_data": {"mime_type": block["mimeType"], "data": block["data"]}}

    def message(self, role: str, blocks: list[Json]) -> Json:
        return {"role": "model" if role == "assistant" else role, "parts": [self.block(b) for b in blocks]}


FORMATS: dict[str, Format] = {
    form.name: form for form in (Anthropic(), ChatCompletions(), Responses(), Gemini())
}


def _formats_of(reply: Any) -> tuple[FormatName, ...]:
    """The APIs that could have sent this. Another API's calls must not pass for the end of a turn."""
    if choices := _get(reply, "choices"):
        return ("openai",) if _get(choices[0], "message") else ()
    if calls := _get(reply, "tool_calls"):
        return ("openai",) if all(_get(call, "function", "custom") for call in calls) else ()
    if isinstance(_get(reply, "output"), list):
        return ("openai-responses",)
    is_gemini = _get(reply, "candidates", "prompt_feedback", "promptFeedback", "parts") is not None
    if is_gemini or _get(_get(reply, "content") or reply, "role") == "model":
        return ("gemini",)
    items = _items(reply, "content")
    kinds = {_get(item, "type") for item in items}
    if _get(reply, "stop_reason") or kinds & {"tool_use", "thinking", "redacted_thinking"}:
        return ("anthropic",)
    if {*kinds, _get(reply, "type")} & {"function_call", "reasoning", "output_text"} or "message" in kinds:
        return ("openai-responses",)
    if None in kinds:
        is_parts = all(_get(item, "text", "function_call", "functionCall") is not None for item in items)
        return ("gemini",) if is_parts else ()
    is_message = isinstance(reply, list) or _get(reply, "role", "content") is not None
    has_other_calls = _get(reply, "function_call") or kinds & {"tool_call", "tool-call"}
    return ("anthropic", "openai", "openai-responses") if is_message and not has_other_calls else ()


def _get(value: Any, *names: str) -> Any:
    """The first of these members that a dict or an object has."""
    members = (value.get(name) if isinstance(value, dict) else getattr(value, name, None) for name in names)
    return next((member for member in members if member is not None), None)


def _items(value: Any, name: str) -> list[Any]:
    """The list under that name, or the value itself if it is a list."""
    items = value if isinstance(value, list) else _get(value, name)
    return list(items) if isinstance(items, list | tuple) else []


def _candidate(reply: Any) -> Any:
    return next(iter(_get(reply, "candidates") or ()), reply)


def _images(blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] == "image"]


def _labelled_images(use: ToolUse, result: ToolResult) -> list[Json]:
    images = _images(result.content)
    return [text_block(f"Images from the call {use.id}:"), *images] if images else []


def _text(blocks: list[Json]) -> str:
    return ToolResult({"content": blocks}).text


def _joined(*lines: str) -> str:
    return "\n".join(filter(None, lines))


def _data_url(image: Json) -> str:
    return f"data:{image['mimeType']};base64,{image['data']}"
