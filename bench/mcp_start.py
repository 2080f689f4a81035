"""How long `co mcp` takes to list its tools, beside a server that imports the same SDK in the usual way."""

import json
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from bench.contenders import CO
from bench.measure import Figure, Sampler, check, compare, interleave
from support.hosts import Host

# The least that a server on the SDK does: it has one tool, and no host to ask.
_PLAIN_SERVER = """
import asyncio
from mcp import stdio_server, types
from mcp.server import Server

async def tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="bash", input_schema={"type": "object"})])

async def serve():
    server = Server("plain", on_list_tools=tools)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())

asyncio.run(serve())
"""
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}


def mcp_start(host: Host) -> list[Figure]:
    env = {**os.environ, "HOME": str(host.home)}
    servers = {
        "ours": _listing([CO, "mcp", host.address], env),
        "a plain SDK server": _listing([CO.with_name("python"), "-c", _PLAIN_SERVER], env),
    }
    return compare("`co mcp`, until it has listed its tools", "ms", interleave(servers, 10), {"a plain SDK server": 2})


def _listing(command: Sequence[str | Path], env: dict[str, str]) -> Sampler:
    def sample() -> list[float]:
        started = time.perf_counter()
        with subprocess.Popen(command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

            def send(**message: object) -> None:
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

            send(id=1, method="initialize", params=HELLO)
            server.stdout.readline()
            send(method="notifications/initialized")
            send(id=2, method="tools/list")
            tools = json.loads(server.stdout.readline())["result"]["tools"]
            taken = (time.perf_counter() - started) * 1000
        check(tools[0]["name"], "bash")
        return [taken]

    return sample
