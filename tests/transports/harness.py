"""One SDK server, made reachable over each transport in turn."""

import json
import math
import sys
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import hypercorn.trio
import trio
import trio_websocket
from starlette.responses import Response

import mcpledger
from mcpledger.actors.transports.inprocess import serve_in_memory
from tests.transports.sdk_server import make_server
from tests.transports.wires import listening, relay

TOKEN = "a-token-that-must-stay-secret"
IDE_HEADER = "x-claude-code-ide-authorization"
# Starting the SDK costs a second, so the child process only carries its pipes to this one.
PIPE_TO_PORT = """
import os, socket, sys, _thread
peer = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
def copy(read, write):
    while data := read(65536):
        write(data)
    os._exit(0)
_thread.start_new_thread(copy, (lambda size: os.read(0, size), peer.sendall))
copy(peer.recv, open(1, "wb", 0).write)
"""


class Harness:
    """`options` go to `open_host`. `cut()` breaks the connection as a crash would, with no last words."""

    def __init__(self, nursery):
        self.seen, self.options, self.tool_prefix, self.name = Counter(), {}, "mcp__s__", "s"
        self.server, self._nursery, self._connections = make_server(self.seen), nursery, set()

    def cut(self):
        for scope in self._connections:
            scope.cancel()

    @property
    def connections(self):
        return len(self._connections)

    async def over_stdio(self):
        async def serve(stream):
            async def lines():
                rest = b""
                async for chunk in stream:
                    *ended, rest = (rest + chunk).split(b"\n")
                    for line in ended:
                        yield line

            await self._converse(lines(), lambda text: stream.send_all(text.encode() + b"\n"))

        port = await self._behind_relay(await listening(self._nursery, serve))
        return {"command": sys.executable, "args": ["-I", "-S", "-c", PIPE_TO_PORT, str(port)]}

    async def over_http(self):
        return {"type": "http", "url": await self._serve_app(self.server.streamable_http_app()) + "/mcp"}

    async def over_sse(self):
        return {"type": "sse", "url": await self._serve_app(self.server.sse_app()) + "/sse"}

    async def over_sse_ide(self):
        url = await self._serve_app(self.server.sse_app(), (IDE_HEADER, TOKEN))
        return {"type": "sse-ide", "url": url + "/sse", "authToken": TOKEN, "ideName": "Editor"}

    async def over_connector(self):
        app = self.server.streamable_http_app(streamable_http_path="/v1/mcp/id-7")
        url = await self._serve_app(app, ("authorization", f"Bearer {TOKEN}"))
        servers = [{"name": "Notes", "id": "id-7", "url": "https://notes.example/mcp"}]
        self.options = {"connectors": {"proxy_url": url + "/v1/mcp/{id}", "token": TOKEN, "servers": servers}}
        self.name, self.tool_prefix = "claude.ai Notes", "mcp__claude_ai_Notes__"

    async def over_ws(self, token=None):
        async def serve(request):
            if "mcp" not in request.proposed_subprotocols:
                return await request.reject(400)
            if dict(request.headers).get(IDE_HEADER.encode()) != token:
                return await request.reject(401)
            socket = await request.accept(subprotocol="mcp")

            async def messages():
                while True:
                    yield await socket.get_message()

            await self._converse(messages(), socket.send_message)

        run = partial(trio_websocket.serve_websocket, serve, "127.0.0.1", 0, None, max_message_size=2**26)
        port = await self._behind_relay((await self._nursery.start(run)).port)
        return {"type": "ws", "url": f"ws://127.0.0.1:{port}/"}

    async def over_ws_ide(self):
        return await self.over_ws(TOKEN.encode()) | {"type": "ws-ide", "authToken": TOKEN}

    async def over_in_process(self):
        self.cut = lambda: self.seen.update(["crash"])
        return self.server

    async def over_custom(self):
        async def receive(inner):
            with self._cuttable():
                return json.loads(await inner.receive())

        @asynccontextmanager
        async def connect():
            async with serve_in_memory(self.server) as inner:
                yield SimpleNamespace(send=inner.send, receive=partial(receive, inner))

        return {"type": "custom", "connect": connect}

    async def over_sdk(self):
        """The other end of a control channel, as an agent SDK has it."""
        requests, queued = trio.open_memory_channel(math.inf)
        bridge, waiting = (
            mcpledger.Bridge(lambda line: requests.send_nowait(json.loads(json.dumps(line)))),
            {},
        )

        def respond(request_id, message):
            response = {"subtype": "success", "request_id": request_id, "response": {"mcp_response": message}}
            assert bridge.receive({"type": "control_response", "response": response})

        async def messages():
            async for line in queued:
                if line["type"] == "control_request":
                    message = line["request"]["message"]
                    if "id" in message and "method" in message:
                        waiting[message["id"]] = line["request_id"]
                    else:
                        respond(line["request_id"], {"jsonrpc": "2.0", "result": {}})
                    yield json.dumps(message)

        async def write(text):
            message = json.loads(text)
            if "method" in message:
                request = {"subtype": "mcp_message", "server_name": "app", "message": message}
                bridge.receive({"type": "control_request", "request_id": str(id(text)), "request": request})
            else:
                respond(waiting.pop(message["id"]), message)

        self._nursery.start_soon(self._converse, messages(), write)
        self.options, self.cut = {"bridge": bridge}, bridge.close
        return {"type": "sdk", "name": "app"}

    async def _converse(self, messages, write):
        gone = (trio.BrokenResourceError, trio_websocket.ConnectionClosed)

        async def answer():
            with suppress(*gone):
                while (text := await channel.receive()) is not None:
                    await write(text)

        async with serve_in_memory(self.server) as channel, trio.open_nursery() as nursery:
            nursery.start_soon(answer)
            with suppress(*gone):
                async for text in messages:
                    await channel.send(json.loads(text))
            nursery.cancel_scope.cancel()

    async def _serve_app(self, app, required=None):
        async def guarded(scope, receive, send):
            headers = {name.decode(): value.decode() for name, value in scope.get("headers", ())}
            is_refused = scope["type"] == "http" and required and required not in headers.items()
            await (Response(status_code=401) if is_refused else app)(scope, receive, send)

        config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", errorlog=None, graceful_timeout=0)
        (address,) = await self._nursery.start(hypercorn.trio.serve, guarded, config)
        return f"http://127.0.0.1:{await self._behind_relay(int(address.rpartition(':')[2]))}"

    async def _behind_relay(self, port):
        async def serve(stream):
            with self._cuttable():
                await relay(stream, port)

        return await listening(self._nursery, serve)

    @contextmanager
    def _cuttable(self):
        with trio.CancelScope() as scope:
            self._connections.add(scope)
            try:
                yield
            finally:
                self._connections.remove(scope)


@asynccontextmanager
async def connected(nursery, transport, edit=lambda entry: entry, **options):
    """Yields a host that is done connecting, and the harness."""
    harness = Harness(nursery)
    entry = await getattr(harness, f"over_{transport.replace('-', '_')}")()
    options = {"servers": {"s": edit(entry)} if entry else {}, "allow": [harness.tool_prefix + "*"]} | options
    async with mcpledger.open_host(**harness.options, **options) as host:
        assert await host.wait_ready(30) == []
        yield host, harness
