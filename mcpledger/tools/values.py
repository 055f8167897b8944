"""What the host hands to its callers."""

from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from mcpledger.actors.facts import object_at, text_at
from mcpledger.events.specs import Standing
from mcpledger.store.views import tool_count


def objects_at(value: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = value.get(key)
    return [one for one in found if isinstance(one, dict)] if isinstance(found, list) else []


@dataclass(frozen=True)
class ServerStatus:
    name: str
    scope: str
    transport: str
    state: str
    reason: str
    tools: int
    revision: str  # Of the protocol, once it has connected.


def status_of(name: str, standing: Standing) -> ServerStatus:
    spec, count = standing.spec, tool_count(standing)
    return ServerStatus(
        name, spec.scope, spec.transport, standing.state, standing.reason, count, standing.revision
    )


@dataclass(frozen=True)
class Tool:
    name: str  # What callers and models use.
    server: str
    description: str
    input_schema: dict[str, Any] = field(repr=False)
    own_name: str  # The server's name for it.
    definition: dict[str, Any] = field(repr=False)  # All that the server said of it.
    hash: str = field(repr=False)  # Of that definition.


@dataclass(frozen=True)
class Progress:
    progress: float
    total: float | None = None
    message: str = ""

    @classmethod
    def of(cls, params: dict[str, Any]) -> Self:
        done, total = (params.get(key) for key in ("progress", "total"))
        return cls(
            done if isinstance(done, int | float) else 0,
            total if isinstance(total, int | float) else None,
            text_at(params, "message"),
        )


@dataclass(frozen=True)
class ToolResult:
    raw: dict[str, Any]  # The MCP result.

    @property
    def content(self) -> list[dict[str, Any]]:
        return objects_at(self.raw, "content")

    @property
    def structured_content(self) -> Any:
        return self.raw.get("structuredContent")

    @property
    def is_error(self) -> bool:
        return self.raw.get("isError") is True

    @property
    def text(self) -> str:
        """All its text, a line between blocks. With none, its structured content as JSON."""
        texts = [
            text_at(block, "text") or text_at(object_at(block, "resource"), "text") for block in self.content
        ]
        if any(texts) or self.structured_content is None:
            return "\n".join(filter(None, texts))
        return msgspec.json.encode(self.structured_content).decode()
