"""A compressed answer is inflated a little at a time, so the limit on a message still bounds memory."""

import gzip
import json
import random
import tracemalloc

import pytest

import mcpledger
from tests.transports.wires import QUICK, answer_to, listening, read_request


async def test_a_long_compressed_answer_is_given_up_in_bounded_memory(nursery):
    noise = random.Random(0).randbytes(1_000)
    packed = gzip.compress(b"".join(noise + bytes(100_000) for _ in range(1_000)), 1)
    packed += bytes(2_000_000 - len(packed))

    async def serve(stream):
        while True:
            request = json.loads((await read_request(stream))[2] or "{}")
            body, more = json.dumps(answer_to(request)).encode() if "id" in request else b"", b""
            if request.get("method") == "tools/call":
                body, more = packed, b"content-encoding: gzip\r\n"
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n%bcontent-length: %d\r\n\r\n"
            await stream.send_all(head % (more, len(body)) + body)

    entry = {"type": "http", "url": f"http://127.0.0.1:{await listening(nursery, serve)}/"}
    limits = QUICK | {"message_bytes_max": 8_000_000}
    async with mcpledger.open_host(servers={"s": entry}, allow=["mcp__s"], limits=limits) as host:
        await host.wait_ready()
        tracemalloc.start()
        try:
            with pytest.raises(mcpledger.ServerError, match="over the limit"):
                await host.call("mcp__s__t")
            assert tracemalloc.get_traced_memory()[1] < 22_000_000
        finally:
            tracemalloc.stop()
