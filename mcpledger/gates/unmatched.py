"""Finds the restrictions that match nothing, which are most likely typing errors."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.documents import storable
from mcpledger.config.spelling import did_you_mean, folded, nearest
from mcpledger.events.kinds.gates import ConfigWarning
from mcpledger.events.pages import Item, PageSource
from mcpledger.events.specs import ServerState
from mcpledger.gates import matching
from mcpledger.gates.hooks import Matcher
from mcpledger.gates.matching import ArgumentTest, ToolName
from mcpledger.gates.permissions import filter_names
from mcpledger.gates.planner import Plan
from mcpledger.store.views import known_items


class _Restriction(NamedTuple):
    label: str  # What a message calls it.
    file: str
    pattern: str
    covers: Callable[[ToolName], bool]
    condition: ArgumentTest | None = None


class Unmatched:
    """Compares rules, entries' lists of tools and hooks' matchers with what the servers have listed."""

    def __init__(self, plan: Plan, states: Mapping[str, ServerState], pages: PageSource) -> None:
        self._plan, self._states, self._pages = plan, states, pages
        self._prefixes = {name: server.spec.prefix for name, server in plan.servers.items()}

    def warnings(self) -> list[tuple[str, ConfigWarning]]:
        """Each warning with the server that it concerns, or with ""."""
        found = list(self._in_entries())
        without_near_miss = defaultdict(list)  # Shared files are full of rules for other projects' servers.
        for restriction in self._restrictions():
            server, problem = self._check(restriction)
            if problem and (server or "did you mean" in problem):
                found.append((server, f"{restriction.label} {problem}", restriction.file))
            elif problem:
                without_near_miss[restriction.file].append(restriction.label)
        for file, labels in without_near_miss.items():
            found.append(("", f"no server or tool here matches {', '.join(labels)}", file))
        return [(server, ConfigWarning(storable(text), storable(file))) for server, text, file in found]

    @cached_property
    def _tools(self) -> dict[str, dict[ToolName, Item]]:
        """The tools of each server whose list is known."""
        return {
            server: {
                ToolName(server, state.spec.prefix, item.name, name): item
                for name, item in known_items(state, "tools", self._pages).items()
            }
            for server, state in self._states.items()
            if server in self._prefixes and "tools" in state.known.listings
        }

    def _in_entries(self) -> Iterator[tuple[str, str, str]]:
        for server, subject in self._plan.permissions.servers.items():
            for limit in subject.filters if subject.filters and server in self._tools else ():
                tools = self._tools[server]
                for pattern in limit.patterns:
                    if not any(filter_names(limit, pattern, tool) for tool in tools):
                        hint = did_you_mean(nearest(pattern, (tool.own_name for tool in tools)))
                        yield server, f"{pattern!r} in {limit.key} matches no tool{hint}", subject.file

    def _restrictions(self) -> Iterator[_Restriction]:
        def by_name(label: str, file: str, name: str, test: ArgumentTest | None = None) -> list[_Restriction]:
            is_ours = name != "*" and not matching.is_claude_code_tool(name)
            return [_Restriction(label, file, name, partial(matching.covers, name), test)] * is_ours

        for rule in self._plan.permissions.rules:
            if rule.action != "allow":
                yield from by_name(
                    f"the {rule.action} rule {rule.text!r}", rule.file, rule.name, rule.condition
                )
        for hook in self._plan.handlers:
            if hook.event.startswith("Elicitation"):
                continue
            for name in hook.matcher.names:
                yield from by_name(f"the matcher {name!r} of {hook.name}", hook.file, name)
            if (regex := hook.matcher.regex) and ("mcp" in regex.lower() or not hook.file):
                label = f"the matcher {regex!r} of {hook.name}"
                yield _Restriction(label, hook.file, regex, Matcher(regex=regex).covers)
            if test := hook.condition:
                yield from by_name(
                    f'the "if" {test.text!r} of {hook.name}', hook.file, test.name, test.condition
                )

    def _check(self, restriction: _Restriction) -> tuple[str, str]:
        """The server that a restriction seems to be meant for, and its problem if it has one."""
        pattern, servers = restriction.pattern, self._prefixes
        asked = {name: matching.tool_patterns(pattern, name, prefix) for name, prefix in servers.items()}
        named = [name for name in servers if set(asked[name]) - {pattern}]
        tools = {tool: item for name in named or servers for tool, item in self._tools.get(name, {}).items()}
        covered = (tool for tool in tools if restriction.covers(tool))
        if first := next(covered, None):
            items = [tools[tool] for tool in (first, *covered)] if restriction.condition else []
            return first.server, _check_argument(
                restriction.condition, items
            ) if restriction.condition else ""
        if any("*" in asked[name] for name in named) or self._may_yet_match(pattern, named):
            return "", ""
        by_spelling = {tool.name if matching.names_server(pattern) else tool.own_name: tool for tool in tools}
        if named:  # Without the prefix that they share, which would make all of them look alike.
            by_spelling, pattern = {tool.own_name: tool for tool in tools}, asked[named[0]][-1]
        elif matching.names_server(pattern) or not nearest(pattern, by_spelling):
            head, _, tail = pattern.removeprefix(matching.MCP).partition("__")
            server = nearest(head, (name for name in servers if servers[name]), cutoff=0.65)
            meant = server and (servers[server] + tail).removesuffix("__")
            return server, f"matches no server{did_you_mean(meant)}"
        near = by_spelling.get(nearest(pattern, by_spelling))
        return near.server if near else named[0], f"matches no tool{did_you_mean(near.name if near else '')}"

    def _may_yet_match(self, pattern: str, named: Sequence[str]) -> bool:
        """Whether a server whose tools are unknown could have what the pattern names."""
        if named:
            return any(name not in self._tools for name in named)
        if re.fullmatch(r"mcp__[\w-]+(?:__.*)?", pattern):
            return False  # It names a server that is not configured.
        return any(
            not server.blocked and name not in self._tools and not self._has_settled(name)
            for name, server in self._plan.servers.items()
        )

    def _has_settled(self, server: str) -> bool:
        return server in self._states and self._states[server].state in ("failed", "needs-auth", "connected")


def _check_argument(test: ArgumentTest, tools: Sequence[Item]) -> str:
    schemas = (object_at(json.loads(bytes(item.definition)), "inputSchema") for item in tools)
    known = {name for schema in schemas for name in object_at(schema, "properties")}
    if {folded(test.argument), folded(test.argument.partition(".")[0])} & set(map(folded, known)):
        return ""
    hint = did_you_mean(nearest(test.argument, known))
    return f"tests {test.argument!r}, which is not an argument of the tool{hint}"
