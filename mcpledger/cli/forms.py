"""Shows a server's forms and progress in the terminal, on stderr."""

import math
import sys
import time
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import trio

from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.actors.codec.numbers import parse_float
from mcpledger.cli import output
from mcpledger.cli.confirm import YES_OR_NO, read_line
from mcpledger.cli.runner import T, on_host
from mcpledger.host.host import Host
from mcpledger.host.options import HostOptions
from mcpledger.tools.server_requests import ElicitAnswer, ElicitRequest, form_content
from mcpledger.tools.values import Progress, objects_at

if TYPE_CHECKING:
    import rich.progress

_LINE_EVERY_S = 1


class Terminal:
    """Shows a call's progress and asks a server's forms, one at a time."""

    def __init__(self) -> None:
        self._form_lock = trio.Lock()  # One form at a time.
        self._bar: rich.progress.Progress | None = None
        self._last_line = -math.inf

    def run(self, options: HostOptions, work: Callable[[Host], Awaitable[T]]) -> T:
        """Run a command's work on a host whose servers' questions come to this terminal."""
        try:
            return on_host({**options, "elicit": self.elicit}, work)
        finally:
            self.clear()

    def progress(self, progress: Progress) -> None:
        message = output.one_line(progress.message)[:80]
        count = f"{progress.progress:g}" + (f"/{progress.total:g}" if progress.total else "")
        if self._form_lock.locked():
            return
        if sys.stderr.isatty():
            bar = self._bar = self._bar or _started_bar()
            done, total = progress.progress, progress.total or None
            bar.update(bar.task_ids[0], completed=done, total=total, description=f"{count} {message}")
        elif time.monotonic() - self._last_line >= _LINE_EVERY_S:
            self._last_line = time.monotonic()
            output.say(f"progress: {count} {message}".strip(), stderr=True)

    async def elicit(self, request: ElicitRequest) -> ElicitAnswer:
        async with self._form_lock:
            self.clear()
            output.say((f"{request.server} asks: ", "bold"), request.message, stderr=True, multiline=True)
            try:
                return await (_visit(request.url) if request.mode == "url" else _fill(request))
            except EOFError:
                output.say("\nCancelled: there is no more input.", stderr=True, multiline=True)
                return "cancel"

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _started_bar() -> "rich.progress.Progress":
    from rich import progress

    text = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.BarColumn(), progress.TimeElapsedColumn(), text)
    bar = progress.Progress(*columns, console=output.console(stderr=True), transient=True)
    bar.add_task("", total=None)
    bar.start()
    return bar


async def _visit(url: str) -> ElicitAnswer:
    host = urlsplit(url).hostname or ""
    output.say(f"  {url}", stderr=True)
    output.say("That address is on ", (host, "bold"), ".", stderr=True)
    if not host.isascii() or "xn--" in host:
        output.warn("that name has international letters, which can imitate another site's")
    if not url.lower().startswith("https:"):
        output.warn("the connection is not encrypted")
    if await _choose("Open it in your browser? [y/N] ", {"y": "yes", "n": "no"}, "n") == "n":
        return "decline"
    # With no terminal, no person is here to look at a browser.
    if not (
        sys.stdin.isatty() and await trio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)
    ):
        output.say("No browser was opened. Visit the address yourself.", stderr=True)
    await read_line("Press Enter when you have finished there. ")
    return "accept"


async def _fill(request: ElicitRequest) -> ElicitAnswer:
    actions, answers = {"y": "yes", "n": "no", "c": "cancel"}, dict[str, Any]()
    if request.fields:
        choice = await _choose("Answer? [Y]es, [n]o, [c]ancel: ", actions, "y")
    else:
        choice = await _choose("Agree? [y]es, [N]o, [c]ancel: ", actions, "n")
    while request.fields and choice in ("y", "e"):
        for name in request.fields:
            answers[name] = await _ask_field(request, name, answers.get(name))
        for name, value in form_content(request, answers).items():
            output.say(f"  {name} = {_shown(value)}", stderr=True)
        choice = await _choose("Send? [Y]es, [e]dit, [n]o, [c]ancel: ", actions | {"e": "edit"}, "y")
        if choice == "y":
            break
    return answers if choice == "y" else "decline" if choice == "n" else "cancel"


async def _ask_field(request: ElicitRequest, name: str, earlier: Any) -> Any:
    schema = request.fields[name]
    default = schema.get("default") if earlier is None else earlier
    choices = _choices(object_at(schema, "items") or schema)
    is_optional = default is None and name not in request.problems({})
    title, about = (output.one_line(text_at(schema, key)) for key in ("title", "description"))
    output.say((title or name, "bold"), about and f": {about}", stderr=True)
    for number, (_, label) in enumerate(choices, 1):
        output.say(f"  {number}. {label}", stderr=True)
    kind = text_at(schema, "type")
    hint = {"boolean": "y or n", "array": "several, with commas"}.get(kind) or text_at(schema, "format")
    hints = [hint or ("choose one" if choices else kind), "optional" * is_optional]
    prompt = f"({', '.join(filter(None, hints))})" + ("" if default is None else f" [{_shown(default)}]")
    while True:
        text = await read_line(f"  {output.one_line(prompt)}> ")
        value = _parsed(text, kind, choices) if text else default
        if not (problem := request.problems({name: value}).get(name)):
            return value
        output.say((f"  It {problem}.", "red"), stderr=True)


def _choices(schema: dict[str, Any]) -> list[tuple[Any, str]]:
    if titled := objects_at(schema, "oneOf") or objects_at(schema, "anyOf"):
        constants = (choice for choice in titled if "const" in choice)
        return [(choice["const"], text_at(choice, "title") or str(choice["const"])) for choice in constants]
    values, names = schema.get("enum"), schema.get("enumNames")
    if not isinstance(values, list):
        return []
    labels = names if isinstance(names, list) and len(names) == len(values) else values
    return list(zip(values, map(str, labels), strict=True))


def _parsed(text: str, kind: str, choices: list[tuple[Any, str]]) -> Any:
    """Parse a typed answer. If that fails it stays text, and the form's check says what is wrong."""
    if kind == "array":
        return [_parsed(part.strip(), "", choices) for part in text.split(",") if part.strip()]
    # A choice that is itself a number beats the choice in that place.
    spellings = {str(number): value for number, (value, _) in enumerate(choices, 1)}
    spellings |= {spelling.lower(): value for value, label in choices for spelling in (label, str(value))}
    if text.lower() in spellings:
        return next((value for value, _ in choices if value == text), spellings[text.lower()])
    if kind == "boolean":
        return YES_OR_NO.get(text.lower(), text)
    if kind in ("integer", "number"):
        with suppress(ValueError):
            return int(text)
        with suppress(ArithmeticError):
            if (number := Decimal(text)).is_finite():
                return parse_float(str(number))
    return text


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


async def _choose(prompt: str, words: dict[str, str], default: str) -> str:
    letters = {spelling: letter for letter, word in words.items() for spelling in (letter, word)}
    while (typed := (await read_line(prompt)).lower() or default) not in letters:
        pass
    return letters[typed]
