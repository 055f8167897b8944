"""Finds the restrictions that match nothing, which are most likely typing errors."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from mcpledger.actors.codec.facts import object_at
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
    """A rule, or a hook's matcher or `if`, with the known tools that it covers."""

    label: str  # What a message calls it.
    file: str
    pattern: str
    covered: Sequence[ToolName]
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
        for restriction in (*self._rules(), *self._hooks()):
            server, problem = self._check(restriction)
            if problem and server:
                found.append((server, f"{restriction.label} {problem}", restriction.file))
            elif problem and not self._plan.skipped:  # An unreadable file may hold its server.
                without_near_miss[restriction.file].append(restriction.label)
        for file, labels in without_near_miss.items():
            found.append(("", f"no server or tool here matches {', '.join(labels)}", file))
        return [(server, ConfigWarning(text, file)) for server, text, file in found]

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

    @cached_property
    def _all_tools(self) -> list[ToolName]:
        return [tool for tools in self._tools.values() for tool in tools]

    @cached_property
    def _by_own_name(self) -> dict[str, ToolName]:
        return {tool.own_name: tool for tool in self._all_tools}

    def _in_entries(self) -> Iterator[tuple[str, str, str]]:
        for server, subject in self._plan.permissions.servers.items():
            for tool_filter in subject.filters if subject.filters and server in self._tools else ():
                tools = self._tools[server]
                for pattern in tool_filter.patterns:
                    if not any(filter_names(tool_filter, pattern, tool) for tool in tools):
                        hint = did_you_mean(nearest(pattern, (tool.own_name for tool in tools)))
                        yield server, f"{pattern!r} in {tool_filter.key} matches no tool{hint}", subject.file

    def _rules(self) -> Iterator[_Restriction]:
        permissions, covered = self._plan.permissions, defaultdict(list)
        rules = [rule for rule in permissions.rules if rule.action != "allow" and _is_checked(rule.name)]
        for tool in self._all_tools if rules else ():
            for rule in permissions.matching(tool):
                covered[rule].append(tool)
        for rule in rules:
            label = f"the {rule.action} rule {rule.text!r}"
            yield _Restriction(label, rule.file, rule.name, covered[rule], rule.condition)

    def _hooks(self) -> Iterator[_Restriction]:
        for hook in self._plan.handlers:
            parts = [("matcher", name, Matcher((name,)), None) for name in hook.matcher.names]
            if (regex := hook.matcher.regex) and ("mcp" in regex.lower() or not hook.file):
                parts.append(("matcher", regex, hook.matcher, None))
            rule = hook.condition
            condition = [('"if"', rule.name, Matcher((rule.name,)), rule.condition)] if rule else []
            for key, pattern, matcher, test in (*parts, *condition):
                if _is_checked(pattern) and not hook.event.startswith("Elicitation"):
                    covered = list(filter(matcher.covers, self._all_tools))
                    yield _Restriction(
                        f"the {key} {pattern!r} of {hook.name}", hook.file, pattern, covered, test
                    )

    def _check(self, restriction: _Restriction) -> tuple[str, str]:
        """The server that a restriction seems to be meant for, and its problem if it has one."""
        pattern, covered, prefixes = restriction.pattern, restriction.covered, self._prefixes
        if covered:
            items, test = (self._tools[tool.server][tool] for tool in covered), restriction.condition
            return covered[0].server, _check_argument(test, items) if test else ""
        tails = {name: matching.tool_patterns(pattern, name, prefix) for name, prefix in prefixes.items()}
        named = [name for name in prefixes if set(tails[name]) - {pattern}]
        if any("*" in tails[name] for name in named) or self._may_yet_match(pattern, named):
            return "", ""
        if named:  # Tools are compared without the prefix, which would make all of them look alike.
            tools = {tool.own_name: tool.name for tool in self._tools[named[0]]}
            meant = tools.get(nearest(tails[named[0]][-1], tools), "")
            return named[0], f"matches no tool{did_you_mean(meant)}"
        if not matching.names_server(pattern) and (own_name := nearest(pattern, self._by_own_name)):
            tool = self._by_own_name[own_name]
            return tool.server, f"matches no tool{did_you_mean(tool.name)}"
        head, _, tail = pattern.removeprefix(matching.MCP).partition("__")
        server = nearest(head, (name for name in prefixes if prefixes[name]), cutoff=0.65)
        meant = server and (prefixes[server] + tail).removesuffix("__")
        return server, f"matches no server{did_you_mean(meant)}"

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


def _is_checked(pattern: str) -> bool:
    return pattern != "*" and not matching.is_claude_code_tool(pattern)


def _check_argument(test: ArgumentTest, tools: Iterable[Item]) -> str:
    schemas = (object_at(json.loads(bytes(item.definition)), "inputSchema") for item in tools)
    known = {name for schema in schemas for name in object_at(schema, "properties")}
    if {folded(test.argument), folded(test.argument.partition(".")[0])} & set(map(folded, known)):
        return ""
    hint = did_you_mean(nearest(test.argument, known))
    return f"tests {test.argument!r}, which is not an argument of the tool{hint}"
