"""Decides which tools and arguments a restriction covers.

A restriction (a deny or ask rule, a list of disabled tools, a hook that guards) is read generously, because
a near miss would let a call through. Whatever allows a call is read exactly.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from mcpledger.actors.codec.encoder import encode_received
from mcpledger.actors.codec.facts import object_at
from mcpledger.config.spelling import folded
from mcpledger.events.names import safe
from mcpledger.gates.globs import glob, loose_glob

MCP = "mcp__"
_MCP_IN_ANY_SPELLING = re.compile(r"mcp(?:__|[\W_])", re.IGNORECASE)
# Settings files are shared with Claude Code. Its `Read` must not cover a server's `read`.
_CLAUDE_CODE_TOOL = re.compile(
    r"Agent|Artifact|AskUserQuestion|Bash(Output)?|Cd|Cron(Create|Delete|List)|(Multi|Notebook)?Edit"
    r"|(Enter|Exit)(PlanMode|Worktree)|Glob|Grep|KillShell|LS|LSP|Monitor|(Notebook)?Read|PowerShell"
    r"|SendMessage|Skill|SlashCommand|Task(Create|Get|List|Output|Stop|Update)?|Todo(Read|Write)"
    r"|Web(Fetch|Search)|Write|(Tool|MCP)Search|Team(Create|Delete)|Workflow|WaitForMcp(Servers|Task)|CancelMcpTask"
    r"|(ListMcpResources|ReadMcpResource)Tool"
)
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), 1) | dict.fromkeys(("false", "no", "off"), 0)


class ToolName(NamedTuple):
    """The parts of a tool's name. The prefix of a Python function or a built-in tool is empty."""

    server: str
    prefix: str
    own_name: str
    name: str  # The full name, which differs from prefix + own_name after a collision or a cut.

    @property
    @lru_cache(maxsize=64)  # noqa: B019 (one tool is compared with many rules in a row)
    def short_names(self) -> set[str]:
        return {self.own_name, safe(self.own_name), self.name.removeprefix(self.prefix)}

    @property
    @lru_cache(maxsize=64)  # noqa: B019
    def full_names(self) -> set[str]:
        """The name that the tool has, and those that it would have without collisions or a length limit."""
        if not self.prefix:
            return {self.name}
        labels = server_labels(self.server, self.prefix)
        return {f"{MCP}{label}__{short}" for label in labels for short in self.short_names}


def server_labels(server: str, prefix: str) -> set[str]:
    """The ways in which a rule can name a server."""
    return {server, safe(server), prefix[len(MCP) : -2]}


def is_claude_code_tool(name: str) -> bool:
    return bool(_CLAUDE_CODE_TOOL.fullmatch(name))


def spans_servers(pattern: str) -> bool:
    """Whether the first `*` comes before any server's name is complete."""
    head, star, _ = pattern.partition("*")
    return bool(star) and (MCP.startswith(head) or (head.startswith(MCP) and "__" not in head[len(MCP) :]))


def names_server(pattern: str) -> bool:
    return bool(_MCP_IN_ANY_SPELLING.match(pattern))


@lru_cache(maxsize=16_384)
def tool_patterns(pattern: str, server: str, prefix: str) -> Sequence[str]:
    """What a restriction asks of the own names of this server's tools; empty if it concerns none of them.

    The pattern is cut at the end of the server's name, so `mcp__a__*` says nothing of a server `a__b`.
    """
    if is_claude_code_tool(pattern):
        return []
    mcp = _MCP_IN_ANY_SPELLING.match(pattern)
    rest, found = pattern[mcp.end() if mcp else 0 :], [] if pattern.startswith(MCP) else [pattern]
    if not prefix:
        return found
    labels = server_labels(server, prefix)
    if mcp and (rest in labels or ("__" not in rest and any(map(loose_glob(rest), labels)))):
        return ["*"]
    for cut in re.finditer(r"(?=(__))" if "__" in rest else r"([^\w*]|_)", rest):
        head = rest[: cut.start()]
        if ("__" in rest or "*" not in head) and any(map(loose_glob(head), labels)):
            found.append(rest[cut.end(1) :] or "*")
    return found


def covers(pattern: str, tool: ToolName) -> bool:
    """Whether a restriction covers a tool."""
    if pattern == tool.name or (spans_servers(pattern) and any(map(glob(pattern), tool.full_names))):
        return True
    patterns = tool_patterns(pattern, tool.server, tool.prefix)
    return any(loose_glob(short)(name) for short in patterns for name in tool.short_names)


def covers_exactly(pattern: str, tool: ToolName) -> bool:
    return any(map(glob(pattern), (tool.name, tool.prefix + tool.own_name, tool.prefix[:-2] or tool.name)))


@dataclass(frozen=True)
class ArgumentTest:
    """The `(argument:pattern)` of a rule. Dots in `argument` lead into nested objects."""

    argument: str
    pattern: str

    def covers(self, arguments: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> bool:
        """Whether any value under the argument matches, in any spelling that a server would accept."""
        properties = object_at(schema, "properties")
        defaults = {name: object_at(definition).get("default") for name, definition in properties.items()}
        matches, wanted = glob(_caseless(self.pattern)), _canonical(self.pattern)
        for value in _values_at(defaults | dict(arguments), self.argument):
            text = _as_text(value).strip()
            if matches(_caseless(text)) or _canonical(text) == wanted:
                return True
            if isinstance(value, float) and value.is_integer() and matches(str(int(value))):
                return True
        return False

    def covers_exactly(self, arguments: Mapping[str, Any]) -> bool:
        value = arguments.get(self.argument)
        return isinstance(value, str | int | float) and glob(self.pattern)(_as_text(value))


def _values_at(arguments: Mapping[str, Any], path: str) -> Iterator[object]:
    """Every string, number and boolean at or below a dotted path. A list stands for each of its items."""
    pending: list[tuple[object, list[str]]] = [(arguments, path.split("."))]
    while pending:
        value, keys = pending.pop()
        if isinstance(value, list):
            pending += [(item, keys) for item in value]
        elif isinstance(value, dict):
            for key, item in value.items():
                if not keys or folded(key) == folded(".".join(keys)):
                    pending.append((item, []))
                elif folded(key) == folded(keys[0]):
                    pending.append((item, keys[1:]))
        elif value is not None and not keys:
            yield value


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else encode_received(value).decode()


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _canonical(text: str) -> object:
    """One value for all spellings of a number, a boolean or a UUID, since servers convert between them."""
    if len(text) <= 64:
        with suppress(ValueError):
            return UUID(text)
        with suppress(ArithmeticError):
            if (number := Decimal(text)).is_finite():
                return number
    return _BOOLEANS.get(text.casefold(), text)
