"""An MCP server over streamable HTTP with JSON responses and no shell: PORT."""

import asyncio
import sys

from mcp.server import MCPServer

server = MCPServer("bench", log_level="ERROR")


@server.tool(structured_output=False)
async def noop() -> str:
    return "ok"


@server.tool(structured_output=False)
async def run(program: str) -> str:
    child = await asyncio.create_subprocess_exec(program, stdout=asyncio.subprocess.PIPE)
    return (await child.communicate())[0].decode()


server.run("streamable-http", port=int(sys.argv[1]), json_response=True)
