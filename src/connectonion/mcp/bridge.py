"""The MCP server: each request becomes a call on the one connection to the host."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from connectonion import __version__
from connectonion.client.call import CallHandle, new_request
from connectonion.client.connection import Connector
from connectonion.core.errors import UserError
from connectonion.core.result import ExecResult
from connectonion.mcp.catalogue import Catalogue
from connectonion.mcp.transcript import Transcript
from mcp import MCPError, types

_PROGRESS_GAP_SECONDS, _HEARTBEAT_SECONDS = 0.25, 5.0

Context = ServerRequestContext[Any]


class Bridge:
    """Serves one MCP client on stdio, for one host."""

    def __init__(
        self, connector: Connector, name: str, *, timeout: float, ask: bool, log: Callable[[str], None]
    ) -> None:
        self._connector, self._timeout, self._ask = connector, timeout, ask
        self._catalogue = Catalogue(connector, ask=ask, log=log)
        self._subscribers = InMemorySubscriptionBus()
        self._session: ServerSession | None = None
        self._server = Server(
            "connectonion-exec",
            version=__version__,
            instructions=f"These tools run on the remote machine {name}, within a whitelist that its owner keeps.",
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._subscribers),
        )

    async def serve(self) -> None:
        """Serve until the client closes stdin."""
        options = self._server.create_initialization_options(NotificationOptions(tools_changed=True))
        watching = asyncio.create_task(self._catalogue.watch(self._announce_change))
        try:
            async with stdio_server() as (reader, writer):
                await self._server.run(reader, writer, options)
        finally:
            watching.cancel()
            self._connector.close()

    async def _announce_change(self) -> None:
        """Newer clients subscribe to changes, and older ones are told unasked. The SDK sends the one that applies."""
        await self._subscribers.publish(ToolsListChanged())
        if self._session:
            await self._session.send_tool_list_changed()

    async def _list_tools(self, context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        self._session = context.session
        try:
            return types.ListToolsResult(tools=await self._catalogue.offer())
        except UserError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        """The host's gate judges every call, listed or not. A cancelled request ends the remote processes."""
        try:
            request = new_request(params.name, params.arguments or {}, self._timeout, ask=self._ask)
        except UserError as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        transcript, has_news = Transcript(), asyncio.Event()
        reporting = asyncio.create_task(_report_progress(context.session, transcript, has_news))
        try:
            async with aclosing(CallHandle(self._connector, request, streamed=True).events_async()) as events:
                async for event in events:
                    if isinstance(event, ExecResult):
                        result = event
                    else:
                        transcript.add(event)
                        has_news.set()
        finally:
            reporting.cancel()
        return transcript.conclude(result)


async def _report_progress(session: ServerSession, transcript: Transcript, has_news: asyncio.Event) -> None:
    """The seconds so far, and the latest line. A silent call reports too, so that a client does not give up on it."""
    started = time.monotonic()
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                await has_news.wait()
        has_news.clear()
        await session.report_progress(round(time.monotonic() - started, 3), message=transcript.last_line or None)
        await asyncio.sleep(_PROGRESS_GAP_SECONDS)
