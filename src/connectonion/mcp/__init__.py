"""A remote's tools, offered to an MCP client over stdio. Needs the `mcp` extra."""
