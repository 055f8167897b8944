"""The definitions of the tools that the host itself offers a model."""

from typing import Any

from mcpledger.tools.values import BUILT_IN, Tool

SEARCH = "ToolSearch"
WAIT_FOR_SERVERS = "WaitForMcpServers"
LIST_RESOURCES = "ListMcpResourcesTool"
READ_RESOURCE = "ReadMcpResourceTool"
WAIT_FOR_TASK = "WaitForMcpTask"
CANCEL_TASK = "CancelMcpTask"
RESULTS_MAX = 50


def _tool(name: str, description: str, *required: str, **properties: dict[str, Any]) -> Tool:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    # A search changes what is loaded, so calls that follow it in one message wait for it.
    hints = {"readOnlyHint": name in (LIST_RESOURCES, READ_RESOURCE)}
    return Tool(name, "", description, schema, name, {"name": name, "annotations": hints}, BUILT_IN)


_TEXT = {"type": "string"}
BUILT_INS = {
    tool.name: tool
    for tool in (
        _tool(
            SEARCH,
            "Find and load tools whose definitions are deferred. The query is keywords (a word after + must "
            "match), or select:name,name for exact names. What it finds can be called from your next turn.",
            "query",
            query=_TEXT,
            max_results={"type": "integer", "minimum": 1, "maximum": RESULTS_MAX, "default": 5},
        ),
        _tool(WAIT_FOR_SERVERS, "Wait for MCP servers that are still connecting, and report on them all."),
        _tool(
            LIST_RESOURCES,
            "List the resources and URI templates of all MCP servers, or of one.",
            server=_TEXT,
        ),
        _tool(READ_RESOURCE, "Read a resource from an MCP server.", "server", "uri", server=_TEXT, uri=_TEXT),
        _tool(
            WAIT_FOR_TASK, "Wait for the result of a call that went on in the background.", "task", task=_TEXT
        ),
        _tool(CANCEL_TASK, "Cancel a call that went on in the background.", "task", task=_TEXT),
    )
}
