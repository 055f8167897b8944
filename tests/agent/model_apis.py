"""Stand-ins for the model APIs, which refuse what the real ones are documented or reported to refuse.

Each plays a script, whose turns are lists of calls or a last text. `reply` takes a request's JSON, and
`served` puts a stand-in on loopback for a vendor's client. The rules come from:

- Anthropic's pages on preserved thinking, tool search, handling tool calls, vision and errors. That
  references stand alone in a result, and that an error holds only text, is reported by users.
- OpenAI's guide to images and its client's types. The limit of 128 tools and the rules for patterns are
  reported by users.
- Google's guides to function calling and input files, and its client's types. The limit of 512 functions
  and the rules for cycles of references, `maxItems` and the last turn are reported by users.
"""

import base64
import hashlib
import io
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from jsonschema import Draft202012Validator
from PIL import Image


class BadRequest(Exception):
    """The API answers 400."""


def require(condition, message):
    if not condition:
        raise BadRequest(message)


def objects_in(value):
    """Every object in a JSON value, at any depth."""
    if isinstance(value, dict):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(member)


def check_image(data, mime_type, kinds, side_max=None):
    try:
        picture = Image.open(io.BytesIO(base64.b64decode(data.replace("-", "+").replace("_", "/"))))
        picture.load()
    except (OSError, ValueError):
        raise BadRequest("Could not process image") from None
    require(picture.format in kinds, f"Unsupported image type {picture.format}")
    require(mime_type == f"image/{picture.format.lower()}", "The image does not match its media type")
    require(
        max(picture.size) <= (side_max or max(picture.size)), f"Image dimensions exceed {side_max} pixels"
    )
    return picture


def check_tools(tools, name_pattern="[a-zA-Z0-9_-]{1,64}"):
    """`tools` are pairs of a name and a schema."""
    require(len(dict(tools)) == len(tools), "Tool names must be unique")
    for name, schema in tools:
        require(re.fullmatch(name_pattern, name), f"Invalid tool name {name}")
        require(
            Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema), "Invalid JSON schema"
        )
        require(schema.get("type") == "object", "The schema must be an object")
        require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, "No combinator may be at the top level")


class ModelApi:
    """A scripted model. A turn may be a function of the request. `requests` are those that were accepted."""

    bytes_max = 50_000_000

    def __init__(self, *turns):
        self.turns, self.requests = list(turns), []

    def reply(self, request):
        request = json.loads(body := json.dumps(request, allow_nan=False))
        require(len(body) <= self.bytes_max, "The request is too large")
        require(not re.search("[\ud800-\udfff]", json.dumps(request, ensure_ascii=False)), "Invalid JSON")
        callable_tools = self.check(request)
        self.requests.append(request)
        turn = self.turns.pop(0) if self.turns else "Done."
        turn = turn(request) if callable(turn) else turn
        calls = [] if isinstance(turn, str) else turn
        for name, _ in calls:
            require(name in callable_tools, f"The model cannot call {name}, whose definition it has not seen")
        numbered = [(f"call_{len(self.requests)}_{at}", *call) for at, call in enumerate(calls)]
        return self.write(request, numbered, "" if calls else turn)


