"""The `tools` of an Anthropic conversation, in which nothing that the model has seen ever changes.

A thinking block is bound to the `system`, `tools` and messages before it, and the API refuses every later
request if they differ. The exception is a tool with `defer_loading` to which no message refers yet. So the
first request fixes the tools that are loaded upfront, and every other definition reaches the model in a
message: as a `tool_reference`, or else as text.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

import msgspec

from mcpledger.toolbox.formats import Json
from mcpledger.toolbox.loaded_tools import AdaptedTool
from mcpledger.toolbox.state import FixedEntry, SavedFixedTools
from mcpledger.tools.values import BUILT_IN, Tool

# Each request carries the deferred definitions. Past these limits, a tool is added only once it is loaded.
_ENTRIES_MAX = 1_000
_CHARS_MAX = 1_000_000

CALL_BY_NAME = Tool(
    "CallMcpTool",
    "",
    "Call a tool whose definition came in a message, and which is not in your list of tools.",
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name"],
    },
    "CallMcpTool",
    {},
    BUILT_IN,
)


class FixedTools:
    """What was sent as `tools`, and which definition of each tool the model has."""

    def __init__(self, saved: SavedFixedTools) -> None:
        self.uses_references = saved.uses_references
        self._entries = {entry.name: entry for entry in saved.entries}
        self._described = saved.described  # Definitions that are in messages alone, for `CALL_BY_NAME`.

    @classmethod
    def starting_with(cls, upfront: Iterable[AdaptedTool], uses_references: bool) -> Self:
        entries = [FixedEntry(tool.name, False, tool.definition, tool.definition) for tool in upfront]
        return cls(SavedFixedTools(uses_references, entries, {}))

    def save(self) -> SavedFixedTools:
        """Of a tool that the model has not seen, only the place is kept."""
        entries = [e if e.known else FixedEntry(e.name, True) for e in self._entries.values()]
        return SavedFixedTools(self.uses_references, entries, self._described)

    def definitions(self) -> list[Json]:
        return [
            msgspec.json.decode(entry.definition) | ({"defer_loading": True} if entry.is_deferred else {})
            for entry in self._entries.values()
            if entry.definition
        ]

    def declare(self, offered: Mapping[str, AdaptedTool], is_hidden: Callable[[str], bool]) -> None:
        """Add new tools as deferred, and remove hidden ones that the model has not seen."""
        entries = self._entries = {
            name: entry
            for name, entry in self._entries.items()
            if entry.known or name in offered or not is_hidden(name)
        }
        chars = sum(len(entry.definition) for entry in entries.values())
        for name, tool in offered.items() if self.uses_references else ():
            if name not in entries and len(entries) < _ENTRIES_MAX and chars < _CHARS_MAX:
                entries[name] = FixedEntry(name, True)
            if name in entries and not entries[name].definition:
                entries[name].definition = tool.definition
                chars += len(tool.definition)

    def pin(self, tool: AdaptedTool) -> None:
        """A message is about to refer to this tool, so its entry can never change again."""
        entry = self._entries.get(tool.name)
        if self.uses_references and not (entry and entry.known):
            self._entries[tool.name] = FixedEntry(tool.name, True, tool.definition, tool.definition)

    def references(self, names: Iterable[str]) -> list[Json]:
        """The blocks that load these pinned tools. The API expands each to the definition in its entry."""
        entries = [self._entries[name] for name in names]
        for entry in entries:
            entry.known = entry.definition
        return [{"type": "tool_reference", "tool_name": entry.name} for entry in entries]

    def describe(self, tools: Iterable[AdaptedTool]) -> str:
        """These definitions as text for the model."""
        lines, unlisted = [], []
        for tool in tools:
            lines.append(tool.definition)
            if entry := self._entries.get(tool.name):
                entry.known = tool.definition
            else:
                self._described[tool.name] = tool.definition
                unlisted.append(tool.name)
        if unlisted:
            lines.append(f"Use {CALL_BY_NAME.name} to call {', '.join(unlisted)}.")
        return "\n".join(lines)

    def is_current(self, tool: AdaptedTool) -> bool:
        """Whether the model has this definition of the tool."""
        entry = self._entries.get(tool.name)
        return tool.definition == (entry.known if entry else self._described.get(tool.name))
