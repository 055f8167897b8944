"""A project in which the examples of `--help` have what they name."""

import json
from contextlib import contextmanager

import typer

from mcpledger.cli.app import build
from tests.support import Fault, FaultyServer

_OFFERS = {
    "tools/list": {
        "tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("query", "drop")]
    },
    "tools/call:query": {"content": [{"type": "text", "text": "1"}]},
    "resources/list": {"resources": [{"uri": "file:///guide.md", "name": "guide"}]},
    "resources/read": {"contents": [{"uri": "file:///guide.md", "text": "A guide"}]},
    "prompts/list": {"prompts": [{"name": "review", "arguments": [{"name": "number"}, {"name": "tone"}]}]},
    "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "Review"}}]},
}


def every_command(command=None, path=()):
    command = command or typer.main.get_command(build())
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from every_command(inner, (*path, name))


@contextmanager
def used_project(scratch, command):
    """`db` is the project's, and has crashed once. `docs` and `github` are the user's."""
    answers = [Fault(method, times=0, result=result) for method, result in _OFFERS.items()]
    offers = {"tools": {}, "resources": {}, "prompts": {}}
    with FaultyServer(*answers, Fault("tools/call:drop", exit=3), capabilities=offers) as server:
        (scratch.project / ".mcp.json").write_text(json.dumps({"mcpServers": {"db": server.entry}}))
        servers = {"docs": server.entry, "github": server.entry}
        (scratch.claude / ".claude.json").write_text(json.dumps({"mcpServers": servers}))
        command("approve", "db")
        command("prompts")
        command("call", "mcp__db__drop", status=1)
        yield server
