"""A remote's tools, offered to an MCP client over stdio. Needs the `mcp` extra."""

LISTING_SECONDS = 5  # how long a host gets to list its tools: some clients give a server only 10 s to start
