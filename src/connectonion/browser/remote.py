"""Run commands from an event loop: a host's for its callers, or the steps of a task in words."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from connectonion.browser import protocol
from connectonion.browser.client import READ_BYTES, DaemonClient, ended_early, not_answering
from connectonion.browser.protocol import NO_MODEL
from connectonion.browser_grammar.parser import BrowserCommand, parse, show_help
from connectonion.browser_grammar.url_policy import BrowserRefusal, parse_remote
from connectonion.core.command import CommandResult
from connectonion.core.errors import UsageError, UserError

RunStep = Callable[[Sequence[str]], Awaitable[CommandResult]]
DoTask = Callable[[str, RunStep], Awaitable[str]]
Authorize = Callable[[Sequence[str]], str | None]

_idle_connections: list[socket.socket] = []  # at most one, kept for the next command
_display = cache(protocol.display)


async def run_remote(
    args: Sequence[str],
    *,
    checked: BrowserCommand | None = None,
    caller: str,
    sites: Sequence[str] | None,
    cwd: str,
    read_stdin: Callable[[], Awaitable[bytes]],
    authorize: Authorize,
    do_task: DoTask | None = None,
    is_owner: bool = False,
) -> CommandResult:
    """What a host awaits in place of starting `co browser`. Cancelling it cancels the page command.

    `checked` is `args` as the gate parsed and allowed them. `authorize` is asked about every step that the gate has not
    seen, before any runs; a string is its refusal.
    """
    remote = {"caller": caller, "sites": None if sites is None else list(sites), "is_owner": is_owner}
    request = {"args": list(args), "cwd": cwd, "display": _display(), "remote": remote}
    try:
        command = checked or _parse(request)
        if command.wants_stdin:
            request = protocol.with_stdin(request, await read_stdin())
            command = _parse(request)
        if command is not checked:
            _authorize_steps(command, authorize)
        return await run(command, request, authorize, do_task)
    except (UserError, OSError) as error:
        return _failure(error)


async def run(
    command: BrowserCommand, request: dict[str, Any], authorize: Authorize | None, do_task: DoTask | None
) -> CommandResult:
    """Run the request, which is parsed as `command`. `authorize` is for the steps of a task in words."""
    if command.verb.name == "help":
        return CommandResult.of_text(show_help(command))
    if command.verb.name != "do":
        return await AsyncDaemonClient(command, request).send_async()
    if do_task is None:
        raise UserError(
            "a task in words needs an LLM, and none is configured. Set `model:` in .co/host.yaml and that provider's "
            "API key, or use the verbs of: co browser help",
            NO_MODEL,
        )
    answer = await do_task(command.args["task"], _step_runner(command, request, authorize))
    return CommandResult.of_text(json.dumps({"ok": True, "answer": answer}) if command.json else answer)


def _authorize_steps(command: BrowserCommand, authorize: Authorize | None) -> None:
    for step in command.steps:
        if authorize and (objection := authorize(step.words)) is not None:
            raise BrowserRefusal(objection)


def _parse(request: dict[str, Any]) -> BrowserCommand:
    args, stdin, remote = request["args"], protocol.stdin_of(request), request.get("remote")
    return parse_remote(args, stdin, remote["sites"]) if remote else parse(args, stdin)


def _step_runner(task: BrowserCommand, request: dict[str, Any], authorize: Authorize | None) -> RunStep:
    options = [f"--tab={task.tab or 'main'}", *(["--headless"] if task.headless else [])]
    options += [f"--who={task.who}"] if task.who else []

    async def run_step(words: Sequence[str]) -> CommandResult:
        step = {**request, "args": [*options, *words], "inline_images": True, "at_terminal": False}
        try:
            parsed = _parse(step)
            if parsed.wants_stdin:
                raise UsageError("a task has no stdin")
            for one in parsed.steps:
                if one.verb.name == "do" or not (one.verb.on_tab or one.verb.name == "help"):
                    raise UsageError(f"a task drives its own tab, and cannot use `{one.verb.name}`")
            _authorize_steps(parsed, authorize)
            return await run(parsed, step, None, None)
        except (UserError, OSError) as error:
            return _failure(error)

    return run_step


def _failure(error: UserError | OSError) -> CommandResult:
    return CommandResult.of_error(
        error if isinstance(error, UserError) else UserError(f"cannot reach the browser: {error}")
    )


class AsyncDaemonClient(DaemonClient):
    """Sends one request from an event loop, on the connection that the last request left, if there is one."""

    async def send_async(self) -> CommandResult:
        try:
            while True:
                kept = _idle_connections.pop() if _idle_connections else None
                reply = await self._exchange_async(kept)
                if reply is None and kept is None:
                    reply = await asyncio.to_thread(self._start_or_answer)
                if reply:
                    return reply
        except (TimeoutError, BlockingIOError):
            raise not_answering() from None

    async def _exchange_async(self, kept: socket.socket | None) -> CommandResult | None:
        """The reply, or None if no daemon accepted the request."""
        loop, received = asyncio.get_running_loop(), bytearray()
        with suppress(FileNotFoundError, ConnectionError), ExitStack() as closing:
            connection = closing.enter_context(kept or socket.socket(socket.AF_UNIX))
            async with asyncio.timeout(self._accept_seconds) as limit:
                if kept is None and not await self._connect(connection):
                    return None
                await loop.sock_sendall(connection, self._request)
                while chunk := await loop.sock_recv(connection, READ_BYTES):
                    received += chunk
                    if reply := protocol.decode_reply(received):
                        if not _idle_connections:
                            _idle_connections.append(connection)
                            closing.pop_all()
                        return reply
                    limit.reschedule(loop.time() + self._reply_seconds)
        if received:
            raise ended_early()
        return None

    async def _connect(self, connection: socket.socket) -> bool:
        """Whether a daemon greets."""
        connection.setblocking(False)
        connection.connect(self._path)  # a Unix socket connects at once, or not at all
        greeting = await asyncio.get_running_loop().sock_recv(connection, READ_BYTES)
        if greeting:
            protocol.check_greeting(greeting)
        return bool(greeting)
