"""Permission rules and the mode, as options and settings files give them."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mcpledger.config.documents import Notes, storable
from mcpledger.config.options import ConfigOptions, PermissionMode, several
from mcpledger.config.settings import Settings
from mcpledger.events.errors import ConfigError
from mcpledger.gates.globs import glob

Action = Literal["deny", "ask", "allow"]
ACTIONS: tuple[Action, ...] = ("deny", "ask", "allow")
MCP = "mcp__"
_RULE = re.compile(r"(?P<name>[^()]+)(?:\((?P<inside>.*)\))?", re.DOTALL)
_CONDITION = re.compile(r"\s*([\w.-]+)\s*:\s*(.*?)\s*", re.DOTALL)
_MODE_LOCKS = {"bypassPermissions": "disableBypassPermissionsMode", "auto": "disableAutoMode"}


@dataclass(frozen=True)
class Rule:
    action: Action
    text: str  # As written.
    file: str  # Empty for an argument of `open_host`.
    name: str
    condition: Callable[[Mapping[str, Any]], bool] | None = None

    @property
    def spans_servers(self) -> bool:
        """Its first `*` comes before any server's name is complete."""
        head, star, _ = self.name.partition("*")
        return bool(star) and (
            MCP.startswith(head) or (head.startswith(MCP) and "__" not in head[len(MCP) :])
        )


def read_rules(settings: Settings, options: ConfigOptions, notes: Notes) -> list[Rule]:
    """In the order in which they are tried."""
    locked = bool(settings.broken or settings.lock("allowManagedPermissionRulesOnly"))
    written: list[tuple[Action, str, str]] = [("deny", text, "") for text in several(options.get("deny"))]
    allowed = several(options.get("allow"))
    if locked and allowed:
        notes.warn("", "allow= is ignored: managed settings admit only their own permission rules")
    else:
        written += [("allow", text, "") for text in allowed]
    for layer in (settings.managed if locked else settings).layers:
        for action in ACTIONS:
            texts = layer.names(f"permissions.{action}", notes)
            if action != "allow" or layer.trusted:
                written += [(action, text, layer.file) for text in texts]
            elif any(text.startswith(MCP) for text in texts):
                notes.warn(
                    layer.file, "its allow rules count only once this folder is trusted (mcpledger trust)"
                )
    rules = [rule for parts in written if (rule := parse_rule(*parts, notes))]
    return sorted(rules, key=lambda rule: ACTIONS.index(rule.action))


def parse_rule(action: Action, text: str, file: str, notes: Notes) -> Rule | None:
    def warn(problem: str) -> None:
        # Settings are full of rules for another program's tools, such as Bash(git *).
        if text.startswith((MCP, "*")):
            notes.warn(file, f"the {action} rule {text!r} {problem}")

    text = storable(text.strip())
    found = _RULE.fullmatch(text)
    if found is None:
        warn("is skipped: its parentheses do not match")
        return None
    rule = Rule(action, text, file, found["name"].strip())
    if action == "allow" and rule.spans_servers:
        warn("is skipped: an allow rule must name its server")
        return None
    if found["inside"] in (None, "", "*"):
        return rule
    if action == "allow":
        warn("is skipped: only deny and ask rules can test an argument")
        return None
    if condition := _CONDITION.fullmatch(found["inside"]):
        return Rule(action, text, file, rule.name, _argument_test(*condition.groups()))
    warn("is not of the form tool(argument:value), so every call to that tool asks")
    return Rule("ask", text, file, rule.name)


def _argument_test(parameter: str, pattern: str) -> Callable[[Mapping[str, Any]], bool]:
    matches = glob(pattern)

    def test(arguments: Mapping[str, Any]) -> bool:
        value = arguments.get(parameter)
        if isinstance(value, float) and value.is_integer() and matches(str(int(value))):
            return True
        return isinstance(value, str | int | float) and matches(
            value if isinstance(value, str) else json.dumps(value)
        )

    return test


def read_mode(settings: Settings, options: ConfigOptions, notes: Notes) -> tuple[str, str]:
    """The mode, and the file that set it."""
    modes, file = get_args(PermissionMode), ""
    mode: str | None = options.get("permission_mode")
    if mode is not None and mode not in modes:
        raise ConfigError(f"permission_mode must be one of {', '.join(modes)}")
    if mode is None and (layer := next(settings.trusted.having("permissions.defaultMode"), None)):
        mode, file = layer.get("permissions.defaultMode"), layer.file
        if mode not in modes:
            notes.warn(file, f"permissions.defaultMode is ignored: it must be one of {', '.join(modes)}")
            return "default", ""
    if lock := _MODE_LOCKS.get(mode or ""):
        for layer in settings.layers:
            if "disable" in (layer.get(f"permissions.{lock}"), layer.get(lock)):
                notes.warn(layer.file, f"the mode {mode} is not used: {lock} forbids it")
                return "default", ""
        if settings.broken:
            return "default", ""
    return mode or "default", file
