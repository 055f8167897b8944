"""Reads permission rules and the mode from options and settings files."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from mcpledger.config.documents import Notes, UnreadableFile
from mcpledger.config.layers import Layer
from mcpledger.config.options import ConfigOptions, PermissionMode, several
from mcpledger.config.settings import Settings
from mcpledger.config.spelling import nearest
from mcpledger.events.errors import ConfigError
from mcpledger.events.text import clean_text
from mcpledger.gates.matching import MCP, ArgumentTest, is_claude_code_tool, spans_servers

Action = Literal["deny", "ask", "allow"]
ACTIONS: tuple[Action, ...] = ("deny", "ask", "allow")
_RULE = re.compile(r"(?P<name>[^()]+)(?:\((?P<inside>.*)\))?", re.DOTALL)
_ARGUMENT_TEST = re.compile(r"""([\w.-]+)\s*:\s*(["']?)(.*)\2""", re.DOTALL)
_MODE_LOCKS = {"bypassPermissions": "disableBypassPermissionsMode", "auto": "disableAutoMode"}
_STRICTNESS = {"bypassPermissions": -2, "auto": -1, "dontAsk": 1}  # The modes that ask are 0.


@dataclass(frozen=True)
class Rule:
    """One entry of a deny, ask or allow list."""

    action: Action
    text: str  # As written.
    file: str  # Empty for an argument of `open_host`.
    name: str  # The pattern for the tool's name.
    condition: ArgumentTest | None = None


def read_rules(settings: Settings, options: ConfigOptions, notes: Notes) -> list[Rule]:
    """The rules, in the order in which they are tried. An unreadable deny or ask rule stops all calls."""
    lists = {"deny": several(options.get("deny")), "allow": several(options.get("allow"))}
    is_managed_only = settings.lock("allowManagedPermissionRulesOnly") is not None
    rules = []
    for layer in (Layer("code", "", {"permissions": lists}), *settings.layers):
        for action in ACTIONS:
            texts = layer.names(f"permissions.{action}", notes)
            place = f"permissions.{action}" if layer.file else f"{action}="
            if is_managed_only and layer.scope != "managed" and place != "deny=":
                ignored = "is ignored: managed settings admit only their own permission rules"
            elif action == "allow" and not layer.trusted:
                ignored = "counts only once this folder is trusted (mcpledger trust)"
            else:
                rules += [rule for text in texts if (rule := _read_rule(action, text, layer, notes))]
                continue
            if not all(map(_is_for_claude_code, texts)):
                notes.warn(layer.file, f"{place} {ignored}")
    return sorted(rules, key=lambda rule: ACTIONS.index(rule.action))


def parse_rule(action: Action, text: str, file: str) -> Rule:
    """Raises `ValueError` with the reason why the rule cannot be read."""
    text = clean_text(text.strip())
    parts = _RULE.fullmatch(text)
    inside = ((parts and parts["inside"]) or "").strip()
    test = _ARGUMENT_TEST.fullmatch(inside)
    if parts and action == "allow" and spans_servers(parts["name"]):
        raise ValueError("an allow rule must name its server")
    if parts and inside in ("", "*"):
        return Rule(action, text, file, parts["name"].strip())
    if parts and action == "allow":
        raise ValueError("only deny and ask rules can test an argument")
    if parts and test:
        return Rule(action, text, file, parts["name"].strip(), ArgumentTest(test[1], test[3]))
    if action != "allow" and _is_for_claude_code(text):
        # Such as Bash(rm *). If the program has a function of that name, a person must judge its calls.
        return Rule("ask", text, file, text.partition("(")[0].strip())
    raise ValueError("write it as tool(argument:value)" if parts else "its parentheses do not match")


def _read_rule(action: Action, text: str, layer: Layer, notes: Notes) -> Rule | None:
    try:
        return parse_rule(action, text, layer.file) if text.strip() else None
    except ValueError as error:
        if action != "allow":
            problem = f"the {action} rule {text!r} cannot be read: {error}"
            notes.stop(layer.error(problem, text) if layer.file else UnreadableFile("deny=", problem))
        elif text.startswith((MCP, "*")):
            notes.warn(layer.file, f"the allow rule {text!r} is skipped: {error}")
        return None


def _is_for_claude_code(text: str) -> bool:
    return is_claude_code_tool(text.partition("(")[0].strip())


def read_mode(settings: Settings, options: ConfigOptions, notes: Notes) -> tuple[str, str]:
    """The mode, and the file that set it."""
    modes = get_args(PermissionMode)
    option = options.get("permission_mode")
    if option is not None and option not in modes:
        raise ConfigError(f"permission_mode must be one of {', '.join(modes)}")
    mode, file = str(option or "default"), ""
    for layer in [] if option else list(settings.having("permissions.defaultMode"))[::-1]:
        wanted = layer.get("permissions.defaultMode")
        if wanted not in modes:
            wanted = "dontAsk" if nearest(str(wanted), modes) == "dontAsk" else "default"
            notes.warn(layer.file, f"permissions.defaultMode is none of {', '.join(modes)}; {wanted} is used")
        # A file in an untrusted folder can make the mode stricter, and nothing else.
        if layer.trusted or _STRICTNESS.get(wanted, 0) > _STRICTNESS.get(mode, 0):
            mode, file = wanted, layer.file
    if lock := _MODE_LOCKS.get(mode):
        for layer in settings.layers:
            if any(layer.get(key) not in (None, False, "enable") for key in (f"permissions.{lock}", lock)):
                notes.warn(layer.file, f"the mode {mode} is not used: {lock} forbids it")
                return "default", ""
    return mode, file
