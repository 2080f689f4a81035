"""The MCP server: each request becomes a call on the one connection to the host."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import mcp.types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from connectonion import __version__
from connectonion.client.call import CallHandle, checked_timeout, new_request
from connectonion.client.connection import Connector
from connectonion.core.errors import UsageError, UserError
from connectonion.core.result import SHELL_TOOL, ExecResult
from connectonion.mcp.catalogue import JOB_INPUT, JOB_KILL, JOB_LIST, JOB_OUTPUT, Catalogue, Listing
from connectonion.mcp.jobs import Ending, Jobs
from connectonion.mcp.transcript import Transcript

_PROGRESS_GAP_SECONDS, _HEARTBEAT_SECONDS = 0.25, 5.0
_HOST_ARGUMENTS, _OWN_ARGUMENTS = ("command", "cwd", "description"), ("stdin", "timeout", "background", "tty")

Context = ServerRequestContext[Any]


class Bridge:
    """Serves one MCP client on stdio, for one host. `first_listing` is the host's answer, which is on its way."""

    def __init__(
        self,
        connector: Connector,
        name: str,
        first_listing: Future[Listing],
        *,
        timeout: float,
        ask: bool,
        log: Callable[[str], None],
    ) -> None:
        self._connector, self._timeout, self._ask = connector, timeout, ask
        self._catalogue = Catalogue(connector, first_listing, timeout=timeout, ask=ask, log=log)
        self._jobs = Jobs(connector, timeout)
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
        """Run one call. An unlisted tool is sent too, since the host's gate decides. Cancelling ends its processes."""
        transcript = Transcript()
        reporting = asyncio.create_task(_report_progress(context.session, transcript))
        try:
            return transcript.conclude(*await self._run(params.name, params.arguments or {}, transcript))
        except UserError as error:  # as a result, since a model reads those and can mend its arguments
            return transcript.conclude(ExecResult(None, "error", error=str(error), error_kind="failed"))
        finally:
            reporting.cancel()

    async def _run(self, name: str, args: dict[str, Any], transcript: Transcript) -> Ending:
        if name == SHELL_TOOL:
            return await self._run_command(args, transcript)
        if name not in (JOB_OUTPUT, JOB_INPUT, JOB_KILL, JOB_LIST) or self._catalogue.host_has(name):
            request = new_request(name, args, self._timeout, ask=self._ask)
            return await transcript.follow(CallHandle(self._connector, request, streamed=True)), ""
        if name == JOB_LIST:
            return await self._jobs.listing(transcript)
        job_id, wait = (_argument(args, "id", str, "text") or "").strip(), _seconds(args, "wait")
        if name == JOB_KILL:
            return await self._jobs.kill(job_id, transcript)
        if name == JOB_OUTPUT:
            return await self._jobs.output(job_id, wait, transcript)
        if (text := _argument(args, "text", str, "text")) is None:
            raise UsageError("`text` is missing: it is what to type")
        return await self._jobs.type(job_id, text, wait, transcript)

    async def _run_command(self, args: dict[str, Any], transcript: Transcript) -> Ending:
        """Call `bash`, less the arguments that are for this server and not for the host's tool."""
        stdin, timeout = _argument(args, "stdin", str, "text") or None, _seconds(args, "timeout")
        tty = _argument(args, "tty", bool, "true or false")
        is_job = _argument(args, "background", bool, "true or false") or tty
        is_scaled = timeout and timeout * 1000 == args["timeout"]
        note = f"[`timeout` was taken as milliseconds: {timeout:g} s]" if is_scaled else ""
        if timeout is None and not is_job:
            timeout = self._timeout
        if stdin and is_job and not tty:
            raise UsageError("a background job has no stdin. Read a file with `<`, or add tty=true to type the text.")
        if unknown := [name for name in args if name not in _HOST_ARGUMENTS + _OWN_ARGUMENTS]:
            known = ", ".join(_HOST_ARGUMENTS + _OWN_ARGUMENTS)
            raise UsageError(f"bash has no argument {unknown[0][:80]!r}. It has: {known}")
        args = {name: value for name, value in args.items() if name in _HOST_ARGUMENTS}
        request = new_request(SHELL_TOOL, args, timeout, stdin=stdin is not None, ask=self._ask)
        if tty:
            return await self._jobs.start_terminal(request, stdin, transcript), note
        if is_job:
            return await self._jobs.start(request, transcript), note
        result = await transcript.follow(CallHandle(self._connector, request, stdin=stdin, streamed=True))
        return result, note if result.error_kind == "timeout" else ""


def _seconds(args: dict[str, Any], name: str) -> float | None:
    """An optional time in seconds. A multiple of 1,000 is taken as milliseconds, which models' own tools use."""
    value: float | None = _argument(args, name, int | float, "a number of seconds")
    if not value:
        return value
    return checked_timeout(value // 1000 if value % 1000 == 0 else value)


def _argument(args: dict[str, Any], name: str, kind: Any, wanted: str) -> Any:
    """An optional argument of this type, which `wanted` names for the model."""
    value = args.get(name)
    if not isinstance(value, kind | None):
        raise UsageError(f"`{name}` must be {wanted}, not {repr(value)[:80]}")
    return value


async def _report_progress(session: ServerSession, transcript: Transcript) -> None:
    """Report the seconds so far and the latest line, for a silent call too, so that no client gives up on it."""
    started = time.monotonic()
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                await transcript.has_news.wait()
        transcript.has_news.clear()
        await session.report_progress(round(time.monotonic() - started, 3), message=transcript.last_line or None)
        await asyncio.sleep(_PROGRESS_GAP_SECONDS)