class Messages(ModelApi):
    """Anthropic's API with a model that thinks. With `is_gateway`, one that lacks deferred loading."""

    bytes_max = 32_000_000

    def __init__(self, *turns, is_gateway=False):
        super().__init__(*turns)
        self.is_gateway = is_gateway

    def check(self, request):
        tools, messages = request.get("tools", []), request["messages"]
        check_tools([(tool["name"], tool["input_schema"]) for tool in tools])
        for name in (name for tool in tools for name in tool["input_schema"].get("properties", ())):
            require(re.fullmatch("[a-zA-Z0-9_.-]{1,64}", name), "Property keys should match the pattern")
        deferred = {tool["name"] for tool in tools if "defer_loading" in tool}
        references = self._references(messages)
        require(not (self.is_gateway and (deferred or references)), "Extra inputs are not permitted")
        require(len(deferred) < max(len(tools), 1), "All tools cannot be deferred")
        require(len(deferred) <= 10_000, "Too many deferred tools")
        require(references <= {tool["name"] for tool in tools}, "Tool reference not found in available tools")
        images = [block["source"] for block in objects_in(messages) if block.get("type") == "image"]
        require(len(images) <= 100, "Too many images")
        for source in images:
            require(len(source["data"]) <= 5_000_000, "The image exceeds 5 MB")
            side_max = 2_000 if len(images) > 20 else 8_000
            check_image(source["data"], source["media_type"], ("PNG", "JPEG", "GIF", "WEBP"), side_max)
        awaited, only_results = [], False
        for at, message in enumerate(messages):
            blocks = message["content"]
            blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
            require(blocks, "Messages must have content")
            answered = [block.get("tool_use_id") for block in blocks if block["type"] == "tool_result"]
            leading = [block.get("tool_use_id") for block in blocks[: len(awaited)]]
            require(answered == leading == awaited, "tool_use ids were found without tool_result blocks")
            require(not only_results or len(blocks) == len(awaited), "A server tool has no result")
            for block in blocks:
                self._check_block(block)
                if block["type"] == "thinking":
                    is_bound = block["signature"] == self._signature(request, messages[:at])
                    require(is_bound, "The block is bound to a different conversation")
            awaited = [block["id"] for block in blocks if block["type"] == "tool_use"]
            only_results = any(block["type"] == "server_tool_use" for block in blocks)
        require(messages[-1]["role"] == "user", "The conversation must end with a user message")
        return {tool["name"] for tool in tools} - (deferred - references)

    def _check_block(self, block):
        require(
            block["type"] != "text" or block["text"].strip(), "Text blocks must hold more than whitespace"
        )
        if block["type"] == "tool_result":
            kinds = {inner["type"] for inner in block["content"]}
            require(
                not block.get("is_error") or kinds == {"text"}, "All content must be text if is_error is true"
            )
            require(
                "tool_reference" not in kinds or len(kinds) == 1,
                "References cannot be mixed with other content",
            )
            for inner in block["content"]:
                self._check_block(inner)

    def _references(self, messages):
        return {block["tool_name"] for block in objects_in(messages) if block.get("type") == "tool_reference"}

    def _signature(self, request, before):
        """A deferred tool counts once a message refers to it."""
        called = {block["name"] for block in objects_in(before) if block.get("type") == "tool_use"}
        seen = self._references(before) | called
        tools = [
            tool for tool in request.get("tools", []) if not tool.get("defer_loading") or tool["name"] in seen
        ]
        prefix = json.dumps([request.get("system"), tools, before], sort_keys=True)
        return hashlib.sha256(prefix.encode()).hexdigest()

    def write(self, request, calls, text):
        thinking = {
            "type": "thinking",
            "thinking": "",
            "signature": self._signature(request, request["messages"]),
        }
        blocks = [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request.get("model"),
            "content": [thinking, *(blocks or [{"type": "text", "text": text}])],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 1, "output_tokens": 1},
        }


def check_openai(functions, image_urls):
    check_tools([(function["name"], function["parameters"]) for function in functions])
    for schema in objects_in([function["parameters"] for function in functions]):
        require(schema.get("type") != "array" or "items" in schema, "Array schema missing items")
        for pattern in (schema.get("pattern"), *schema.get("patternProperties", ())):
            is_refused = isinstance(pattern, str) and re.search(r"\(\?<?[=!]|\\[pP]\{|\\[1-9]", pattern)
            require(not is_refused, "Invalid JSON schema: this regex is not supported")
    require(len(image_urls) <= 500, "Too many images")
    for url in image_urls:
        mime_type, data = url.removeprefix("data:").split(";base64,")
        picture = check_image(data, mime_type, ("PNG", "JPEG", "GIF", "WEBP"))
        require(not (picture.format == "GIF" and picture.is_animated), "Animated GIFs are not supported")
    return {function["name"] for function in functions}


