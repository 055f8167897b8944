"""Which definitions one conversation has loaded. The list only grows at its end, so prompt caches hold."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import msgspec

from mcpledger.actors.codec.facts import object_at
from mcpledger.events.kinds import Event
from mcpledger.events.kinds.model import ToolsLoaded, ToolsOffered, ToolWithheld
from mcpledger.events.tokens import estimate_tokens
from mcpledger.toolbox.formats import Format
from mcpledger.toolbox.schemas import Unacceptable, adapt
from mcpledger.tools.values import Tool

_DEFINITION_TOKENS_MAX = 50_000


@dataclass(frozen=True)
class AdaptedTool:
    """A tool in one API's format."""

    tool: Tool
    encoded: bytes
    aliases: dict[str, str]
    flaw: str = ""

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.encoded)


def show(tool: Tool, form: Format, description_chars: int | None = None) -> AdaptedTool:
    try:
        schema, note, aliases = adapt(tool.input_schema)
    except Unacceptable as error:
        return AdaptedTool(tool, b"", {}, str(error))
    description = "\n\n".join(filter(None, (shortened(tool.description, description_chars), note)))
    shown = AdaptedTool(tool, msgspec.json.encode(form.definition(tool.name, description, schema)), aliases)
    if shown.tokens > _DEFINITION_TOKENS_MAX:
        return AdaptedTool(tool, b"", {}, f"its definition takes more than {_DEFINITION_TOKENS_MAX} tokens")
    return shown


def shortened(text: str, chars_max: int | None) -> str:
    return text if chars_max is None or len(text) <= chars_max else text[: chars_max - 1] + "…"


class LoadedTools:
    def __init__(self, number: int, form: Format, observe: Callable[[str, Event], None]) -> None:
        self.loaded: dict[str, AdaptedTool] = {}
        self.offered: dict[str, AdaptedTool] = {}  # All that can be used now, loaded or not.
        self.withheld: dict[str, str] = {}
        self._number, self._form, self._observe = number, form, observe
        self._seen: set[str] = set()
        self._searched: dict[str, None] = {}  # Oldest first.

    def stock(self, tools: Iterable[AdaptedTool], defers: bool, eager: Collection[str]) -> None:
        """Take in the present tools. `eager` are the servers whose tools are never deferred."""
        before, self.withheld, self.offered = self.withheld, {}, {}
        news: defaultdict[str, list[AdaptedTool]] = defaultdict(list)
        for shown in tools:
            name, server = shown.tool.name, shown.tool.server
            is_marked = object_at(shown.tool.definition, "_meta").get("anthropic/alwaysLoad") is True
            is_wanted = not defers or is_marked or server in eager or name in self.loaded
            flaw = shown.flaw or ("" if not is_wanted or self._place(shown) else self._no_room)
            if flaw:
                self.withheld[name] = flaw
                if before.get(name) != flaw:
                    self._observe(server, ToolWithheld(self._number, name, flaw))
                continue
            self.offered[name] = shown
            if name not in self._seen:
                self._seen.add(name)
                news[server].append(shown)
        for server, fresh in news.items():
            loaded = {one.tool.name: one.tokens for one in fresh if one.tool.name in self.loaded}
            tokens, all_tokens = sum(loaded.values()), sum(one.tokens for one in fresh)
            counts = (len(fresh) - len(loaded), tokens, all_tokens - tokens)
            self._observe(server, ToolsOffered(self._number, tuple(loaded), *counts))

    def load(self, names: Iterable[str]) -> None:
        news: defaultdict[str, list[AdaptedTool]] = defaultdict(list)
        for name in names:
            if name not in self.loaded and self._place(self.offered[name]):
                self._searched[name] = None
                news[self.offered[name].tool.server].append(self.offered[name])
        for server, fresh in news.items():
            tokens = sum(one.tokens for one in fresh)
            self._observe(server, ToolsLoaded(self._number, tuple(one.tool.name for one in fresh), tokens))

    def drop(self, name: str) -> None:
        self.loaded.pop(name, None)
        self._searched.pop(name, None)

    @property
    def _no_room(self) -> str:
        return f"this API takes {self._form.tools_max} tools at most; turn on tool search"

    def _place(self, shown: AdaptedTool) -> bool:
        """A changed definition keeps its place. In a full list, the oldest search result gives way."""
        if shown.tool.name not in self.loaded and len(self.loaded) >= self._form.tools_max:
            if not self._searched:
                return False
            self.drop(next(iter(self._searched)))
        self.loaded[shown.tool.name] = shown
        return True
