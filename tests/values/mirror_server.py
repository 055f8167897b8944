"""A stdio server that never re-encodes what a test gives it, so any change to a value is the host's.

`seen` returns the request's own line. The other requests carry JSON text to answer with, in base64.
"""

import base64
import json
import sys

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("seen", "result", "error", "ask")]
LISTS = {
    "tools/list": {"tools": TOOLS},
    "prompts/list": {"prompts": [{"name": "result"}]},
    "resources/list": {"resources": []},
}


def write(request_id, key, body):
    sys.stdout.buffer.write(
        b'{"jsonrpc":"2.0","id":%b,"%b":%b}\n' % (json.dumps(request_id).encode(), key, body)
    )
    sys.stdout.buffer.flush()


def text(line):
    return json.dumps({"content": [{"type": "text", "text": line.decode()}]}).encode()


for line in sys.stdin.buffer:
    message = json.loads(line, parse_int=lambda digits: int(digits[:18]))
    method, params = message.get("method"), message.get("params", {})
    if "id" not in message:
        continue
    if method is None:  # The answer to `ask`, whose id is the call's.
        write(int(message["id"]), b"result", text(line))
    elif method == "initialize":
        offers = {"tools": {}, "prompts": {}, "resources": {}}
        hello = {"protocolVersion": "2025-11-25", "capabilities": offers, "serverInfo": {"name": "mirror"}}
        write(message["id"], b"result", json.dumps(hello).encode())
    elif method in LISTS:
        write(message["id"], b"result", json.dumps(LISTS[method]).encode())
    elif method == "resources/read":
        write(message["id"], b"result", base64.b64decode(params["uri"].removeprefix("data:")))
    elif params.get("name") == "seen":
        write(message["id"], b"result", text(line))
    elif params.get("name") == "ask":
        question = base64.b64decode(params["arguments"]["json"])
        write(str(message["id"]), b'method":"elicitation/create","params', question)
    elif "name" in params:
        write(message["id"], params["name"].encode(), base64.b64decode(params["arguments"]["json"]))
    else:
        write(message["id"], b"error", b'{"code":-32601,"message":"Method not found"}')
