"""Which definitions one conversation has loaded. The list only grows at its end, so prompt caches hold."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from mcpledger.actors.codec.facts import object_at
from mcpledger.events.kinds import StoredEvent
from mcpledger.events.kinds.model import ToolsLoaded, ToolsOffered, ToolWithheld
from mcpledger.events.tokens import estimate_tokens
from mcpledger.toolbox.formats import Format
from mcpledger.toolbox.schemas import Schema, Unacceptable, adapt
from mcpledger.toolbox.state import SavedTool
from mcpledger.tools.values import Tool

_DEFINITION_TOKENS_MAX = 50_000


@dataclass(frozen=True)
class AdaptedTool:
    """A tool in one API's format."""

    tool: Tool
    definition: str = ""  # As JSON.
    schema: Schema = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    problem: str = ""  # Why the API would refuse it.

    @property
    def name(self) -> str:
        return self.tool.name

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.definition)


def adapt_tool(tool: Tool, form: Format, description_chars: int | None = None) -> AdaptedTool:
    is_for_gemini = form.name == "gemini"
    if is_for_gemini and not (tool.name[0].isalpha() or tool.name[0] == "_"):
        return AdaptedTool(tool, problem="its name must begin with a letter or an underscore")
    try:
        schema, note, aliases = adapt(tool.input_schema, form.schema_depth_max, is_for_gemini)
    except Unacceptable as error:
        return AdaptedTool(tool, problem=str(error))
    description = "\n\n".join(filter(None, (shortened(tool.description, description_chars), note)))
    definition = msgspec.json.encode(form.definition(tool.name, description, schema)).decode()
    if estimate_tokens(definition) > _DEFINITION_TOKENS_MAX:
        return AdaptedTool(tool, problem=f"its definition takes more than {_DEFINITION_TOKENS_MAX} tokens")
    return AdaptedTool(tool, definition, schema, aliases)


def is_for_model(tool: Tool) -> bool:
    """MCP Apps marks the tools that only a server's own user interface may call."""
    visibility = object_at(object_at(tool.definition, "_meta"), "ui").get("visibility")
    return visibility is None or "model" in (visibility if isinstance(visibility, list) else [visibility])


def shortened(text: str, chars_max: int | None) -> str:
    return text if chars_max is None or len(text) <= chars_max else text[: chars_max - 1] + "…"


class LoadedTools:
    """The tools that a conversation is offered, and those of them whose definitions its model has."""

    def __init__(
        self, number: int, form: Format, observe: Callable[[str, StoredEvent], None], saved: list[SavedTool]
    ) -> None:
        # A saved definition stands in until its server has listed the tool here.
        self.loaded = {
            old.name: AdaptedTool(Tool(old.name, old.server, "", {}, old.own_name, {}, ""), old.definition)
            for old in saved
        }
        self.offered: dict[str, AdaptedTool] = {}  # All that can be used now, loaded or not.
        self.withheld: dict[str, str] = {}
        self._number, self._form, self._observe = number, form, observe
        self._seen: set[str] = set()
        self._searched = dict.fromkeys(old.name for old in saved if old.is_searched)  # Least recent first.

    def save(self) -> list[SavedTool]:
        return [
            SavedTool(
                name, adapted.tool.server, adapted.tool.own_name, adapted.definition, name in self._searched
            )
            for name, adapted in self.loaded.items()
        ]

    def offer(self, tools: Iterable[AdaptedTool], is_upfront: Callable[[Tool], bool]) -> None:
        """Take in the present tools, and load those that need no search."""
        withheld_before, self.withheld, self.offered = self.withheld, {}, {}
        new_by_server: defaultdict[str, list[AdaptedTool]] = defaultdict(list)
        for adapted in tools:
            name, server, problem = adapted.name, adapted.tool.server, adapted.problem
            if not problem and (name in self.loaded or is_upfront(adapted.tool)) and not self._place(adapted):
                problem = f"this API takes {self._form.tools_max} tools at most; turn on tool search"
            if problem:
                self.withheld[name] = problem
                if withheld_before.get(name) != problem:
                    self._observe(server, ToolWithheld(self._number, name, problem))
                continue
            self.offered[name] = adapted
            if name not in self._seen:
                self._seen.add(name)
                new_by_server[server].append(adapted)
        for server, new in new_by_server.items():
            loaded = {adapted.name: adapted.tokens for adapted in new if adapted.name in self.loaded}
            tokens, all_tokens = sum(loaded.values()), sum(adapted.tokens for adapted in new)
            counts = (len(new) - len(loaded), tokens, all_tokens - tokens)
            self._observe(server, ToolsOffered(self._number, tuple(loaded), *counts))

    def load(self, names: list[str]) -> None:
        for name in filter(self._searched.__contains__, names):
            self._searched[name] = self._searched.pop(name)  # In use, so it is the last to give way.
        new_by_server: defaultdict[str, list[AdaptedTool]] = defaultdict(list)
        for name in names:
            if name not in self.loaded and self._place(self.offered[name]):
                self._searched[name] = None
                new_by_server[self.offered[name].tool.server].append(self.offered[name])
        for server, new in new_by_server.items():
            tokens = sum(adapted.tokens for adapted in new)
            self._observe(server, ToolsLoaded(self._number, tuple(adapted.name for adapted in new), tokens))

    def drop(self, name: str) -> None:
        self.loaded.pop(name, None)
        self._searched.pop(name, None)

    def _place(self, adapted: AdaptedTool) -> bool:
        """A changed definition keeps its place. In a full list, the least recent search result gives way."""
        if adapted.name not in self.loaded and len(self.loaded) >= self._form.tools_max:
            if not self._searched:
                return False
            self.drop(next(iter(self._searched)))
        self.loaded[adapted.name] = adapted
        return True
