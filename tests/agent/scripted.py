"""A legacy or stateless server in memory, whose tools, resources and prompts a test writes."""

import base64
import inspect
import io
import itertools
import math
from contextlib import asynccontextmanager

import trio
from PIL import Image

import mcpledger


class Refusal(Exception):
    """A handler raises this to answer with a JSON-RPC error."""


def tool(name, description="", properties=None, **more):
    schema = {"type": "object", "properties": properties or {}}
    return {"name": name, "description": description, "inputSchema": schema} | more


def text(content):
    return {"content": [{"type": "text", "text": content}]}


def names(box):
    """The tools that the model has from the start of a request."""
    upfront = [definition for definition in box.definitions() if not definition.get("defer_loading")]
    return [definition.get("function", definition)["name"] for definition in upfront]


def image(size=(4, 4), kind="PNG", **options):
    """An MCP block with a real image."""
    Image.new("RGB", size, "teal").save(file := io.BytesIO(), kind, **options)
    return {
        "type": "image",
        "mimeType": f"image/{kind.lower()}",
        "data": base64.b64encode(file.getvalue()).decode(),
    }


def uses(*calls):
    """An assistant's message in the Anthropic format."""
    blocks = [
        {"type": "tool_use", "id": f"use-{at}", "name": name, "input": arguments}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": [{"type": "text", "text": "Let me see."}, *blocks]}


class Scripted:
    """`handlers` are by a tool's name, or by a method. Each takes the request's params."""

    def __init__(self, *tools, era="legacy", lists=None, instructions="", capabilities=None, **handlers):
        self.lists = {"tools": list(tools)} | (lists or {})
        self.era, self.instructions, self.handlers = era, instructions, handlers
        self.capabilities = {"tools": {"listChanged": True}, "prompts": {}, "resources": {"subscribe": True}}
        self.capabilities |= capabilities or {}
        self.received, self.is_down, self.delay = [], False, 0
        self._numbers, self._replies = itertools.count(1), {}
        self.entry = {"type": "custom", "connect": self._connect}

    def params_of(self, method):
        return [message.get("params", {}) for message in self.received if message.get("method") == method]

    def notify(self, method, **params):
        self._out.send_nowait({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})

    def crash(self):
        self.is_down = True
        self._out.send_nowait(None)

    def asking(self, method, params):
        """A handler that asks the host one thing, and returns the answer as its structured content."""

        async def handle(call):
            if self.era == "legacy":
                number = f"q{next(self._numbers)}"
                self._replies[number], reply = trio.open_memory_channel(1)
                await self._out.send({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
                answer = await reply.receive()
                if "error" in answer:
                    raise Refusal(answer["error"])
                return {"content": [], "structuredContent": answer["result"]}
            if "inputResponses" in call:
                return {"content": [], "structuredContent": call["inputResponses"]["q"]}
            return {
                "resultType": "input_required",
                "inputRequests": {"q": {"method": method, "params": params}},
            }

        return handle

    @asynccontextmanager
    async def _connect(self):
        await trio.sleep(self.delay)
        if self.is_down:
            raise OSError("it is down")
        self._out, inbox = trio.open_memory_channel(math.inf)
        self.receive = inbox.receive
        async with trio.open_nursery() as self._nursery:
            yield self
            self._nursery.cancel_scope.cancel()

    async def send(self, message):
        self.received.append(message)
        if "method" not in message:
            self._replies[message["id"]].send_nowait(message)
        elif "id" in message and message["method"] != "subscriptions/listen":
            self._nursery.start_soon(self._serve, message)

    async def _serve(self, request):
        try:
            outcome = {"result": await self._result(request["method"], request.get("params", {}))}
        except Refusal as refusal:
            outcome = {"error": refusal.args[0]}
        await self._out.send({"jsonrpc": "2.0", "id": request["id"]} | outcome)

    async def _result(self, method, params):
        about = {"capabilities": self.capabilities, "instructions": self.instructions}
        if method == "server/discover" and self.era == "modern":
            return about | {"supportedVersions": ["2026-07-28"]}
        if method == "initialize":
            return about | {"protocolVersion": params["protocolVersion"]}
        if method.endswith("/list"):
            key = "resourceTemplates" if "templates" in method else method.removesuffix("/list")
            return {key: self.lists.get(key, [])}
        if method in ("ping", "resources/subscribe", "resources/unsubscribe"):
            return {}
        handler = self.handlers.get(params["name"] if method == "tools/call" else method.partition("/")[2])
        if handler is None and method == "tools/call":
            return text(f"{params['name']} ran")
        if handler is None:
            raise Refusal({"code": -32601, "message": "Method not found"})
        result = handler(params)
        return await result if inspect.isawaitable(result) else result


@asynccontextmanager
async def hosted(server=None, entry=None, *, ready=True, others=None, **options):
    """A host on which `server` is named `s`, and all its tools are allowed."""
    servers = {"s": server.entry | (entry or {})} if server else {}
    servers |= {name: other.entry for name, other in (others or {}).items()}
    allowed = [f"mcp__{name}" for name in servers]
    async with mcpledger.open_host(**{"servers": servers, "allow": allowed} | options) as host:
        if ready:
            await host.wait_ready()
        yield host
