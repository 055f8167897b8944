"""The gateway, which offers a host to MCP clients as one server."""