class ChatCompletions(ModelApi):
    """OpenAI's older API."""

    def check(self, request):
        require(len(request["tools"]) <= 128, "Invalid 'tools': array too long")
        awaited = []
        for message in request["messages"]:
            if message["role"] == "tool":
                require(awaited and message["tool_call_id"] == awaited.pop(0), "No such tool call")
                require(isinstance(message["content"], str), "Images are only allowed from the user")
            else:
                require(not awaited, "Each tool call must be followed by a tool message")
                awaited = [call["id"] for call in message.get("tool_calls") or ()]
        require(not awaited, "Each tool call must be followed by a tool message")
        urls = [part["image_url"]["url"] for part in objects_in(request["messages"]) if "image_url" in part]
        return check_openai([tool["function"] for tool in request["tools"]], urls)

    def write(self, request, calls, text):
        listed = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for id, name, given in calls
        ]
        message = {"role": "assistant", "content": text or None, "tool_calls": listed or None}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        return {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


class Responses(ModelApi):
    """OpenAI's newer API, given the whole conversation each time."""

    def check(self, request):
        items = request["input"]
        for tool in request["tools"]:
            require(tool.get("strict") is False, "A strict schema must require every property")
        calls, outputs = (
            sorted(item["call_id"] for item in items if item.get("type") == kind)
            for kind in ("function_call", "function_call_output")
        )
        require(calls == outputs, "No tool output found for function call")
        for item in items:
            parts = item.get("output") or item.get("content")
            allowed = {"output_text"} if item.get("role") == "assistant" else {"input_text", "input_image"}
            require(
                not isinstance(parts, list) or {part["type"] for part in parts} <= allowed, "Invalid value"
            )
        return check_openai(
            request["tools"], [part["image_url"] for part in objects_in(items) if "image_url" in part]
        )

    def write(self, request, calls, text):
        output = [
            {
                "type": "function_call",
                "call_id": id,
                "name": name,
                "arguments": json.dumps(given),
                "status": "completed",
            }
            for id, name, given in calls
        ]
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = output or [{"type": "message", "id": "m", "role": "assistant", "content": content}]
        reasoning = {"type": "reasoning", "id": f"rs_{len(self.requests)}", "summary": []}
        return {"id": "resp_1", "object": "response", "status": "completed", "output": [reasoning, *output]}


def member(value, name, default=None):
    """Google's JSON takes a field's name in snake case or in camel case."""
    return value.get(name, value.get(re.sub("_(.)", lambda found: found[1].upper(), name), default))


class GenerateContent(ModelApi):
    """Gemini's API, with a Gemini 3 model."""

    bytes_max = 20_000_000

    def check(self, request):
        functions = [
            function for tool in request["tools"] for function in member(tool, "function_declarations")
        ]
        require(len(functions) <= 512, "At most 512 function declarations can be specified")
        tools = [(function["name"], member(function, "parameters_json_schema")) for function in functions]
        check_tools(tools, "[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}")
        for _, schema in tools:
            for start in (schema, *schema.get("$defs", {}).values()):
                self._check_cycles(start, schema, [])
        require(sum(part.get("maxItems", 0) for part in objects_in(functions)) <= 960, "Invalid argument")
        require(
            all(content["role"] == "user" for content in request["contents"][-1:]),
            "Requests ending with a model turn are not supported",
        )
        awaited = []
        for content in request["contents"]:
            require(content["role"] in ("user", "model") and content["parts"], "Invalid content")
            responses = [found for part in content["parts"] if (found := member(part, "function_response"))]
            answered = [(response.get("id"), response["name"]) for response in responses]
            require(answered == awaited, "The function responses must match the function calls")
            require(
                not awaited or len(content["parts"]) == len(awaited), "Only function responses may follow"
            )
            require(all(isinstance(response["response"], dict) for response in responses), "Invalid response")
            calls = [part for part in content["parts"] if member(part, "function_call")]
            require(not calls or member(calls[0], "thought_signature"), "A thought signature is missing")
            awaited = [
                (call["id"], call["name"]) for call in (member(part, "function_call") for part in calls)
            ]
        for part in objects_in(request["contents"]):
            if blob := member(part, "inline_data"):
                check_image(blob["data"], member(blob, "mime_type"), ("PNG", "JPEG", "WEBP"))
        return set(dict(tools))

    def _check_cycles(self, schema, root, followed):
        if reference := schema.get("$ref"):
            require(reference not in followed, "A ref loop of required fields was found")
            target = root
            for step in reference.split("/")[1:]:
                target = target[step]
            self._check_cycles(target, root, [*followed, reference])
        required = [
            child
            for name, child in schema.get("properties", {}).items()
            if name in schema.get("required", ())
        ]
        others = [schema.get("additionalProperties"), schema.get("minItems") and schema["items"]]
        for child in (
            *required,
            *others,
            *schema.get("anyOf", ()),
            *schema.get("oneOf", ()),
            *schema.get("allOf", ()),
        ):
            if isinstance(child, dict):
                self._check_cycles(child, root, followed)

    def write(self, request, calls, text):
        parts = [{"functionCall": {"id": id, "name": name, "args": given}} for id, name, given in calls]
        parts = parts or [{"text": text}]
        parts[0]["thoughtSignature"] = "c2lnbmVk"
        return {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]}


@contextmanager
def served(api):
    """Serves a stand-in on loopback, and yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                status, reply = (
                    200,
                    api.reply(json.loads(self.rfile.read(int(self.headers["content-length"])))),
                )
            except BadRequest as error:
                status, reply = (
                    400,
                    {"error": {"type": "invalid_request_error", "code": 400, "message": str(error)}},
                )
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
