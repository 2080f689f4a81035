"""The MCP server: each request becomes a call on the one connection to the host."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from connectonion import __version__
from connectonion.client.call import CallHandle, new_request
from connectonion.client.connection import Connector
from connectonion.client.jobs import JobCall, kill_call, start_call
from connectonion.core.errors import UsageError, UserError
from connectonion.core.result import SHELL_TOOL, Chunk, ExecResult
from connectonion.mcp.catalogue import JOB_KILL, JOB_OUTPUT, Catalogue
from connectonion.mcp.transcript import Transcript
from mcp import types

_PROGRESS_GAP_SECONDS, _HEARTBEAT_SECONDS = 0.25, 5.0

Context = ServerRequestContext[Any]


class Bridge:
    """Serves one MCP client on stdio, for one host."""

    def __init__(
        self, connector: Connector, name: str, *, timeout: float, ask: bool, log: Callable[[str], None]
    ) -> None:
        self._connector, self._timeout, self._ask = connector, timeout, ask
        self._catalogue = Catalogue(connector, timeout=timeout, ask=ask, log=log)
        # For each job: how much of its output has been read, and the half characters that the model has yet to get.
        self._read: dict[str, tuple[int, list[Chunk]]] = {}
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
        """Tell the client that the tools changed. Newer clients subscribe, and older ones get a plain notification."""
        await self._subscribers.publish(ToolsListChanged())
        if self._session:
            await self._session.send_tool_list_changed()

    async def _list_tools(self, context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        self._session = context.session
        return types.ListToolsResult(tools=await self._catalogue.offer())

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        """Send any call on, listed or not, since the host's gate judges it. Cancelling ends the remote processes."""
        name, args, transcript = params.name, params.arguments or {}, Transcript()
        run = partial(_run, session=context.session, transcript=transcript)
        try:
            if name == SHELL_TOOL:
                call = self._command(args)
            elif name == JOB_OUTPUT and not self._catalogue.host_has(name):
                return transcript.conclude(*await self._read_job(args, run, transcript))
            elif name == JOB_KILL and not self._catalogue.host_has(name):
                call = kill_call(self._connector, _argument(args, "id", str, "text") or "")
            else:
                call = CallHandle(self._connector, new_request(name, args, self._timeout, ask=self._ask), streamed=True)
            return transcript.conclude(await run(call))
        except UserError as error:  # as a result, since a model reads those and can mend its arguments
            return transcript.conclude(ExecResult(None, "error", error=str(error), error_kind="failed"))

    def _command(self, args: dict[str, Any]) -> CallHandle:
        """The call for `bash`, less the arguments that are for this server and not for the host's tool."""
        stdin = _argument(args, "stdin", str, "text") or None
        timeout = _argument(args, "timeout", int | float, "a number of seconds")
        background = _argument(args, "background", bool, "true or false")
        if timeout is None and not background:
            timeout = self._timeout
        args = {name: value for name, value in args.items() if name not in ("stdin", "timeout", "background")}
        request = new_request(SHELL_TOOL, args, timeout, stdin=stdin is not None, ask=self._ask)
        if background:
            return start_call(self._connector, request, None)
        return CallHandle(self._connector, request, stdin=stdin, streamed=True)

    async def _read_job(
        self, args: dict[str, Any], run: Callable[[CallHandle], Awaitable[ExecResult]], transcript: Transcript
    ) -> tuple[ExecResult, str]:
        """Run the call that reads a job's new output, and return its result with a line about the job's state."""
        job_id = _argument(args, "id", str, "text") or ""
        wait = _argument(args, "wait", int | float, "a number of seconds")
        offset, unfinished = self._read.get(job_id, (0, []))
        for chunk in unfinished:
            transcript.add(chunk)
        call = JobCall(self._connector, job_id, offset=offset, follow=bool(wait), timeout=wait or self._timeout)
        result = await run(call)
        unfinished = [] if call.has_ended else transcript.take_unfinished()
        if call.exists and call.offset:
            self._read[job_id] = call.offset, unfinished
        if call.has_ended:
            return result, "[the job has ended, with success]" if result.ok else "[the job has ended]"
        if result.ok or (wait and call.exists and result.error_kind == "timeout"):
            return ExecResult(), "[the job is still running]"
        return result, ""


def _argument(args: dict[str, Any], name: str, kind: Any, wanted: str) -> Any:
    """An optional argument of this type, which `wanted` names for the model."""
    value = args.get(name)
    if not isinstance(value, kind | None):
        raise UsageError(f"`{name}` must be {wanted}, not {repr(value)[:80]}")
    return value


async def _run(call: CallHandle, session: ServerSession, transcript: Transcript) -> ExecResult:
    """Wait for a call, with its output going to the transcript and its progress to the client."""
    has_news = asyncio.Event()
    reporting = asyncio.create_task(_report_progress(session, transcript, has_news))
    try:
        async with aclosing(call.events_async()) as events:
            async for event in events:
                if isinstance(event, ExecResult):
                    result = event
                else:
                    transcript.add(event)
                    has_news.set()
    finally:
        reporting.cancel()
    return result


async def _report_progress(session: ServerSession, transcript: Transcript, has_news: asyncio.Event) -> None:
    """Report the seconds so far and the latest line, for a silent call too, so that no client gives up on it."""
    started = time.monotonic()
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                await has_news.wait()
        has_news.clear()
        await session.report_progress(round(time.monotonic() - started, 3), message=transcript.last_line or None)
        await asyncio.sleep(_PROGRESS_GAP_SECONDS)
