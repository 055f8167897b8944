"""The permission engine: deny, then ask, then allow, then the mode. It does no I/O and asks nobody.

Allow rules are matched exactly, and deny and ask rules as generously as `matching` describes.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from msgspec import structs

from mcpledger.config.entries import ToolFilter
from mcpledger.config.spelling import folded
from mcpledger.events.specs import Verdict
from mcpledger.gates.globs import glob, loose_glob
from mcpledger.gates.matching import (
    MCP,
    ArgumentTest,
    ToolName,
    covers,
    server_labels,
    spans_servers,
    tool_patterns,
)
from mcpledger.gates.rules import Rule

_CACHED_MAX = 200_000


class Ruling(NamedTuple):
    """What the rules and the mode say about a call."""

    action: Literal["deny", "ask", "allow", "classify"]
    verdict: Verdict  # Allowed only if the action is allow.
    by_mode: bool = False  # No rule matched.


@dataclass(frozen=True)
class Subject:
    """What the engine knows of a server. The prefix of built-in tools is empty."""

    prefix: str
    filters: Sequence[ToolFilter] = ()
    file: str = ""


_BUILT_IN = Subject("")
_Rulings = tuple[list[tuple[ArgumentTest, Ruling]], Ruling]  # By argument, and for all other calls.
# The rules that can concern one server, each as its position and its test. The key is the folded name of the
# tool that a rule names, or "*" for a pattern, so that a tool is not compared with every rule.
_Index = dict[str, list[tuple[int, Callable[[ToolName], bool]]]]


class Permissions:
    """Judges calls by a fixed set of rules."""

    def __init__(
        self,
        rules: Iterable[Rule],
        servers: Mapping[str, Subject],
        mode: str = "default",
        mode_file: str = "",
        *,
        stop: Verdict | None = None,
    ) -> None:
        """`rules` are in the order of `read_rules`. A server not among `servers` holds built-in tools."""
        self.mode = mode
        self.stop = stop  # Denies every call, because a restriction cannot be read.
        self._mode_file = mode_file
        self.rules = list(rules)
        self.servers = servers
        self._prefixes = {subject.prefix for subject in servers.values()}
        self._indexes: dict[str, _Index] = {}
        self._rulings = lru_cache(maxsize=_CACHED_MAX)(self._evaluate)

    def stopped_by(self, stop: Verdict | None) -> "Permissions":
        stopped = copy.copy(self)
        stopped.stop = stop
        return stopped

    def tool_name(self, server: str, tool: str, name: str) -> ToolName:
        return ToolName(server, self.servers.get(server, _BUILT_IN).prefix, tool, name)

    def check(
        self,
        server: str,
        tool: str,
        name: str,
        arguments: Mapping[str, Any],
        *,
        needs_person: bool = False,
        schema: Mapping[str, Any] | None = None,
    ) -> Ruling:
        """`name` is the tool's full name, and `schema` its input schema, for arguments' defaults."""
        if self.stop:
            return Ruling("deny", self.stop)
        conditional, ruling = self._rulings(server, tool, name)
        ruling = next((instead for test, instead in conditional if test.covers(arguments, schema)), ruling)
        if needs_person and ruling.action != "deny":
            reason = "the tool asks for a person's consent to every call"
            ruling = Ruling("ask", _verdict(False, "requiresUserInteraction", "", reason))
        return self._apply_dont_ask(ruling)

    def with_hook(self, ruling: Ruling, hook: Verdict) -> Ruling:
        """A hook's allow counts only where no rule matches. Its ask overrides everything but a denial."""
        if hook.allowed:
            return Ruling("allow", hook) if ruling.by_mode else ruling
        asking = Ruling("ask", structs.replace(hook, rule=hook.rule or "PreToolUse"))
        return ruling if ruling.action == "deny" else self._apply_dont_ask(asking)

    def hides(self, server: str, tool: str, name: str) -> Verdict | None:
        """The denial that hides this tool from the model, if it is denied whatever its arguments."""
        _, ruling = self._rulings(server, tool, name)
        return ruling.verdict if ruling.action == "deny" else None

    def _apply_dont_ask(self, ruling: Ruling) -> Ruling:
        if ruling.action == "ask" and self.mode == "dontAsk":
            reason = f"{ruling.verdict.reason}, and the mode dontAsk refuses what would be asked"
            verdict = _verdict(False, "dontAsk", self._mode_file, reason, ruling.verdict.fix)
            return Ruling("deny", verdict, ruling.by_mode)
        return ruling

    def _evaluate(self, server: str, tool: str, name: str) -> _Rulings:
        conditional = []
        named = self.tool_name(server, tool, name)
        ruling = self._filtered(named)
        for rule in () if ruling else self.matching(named):
            if rule.condition is None:
                ruling = _ruling_of(rule)
                break
            conditional.append((rule.condition, _ruling_of(rule)))
        return conditional, ruling or self._by_mode(name)

    def _filtered(self, tool: ToolName) -> Ruling | None:
        subject = self.servers.get(tool.server, _BUILT_IN)
        for tool_filter in subject.filters:
            is_listed = any(filter_names(tool_filter, pattern, tool) for pattern in tool_filter.patterns)
            if is_listed != tool_filter.is_allowlist:
                verb = "leaves it out of" if tool_filter.is_allowlist else "lists it in"
                reason = f"its server's entry {verb} {tool_filter.key}"
                fix = f"change {tool_filter.key} in {subject.file or 'the entry'}"
                return Ruling("deny", _verdict(False, tool_filter.key, subject.file, reason, fix))
        return None

    def matching(self, tool: ToolName) -> list[Rule]:
        """The rules that name this tool, whatever they ask of its arguments."""
        if tool.server not in self._indexes:
            self._indexes[tool.server] = self._index(tool.server, tool.prefix)
        index, keys = self._indexes[tool.server], {"*", *map(folded, tool.short_names)}
        found = {position for key in keys for position, matches in index.get(key, ()) if matches(tool)}
        return [self.rules[position] for position in sorted(found)]

    def _index(self, server: str, prefix: str) -> _Index:
        index: _Index = {}
        stems = {MCP + label for label in server_labels(server, prefix)} if prefix else {""}
        # An allow rule must not reach a server through a spelling that belongs to another.
        stems = {
            stem for stem in stems if f"{stem}__" == prefix or not self._belongs_to_another(stem, prefix)
        }
        for position, rule in enumerate(self.rules):
            if rule.action == "allow":
                patterns = filter(None, (_allowed_pattern(rule.name, stem) for stem in stems))
                tests = {pattern: partial(_allows, pattern) for pattern in patterns}
            elif spans_servers(rule.name) or not prefix:
                tests = {"*": partial(covers, rule.name)}
            else:
                tests = {
                    pattern: partial(_restricts, pattern)
                    for pattern in tool_patterns(rule.name, server, prefix)
                }
            for pattern, test in tests.items():
                index.setdefault("*" if "*" in pattern else folded(pattern), []).append((position, test))
        return index

    def _belongs_to_another(self, stem: str, own_prefix: str) -> bool:
        return bool((set(accumulate(f"{stem}__")) - {own_prefix}) & self._prefixes)

    def _by_mode(self, name: str) -> Ruling:
        if self.mode == "bypassPermissions":
            return Ruling("allow", _verdict(True, self.mode, self._mode_file), by_mode=True)
        fix = f'add "{name}" to permissions.allow in your settings, or to allow='
        verdict = _verdict(False, "", "", "no rule allows it", fix)
        return Ruling("classify" if self.mode == "auto" else "ask", verdict, by_mode=True)


