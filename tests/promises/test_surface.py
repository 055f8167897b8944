"""What the manual shows keeps working, and stored fields never change.

`REGENERATE=1 pytest tests/promises` pins what the manual has newly documented. It never removes a line.
"""

import json
import os
from pathlib import Path

from typer.testing import CliRunner

from mcpledger.cli.app import build
from tests.promises import manual, surface
from tests.support import Fault, FaultyServer

REGENERATES = bool(os.environ.get("REGENERATE"))
RESOURCE = {"uri": "note://1", "name": "note"}
COMMANDS = [
    "list",
    "tools",
    "call mcp__s__echo",
    "call mcp__s__count",
    "resources",
    "prompts",
    "get s",
    "why mcp__s__echo",
    "status",
    "log --type run-ended",
    "replay",
    "replay --explain",
    "verify",
    "verify --against verify.json",
    *(f"audit {report}" for report in ("calls", "decisions", "health", "exposure", "what-if strict.json")),
    "export -o bug.jsonl --last-failure",
    "shrink bug.jsonl -o small.jsonl",
    "diff bug.jsonl small.jsonl",
    "simulate --runs 1",
    "prune",
]


def hold_to(name, lines, is_promised):
    path, present = Path(__file__).with_name(name), set(lines)
    promised, pinned = set(filter(is_promised, present)), set(path.read_text().splitlines())
    if REGENERATES:
        pinned |= promised
        path.write_text("".join(f"{line}\n" for line in sorted(pinned)))
    assert sorted(pinned - present) == [], "these were promised, and are gone"
    assert sorted(promised - pinned) == [], "these are newly promised; pin them with REGENERATE=1"


def test_python_names():
    hold_to("python.txt", surface.python_names(), manual.shows_python_name)


def test_commands_and_flags():
    hold_to("commands.txt", surface.commands(), manual.shows_command)


def test_stored_fields():
    hold_to("stored.txt", surface.stored_fields(), lambda _field: True)


def test_json_keys(scratch):
    def keys_of(command):
        printed = CliRunner().invoke(build(), [*command.split(), "--json"], catch_exceptions=True).stdout
        Path(f"{command.split()[0]}.json").write_text(printed)
        values = [json.loads(printed)] if "\n " in printed else map(json.loads, printed.splitlines())
        objects = [item for value in values for item in (value if isinstance(value, list) else [value])]
        assert objects or command == "call mcp__s__count", command
        name = " ".join(word for word in command.split() if word.replace("-", "").isalpha() and word != "-o")
        return {f"{name}: {key}" for item in objects for key in item}

    answers = [
        Fault("resources/list", times=0, result={"resources": [RESOURCE]}),
        Fault("prompts/list", times=0, result={"prompts": [{"name": "greet"}]}),
        Fault("tools/call:count", exit=1),
    ]
    with FaultyServer(*answers, capabilities={"tools": {}, "resources": {}, "prompts": {}}) as server:
        (scratch.claude / ".claude.json").write_text(json.dumps({"mcpServers": {"s": server.entry}}))
        (scratch.project / "strict.json").write_text('{"permissions": {"deny": ["mcp__s"]}}')
        hold_to("json.txt", [key for command in COMMANDS for key in keys_of(command)], manual.shows_json_key)
