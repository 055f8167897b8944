"""The permission engine: deny, then ask, then allow, then the mode. It does no I/O and asks nobody.

A rule is held against a (server, tool) pair. It is cut at the end of that server's name and the rest is
held against the tool, so `mcp__a__*` says nothing about a server called `a__b`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from msgspec import structs

from mcpledger.config.entries import ToolFilter
from mcpledger.events.names import safe
from mcpledger.events.specs import Verdict
from mcpledger.gates.globs import glob
from mcpledger.gates.rules import MCP, Rule

_REMEMBERED_MAX = 200_000


class Ruling(NamedTuple):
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


@dataclass
class _Index:
    """The rules that can concern one server, by their position in the order."""

    exact: dict[str, list[int]] = field(default_factory=dict)
    tool_globs: list[tuple[int, Callable[[str], bool]]] = field(default_factory=list)
    name_globs: list[tuple[int, Callable[[str], bool]]] = field(default_factory=list)


class Permissions:
    def __init__(
        self,
        rules: Iterable[Rule],
        servers: Mapping[str, Subject],
        mode: str = "default",
        mode_file: str = "",
    ) -> None:
        """`rules` are in the order of `read_rules`. A server not among `servers` holds built-in tools."""
        self.mode = mode
        self._mode_file = mode_file
        self._rules = list(rules)
        self._servers = servers
        self._prefixes = {one.prefix for one in servers.values()}
        self._indexes: dict[str, _Index] = {}
        self._remembered: dict[tuple[str, str, str], tuple[list[tuple[Any, Ruling]], Ruling]] = {}

    def check(
        self, server: str, tool: str, name: str, arguments: Mapping[str, Any], *, needs_person: bool = False
    ) -> Ruling:
        """`name` is the tool's full name. `needs_person` is its own `requiresUserInteraction`."""
        conditional, ruling = self._remembered.get((server, tool, name)) or self._work_out(server, tool, name)
        for condition, instead in conditional:
            if condition(arguments):
                ruling = instead
                break
        if needs_person and ruling.action != "deny":
            reason = "the tool asks for a person's consent to every call"
            ruling = Ruling("ask", _verdict(False, "requiresUserInteraction", "", reason))
        return self._unless_unasked(ruling)

    def with_hook(self, ruling: Ruling, hook: Verdict) -> Ruling:
        """A hook's allow stands in for a missing rule and beats none. Its ask beats all but a denial."""
        if hook.allowed:
            return Ruling("allow", hook) if ruling.by_mode else ruling
        asking = Ruling("ask", structs.replace(hook, rule=hook.rule or "PreToolUse"))
        return ruling if ruling.action == "deny" else self._unless_unasked(asking)

    def hides(self, server: str, tool: str, name: str) -> Verdict | None:
        """Why the model is not shown this tool: it is denied whatever its arguments."""
        _, ruling = self._remembered.get((server, tool, name)) or self._work_out(server, tool, name)
        return ruling.verdict if ruling.action == "deny" else None

    def _unless_unasked(self, ruling: Ruling) -> Ruling:
        if ruling.action == "ask" and self.mode == "dontAsk":
            reason = f"{ruling.verdict.reason}, and the mode dontAsk refuses what would be asked"
            verdict = _verdict(False, "dontAsk", self._mode_file, reason, ruling.verdict.fix)
            return Ruling("deny", verdict, ruling.by_mode)
        return ruling

    def _work_out(self, server: str, tool: str, name: str) -> tuple[list[tuple[Any, Ruling]], Ruling]:
        conditional = []
        ruling = self._filtered(server, tool, name)
        for rule in () if ruling else self._matching(server, tool, name):
            if rule.condition is None:
                ruling = _ruling_of(rule)
                break
            conditional.append((rule.condition, _ruling_of(rule)))
        if len(self._remembered) >= _REMEMBERED_MAX:
            self._remembered.clear()
        found = self._remembered[server, tool, name] = conditional, ruling or self._by_mode(name)
        return found

    def _filtered(self, server: str, tool: str, name: str) -> Ruling | None:
        subject = self._servers.get(server, _BUILT_IN)
        for limit in subject.filters:
            is_named = any(glob(pattern)(spelling) for pattern in limit.patterns for spelling in (tool, name))
            if is_named != limit.keeps:
                reason = (
                    f"its server's entry {'leaves it out of' if limit.keeps else 'lists it in'} {limit.key}"
                )
                fix = f"change {limit.key} in {subject.file or 'the entry'}"
                return Ruling("deny", _verdict(False, limit.key, subject.file, reason, fix))
        return None

    def _matching(self, server: str, tool: str, name: str) -> list[Rule]:
        prefix = self._servers.get(server, _BUILT_IN).prefix
        index = self._indexes.get(server) or self._indexes.setdefault(server, self._index(server, prefix))
        own = {tool, name.removeprefix(prefix)}
        found: set[int] = set()
        # A restriction also catches the spelling that a tool had before a twin made it take another.
        for spelling in own | {safe(tool)}:
            hits = index.exact.get(spelling, []) + [
                at for at, matches in index.tool_globs if matches(spelling)
            ]
            found.update(at for at in hits if spelling in own or self._rules[at].action != "allow")
            for stem in _stems(server, prefix):
                names = (f"{stem}__{spelling}", stem) if stem else (spelling,)
                found.update(at for at, matches in index.name_globs if any(map(matches, names)))
        return [self._rules[at] for at in sorted(found)]

    def _index(self, server: str, prefix: str) -> _Index:
        stems = _stems(server, prefix)
        # An allowance must not reach a server through a spelling that belongs to another.
        unshared = {stem for stem in stems if f"{stem}__" == prefix or not self._is_anothers(stem, prefix)}
        index = _Index()
        for at, rule in enumerate(self._rules):
            if rule.spans_servers:
                index.name_globs.append((at, glob(rule.name)))
                continue
            for stem in unshared if rule.action == "allow" else stems:
                pattern = _tool_pattern(rule.name, stem)
                if pattern and "*" in pattern:
                    index.tool_globs.append((at, glob(pattern)))
                elif pattern:
                    index.exact.setdefault(pattern, []).append(at)
        return index

    def _is_anothers(self, stem: str, own_prefix: str) -> bool:
        starts = set(accumulate(f"{stem}__"))
        return bool((starts - {own_prefix}) & self._prefixes)

    def _by_mode(self, name: str) -> Ruling:
        if self.mode == "bypassPermissions":
            return Ruling("allow", _verdict(True, self.mode, self._mode_file), by_mode=True)
        fix = f'add "{name}" to permissions.allow in your settings, or to allow='
        verdict = _verdict(False, "", "", "no rule allows it", fix)
        return Ruling("classify" if self.mode == "auto" else "ask", verdict, by_mode=True)


def needs_person(definition: Mapping[str, Any]) -> bool:
    meta = definition.get("_meta")
    return isinstance(meta, dict) and meta.get("anthropic/requiresUserInteraction") is True


def _stems(server: str, prefix: str) -> set[str]:
    """The ways in which a rule can name this server."""
    return {prefix.removesuffix("__"), MCP + server, MCP + safe(server)} if prefix else {""}


def _tool_pattern(rule: str, stem: str) -> str | None:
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