def needs_person(definition: Mapping[str, Any]) -> bool:
    meta = definition.get("_meta")
    return isinstance(meta, dict) and meta.get("anthropic/requiresUserInteraction") is True


def filter_names(tool_filter: ToolFilter, pattern: str, tool: ToolName) -> bool:
    """Whether one item of an entry's list of tools names this tool."""
    if tool_filter.is_allowlist:
        return glob(pattern)(tool.own_name) or glob(pattern)(tool.name)
    return _restricts(pattern, tool) or covers(pattern, tool)


def _restricts(pattern: str, tool: ToolName) -> bool:
    return any(map(loose_glob(pattern), tool.short_names))


def _allows(pattern: str, tool: ToolName) -> bool:
    return glob(pattern)(tool.own_name) or glob(pattern)(tool.name.removeprefix(tool.prefix))


def _allowed_pattern(rule: str, stem: str) -> str | None:
    if not stem:
        return None if rule.startswith(MCP) else rule
    if rule in (stem, f"{stem}__"):
        return "*"
    return rule[len(stem) + 2 :] if rule.startswith(f"{stem}__") else None


def _ruling_of(rule: Rule) -> Ruling:
    if rule.action == "allow":
        return Ruling("allow", _verdict(True, rule.text, rule.file))
    place = f"permissions.{rule.action} in {rule.file}" if rule.file else f"{rule.action}="
    reason = f"it matches the {rule.action} rule {rule.text}"
    return Ruling(
        rule.action, _verdict(False, rule.text, rule.file, reason, f"remove that rule from {place}")
    )


def _verdict(allowed: bool, rule: str, file: str, reason: str = "", fix: str = "") -> Verdict:
    return Verdict(allowed, "permission", rule, file, reason=reason, fix=fix)
