"""Resources and prompts, as the host hands them to its callers."""

from dataclasses import dataclass, field
from typing import Any

from mcpledger.actors.codec.decoder import valid_unicode
from mcpledger.actors.codec.facts import object_at, text_at
from mcpledger.tools.values import ToolResult, objects_at


@dataclass(frozen=True)
class Resource:
    """A resource or a template that a server lists."""

    server: str
    uri: str  # Of a template, its RFC 6570 pattern.
    name: str
    description: str
    mime_type: str
    definition: dict[str, Any] = field(repr=False)  # As the server sent it.


@dataclass(frozen=True)
class Prompt:
    """A prompt that a server lists."""

    name: str  # mcp__server__prompt
    server: str
    description: str
    own_name: str  # The server's name for it.
    definition: dict[str, Any] = field(repr=False)

    @property
    def arguments(self) -> list[dict[str, Any]]:
        """In order, each with `name` and perhaps `description` and `required`."""
        return [item for item in objects_at(self.definition, "arguments") if text_at(item, "name")]


@dataclass(frozen=True)
class ResourceResult:
    """The contents of a resource."""

    raw: dict[str, Any]  # The MCP result.

    @property
    def contents(self) -> list[dict[str, Any]]:
        return objects_at(self.raw, "contents")

    @property
    def text(self) -> str:
        return valid_unicode("\n".join(filter(None, (text_at(part, "text") for part in self.contents))))


@dataclass(frozen=True)
class PromptResult:
    """The messages of a prompt that has been filled in."""

    raw: dict[str, Any]  # The MCP result.

    @property
    def messages(self) -> list[dict[str, Any]]:
        return objects_at(self.raw, "messages")

    @property
    def text(self) -> str:
        blocks = [block for message in self.messages for block in blocks_in(message)]
        return ToolResult({"content": blocks}).text


def blocks_in(source: ResourceResult | dict[str, Any]) -> list[dict[str, Any]]:
    """A resource's parts, or a prompt's message, as the blocks of a tool's result."""
    if isinstance(source, ResourceResult):
        return [{"type": "resource", "resource": part} for part in source.contents]
    return [source["content"]] if object_at(source, "content") else objects_at(source, "content")
