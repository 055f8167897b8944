"""Seeded JSON texts, and a reading of them that loses nothing."""

import base64
import json
import random
import sys
from decimal import Decimal
from pathlib import Path

MIRROR = {"command": sys.executable, "args": ["-I", "-S", str(Path(__file__).with_name("mirror_server.py"))]}

NUMBERS = "0 -0 -0.0 1.0 1.10 1E2 0.1 0.10000000000000001 12345678901234567.89 1e400 -1e400 1e-400 5e-324"
NUMBERS += f" 4.9e-324 9007199254740993 9007199254740993.0 18446744073709551616 -{'9' * 40} {'7' * 5_000}"
TEXTS = [
    '""',
    '"null"',
    '"é😀"',
    r'"\ud83d\ude00"',
    r'"\u0000\r\n\u001b[0m"',
    '"\u2028\x85"',
    r'"\\\"/\/:-0,"',
]
VALID = [text.encode() for text in (*NUMBERS.split(), *TEXTS, "null", "true", "false", '{"k":1,"k":1}')]
NOT_JSON = [b"NaN", b"-Infinity", rb'"a\ud83d"', rb'{"\udc00":1}', b'"caf\xe9"']
AMBIGUOUS = [b'{"k":1,"k":2}', b'{"k":true,"k":1}', b"[" * 250 + b"]" * 250]


def samples(count):
    """Yield each odd value alone, then `count` seeded mixtures, each with whether it is valid JSON."""
    yield from ((b'{"v":%b}' % atom, atom in VALID) for atom in VALID + NOT_JSON + AMBIGUOUS)
    rng = random.Random(count)

    def value(depth):
        if not depth or rng.random() < 0.3:
            digits = (
                f"{rng.randrange(10**9)}.{rng.randrange(10 ** rng.randint(1, 20))}e{rng.randint(-330, 330)}"
            )
            return rng.choice([rng.choice(VALID), digits.encode(), repr(rng.random()).encode()])
        comma = rng.choice([b",", b", "])
        if rng.random() < 0.5:
            return b"[%b]" % comma.join(value(depth - 1) for _ in range(rng.randrange(4)))
        keys = rng.sample([*TEXTS, '"_meta"', '"type"'], rng.randrange(4))
        return b"{%b}" % comma.join(b"%b:%b" % (key.encode(), value(depth - 1)) for key in keys)

    yield from ((b'{"v":%b}' % value(4), True) for _ in range(count))


def exact(data):
    """Read JSON so that two texts are equal only if every value is, down to the sign of a zero."""

    def number(text):
        return "number", Decimal(text), Decimal(text).is_signed()

    text = data if isinstance(data, str) else data.decode(errors="surrogateescape")
    return json.loads(text, parse_float=number, parse_int=number, parse_constant=lambda name: (name,))


def carrying(data):
    return {"json": base64.b64encode(data).decode()}


def replies(data):
    """Yield each request that makes the mirror return `data`, with the paths at which it must arrive."""
    block = b'{"type":"text","text":"t","_meta":%b}' % data
    result = b'{"content":[%b],"structuredContent":%b,"_meta":%b,"extra":%b}' % (block, data, data, data)
    paths = [("content", 0, "_meta"), ("structuredContent",), ("_meta",), ("extra",)]
    yield "tools/call", {"name": "result", "arguments": carrying(result)}, paths
    error = b'{"code":7,"message":"m","data":%b}' % data
    yield "tools/call", {"name": "error", "arguments": carrying(error)}, [("data",)]
    prompt = b'{"messages":[{"role":"user","content":%b}]}' % block
    yield (
        "prompts/get",
        {"name": "result", "arguments": carrying(prompt)},
        [("messages", 0, "content", "_meta")],
    )
    resource = b'{"contents":[{"uri":"a:b","text":"t","_meta":%b}]}' % data
    yield "resources/read", {"uri": "data:" + carrying(resource)["json"]}, [("contents", 0, "_meta")]


def at(value, path):
    for step in path:
        value = value[step]
    return value["v"]
