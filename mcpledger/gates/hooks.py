"""Hooks: which there are, what they apply to, and what their answers mean. They follow Claude Code's."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mcpledger.actors.codec.facts import object_at
from mcpledger.config.documents import Notes, kind_of
from mcpledger.events.errors import ConfigError

HookEvent = Literal["PreToolUse", "PostToolUse", "PostToolUseFailure", "Elicitation", "ElicitationResult"]
HookOutput = Mapping[str, Any] | None
EVENTS: tuple[HookEvent, ...] = get_args(HookEvent)
_TIMEOUT_S = 600.0
_DECISIONS = {"allow": "allow", "approve": "allow", "ask": "ask", "deny": "deny", "block": "deny"}


@dataclass(frozen=True)
class Hook:
    """A Python function that takes what a command hook reads, and returns what one prints, or None."""

    event: HookEvent
    callback: Callable[[dict[str, Any]], Awaitable[HookOutput] | HookOutput]
    matcher: str = ""  # Of the tool's name or, for elicitation, the server's.
    timeout: float = _TIMEOUT_S

    def __post_init__(self) -> None:
        if self.event not in EVENTS:
            raise ConfigError(f"there is no hook event {self.event!r}; there are {', '.join(EVENTS)}")
        if not callable(self.callback) or not self.timeout > 0:
            raise ConfigError(f"a {self.event} hook needs a function, and a timeout above zero")
        try:
            matcher_of(self.matcher)
        except re.error as error:
            raise ConfigError(f"the matcher {self.matcher!r} is no regular expression: {error}") from None


@dataclass(frozen=True)
class Handler:
    """A hook of either kind, ready to run."""

    event: str
    name: str  # For the log, where a command's own text could bring a secret.
    matches: Callable[[str], object]
    timeout: float
    action: Callable[[dict[str, Any]], Any] | str | tuple[str, ...] = field(
        repr=False
    )  # A string is for a shell.
    file: str = ""


@dataclass(frozen=True)
class HookResult:
    """What one hook answered."""

    handler: Handler
    decision: Literal["", "allow", "ask", "deny"] = ""
    reason: str = ""
    specific: Mapping[str, Any] = field(default_factory=dict)  # Its `hookSpecificOutput`.
    failure: str = ""


def matcher_of(text: str) -> Callable[[str], object]:
    if text.strip() in ("", "*"):
        return lambda _name: True
    if re.fullmatch(r"[A-Za-z0-9_,| -]+", text):
        return {name.strip() for name in re.split("[|,]", text)}.__contains__
    return re.compile(text).search


def function_handlers(hooks: Iterable[Hook]) -> list[Handler]:
    handlers = []
    for hook in [hooks] if isinstance(hooks, Hook) else hooks:
        if not isinstance(hook, Hook):
            raise ConfigError('hooks= takes a list such as [mcpledger.Hook("PreToolUse", function)]')
        name = getattr(hook.callback, "__name__", type(hook.callback).__name__)
        handlers.append(Handler(hook.event, name, matcher_of(hook.matcher), hook.timeout, hook.callback))
    return handlers


def command_handlers(files: Iterable[tuple[str, dict[str, Any]]], notes: Notes) -> list[Handler]:
    """In the order of the files. A bad entry is skipped alone, with a warning."""
    handlers = []
    for file, hooks in files:
        for written in hooks.keys() - EVENTS:
            for event in EVENTS:
                if re.sub("[^a-z]", "", written.lower()) == event.lower():
                    notes.warn(file, f"hooks.{written} is ignored; the event is spelled {event}")
        for event in EVENTS:
            for place, group, entry in _entries(event, hooks.get(event)):
                try:
                    handlers.append(_command_handler(event, place, group, entry, file, notes))
                except (ValueError, re.error) as error:
                    notes.warn(file, f"{place} is skipped: {error}")
    return handlers


def _entries(event: str, groups: Any) -> Iterator[tuple[str, Any, Any]]:
    for at, group in enumerate(_as_list(groups)):
        if isinstance(group, dict) and "hooks" in group:
            for index, entry in enumerate(_as_list(group["hooks"])):
                yield f"hooks.{event}[{at}].hooks[{index}]", group, entry
        else:
            yield f"hooks.{event}[{at}]", None, None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _command_handler(event: str, place: str, group: Any, entry: Any, file: str, notes: Notes) -> Handler:
    if not isinstance(entry, dict):
        raise ValueError('it must be like {"matcher": "", "hooks": [{"type": "command", "command": "..."}]}')
    if str(entry.get("type") or "command").strip().lower() != "command":
        raise ValueError('only hooks of type "command" are run')
    command, args, matcher = entry.get("command"), entry.get("args"), group.get("matcher") or ""
    timeout = _TIMEOUT_S if entry.get("timeout") is None else entry["timeout"]
    if not isinstance(command, str) or not command.strip():
        raise ValueError("it has no command")
    if args is not None and not (isinstance(args, list) and all(isinstance(one, str) for one in args)):
        raise ValueError("its args must be a list of text")
    if not isinstance(matcher, str):
        raise ValueError(f"its matcher is {kind_of(matcher)}, not text")
    seconds = float(timeout) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", str(timeout).strip()) else 0
    if not seconds:
        seconds = _TIMEOUT_S  # A guard is not dropped for that.
        notes.warn(
            file, f"{place} has a timeout that is no number of seconds above zero; it gets {seconds:g}"
        )
    try:
        matches = matcher_of(matcher)
    except re.error as error:
        raise ValueError(f"its matcher is no regular expression ({error})") from None
    return Handler(event, place, matches, seconds, command if args is None else (command, *args), file)


def interpret(handler: Handler, output: object, blocked_for: str | None = None) -> HookResult:
    """`blocked_for` is the stderr of a command that exited with 2, which blocks whatever it printed."""
    if not isinstance(output, Mapping | None):
        return failed(handler, f"it returned a {type(output).__name__}, not a dict or None")
    said = dict(output or {})
    specific = object_at(said, "hookSpecificOutput")
    word = specific.get("permissionDecision") or said.get("decision") or ""
    reason = specific.get("permissionDecisionReason") or said.get("reason") or said.get("systemMessage") or ""
    if blocked_for is not None:
        return HookResult(handler, "deny", blocked_for or str(reason), specific)
    if said.get("continue") is False:
        return HookResult(handler, "deny", str(said.get("stopReason") or reason), specific)
    if said.get("decision") in ("block", "deny"):
        return HookResult(handler, "deny", str(said.get("reason") or reason), specific)
    if word == "defer":
        return HookResult(
            handler, "deny", str(reason) or "it was deferred, and this host cannot resume a call"
        )
    if word and str(word) not in _DECISIONS:
        return failed(handler, "its decision is not allow, ask or deny")
    if not isinstance(specific.get("updatedInput"), Mapping | None):
        problem = "its updatedInput is no object"
        return HookResult(handler, "deny", problem, failure=problem)
    # A command's failure counts for nothing, so it must not take the place of what was understood.
    if (callable(handler.action) or not (word or specific.keys() & _SPECIFIC)) and (slip := _slip(said)):
        return failed(handler, slip)
    decision: Any = _DECISIONS.get(str(word), "")
    return HookResult(handler, decision, str(reason), specific)


def _slip(said: dict[str, Any]) -> str:
    """A guard whose word is in the wrong place or spelling must not seem to have had no objection."""
    if misplaced := said.keys() & _SPECIFIC:
        return f"{min(misplaced)} belongs inside hookSpecificOutput"
    if not isinstance(said.get("hookSpecificOutput"), Mapping | None):
        return "its hookSpecificOutput is no object"
    for written in (*said, *object_at(said, "hookSpecificOutput")):
        if (meant := _SPELLINGS.get(written.lower().replace("_", ""), written)) != written:
            return f"{written} is spelled {meant}"
    return ""


def failed(handler: Handler, failure: str) -> HookResult:
    """A command that fails blocks nothing, as in Claude Code. The embedder's own function fails closed."""
    return HookResult(handler, "deny" if callable(handler.action) else "", failure, failure=failure)


def strictest(answers: Iterable[HookResult]) -> HookResult | None:
    decided = [said for said in answers if said.decision]
    return min(decided, key=lambda said: ("deny", "ask", "allow").index(said.decision), default=None)


def first_given(answers: Iterable[HookResult], *keys: str) -> Any:
    """Hooks run side by side, so of several replacements the one from the strongest file counts."""
    values = (said.specific.get(key) for said in answers for key in keys)
    return next((value for value in values if value is not None), None)


CHANGES = ("updatedInput", "updatedToolOutput", "updatedMCPToolOutput", "action")
_SPECIFIC = {*CHANGES, "permissionDecision", "additionalContext"}
_SPELLINGS = {key.lower(): key for key in (*_SPECIFIC, "hookSpecificOutput", "decision")}
