"""The reverse role: a host offered to MCP clients as one server."""
