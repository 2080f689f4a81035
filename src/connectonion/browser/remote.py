"""Run commands from an event loop: a host's for its callers, or the steps of a task in words."""

import asyncio
import json
import select
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, ClassVar

from connectonion.browser import protocol
from connectonion.browser.client import DaemonClient
from connectonion.browser.protocol import NO_MODEL
from connectonion.browser_grammar.callers import RemoteCaller
from connectonion.browser_grammar.parser import BrowserCommand, parse, show_help
from connectonion.browser_grammar.url_policy import BrowserRefusal, parse_remote
from connectonion.core.command import CommandResult
from connectonion.core.errors import UsageError, UserError
from connectonion.net.readiness import until_ready

RunStep = Callable[[Sequence[str]], Awaitable[CommandResult]]
DoTask = Callable[[str, RunStep], Awaitable[str]]
Authorize = Callable[[Sequence[str]], str | None]

_display = cache(protocol.display)


async def run_remote(
    args: Sequence[str],
    *,
    checked: BrowserCommand | None = None,
    caller: RemoteCaller,
    cwd: str,
    read_stdin: Callable[[], Awaitable[bytes]],
    authorize: Authorize,
    do_task: DoTask | None = None,
) -> CommandResult:
    """What a host awaits in place of starting `co browser`. Cancelling it cancels the page command.

    `checked` is `args` as the gate parsed and allowed them. `authorize` is asked about every step that the gate has not
    seen, before any runs; a string is its refusal.
    """
    request = {"cwd": cwd, "display": _display(), "remote": caller}
    try:
        command = checked or parse_remote(args, None, caller.url_policy)
        if command.wants_stdin:
            command = parse_remote(args, protocol.check_stdin(await read_stdin()), caller.url_policy)
        if command is not checked:
            _authorize_steps(command, authorize)
        return await run(command, request, authorize, do_task)
    except (UserError, OSError) as error:
        return _failure(error)


async def run(
    command: BrowserCommand, request: dict[str, Any], authorize: Authorize | None, do_task: DoTask | None
) -> CommandResult:
    """Run the command. `request` says who sends it, and from where. `authorize` is for the steps of a task."""
    if command.verb.name == "help":
        return CommandResult.of_text(show_help(command))
    if command.verb.name != "do":
        return await AsyncDaemonClient(command, request).ask()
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


def _step_runner(task: BrowserCommand, request: dict[str, Any], authorize: Authorize | None) -> RunStep:
    options = [f"--tab={task.tab or 'main'}", *(["--headless"] if task.headless else [])]
    options += [f"--who={task.who}"] if task.who else []

    async def run_step(words: Sequence[str]) -> CommandResult:
        args, caller = [*options, *words], request.get("remote")
        try:
            parsed = parse_remote(args, None, caller.url_policy) if caller else parse(args)
            if parsed.wants_stdin:
                raise UsageError("a task has no stdin")
            for one in parsed.steps:
                if one.verb.name == "do" or not (one.verb.on_tab or one.verb.name == "help"):
                    raise UsageError(f"a task drives its own tab, and cannot use `{one.verb.name}`")
            _authorize_steps(parsed, authorize)
            return await run(parsed, {**request, "inline_images": True, "at_terminal": False}, None, None)
        except (UserError, OSError) as error:
            return _failure(error)

    return run_step


def _failure(error: UserError | OSError) -> CommandResult:
    return CommandResult.of_error(
        error if isinstance(error, UserError) else UserError(f"cannot reach the browser: {error}")
    )


class AsyncDaemonClient(DaemonClient):
    """Sends one request from an event loop, on the connection that the last request left, if there is one."""

    _kept: ClassVar[list[socket.socket]] = []

    async def _until_ready(self, connection: socket.socket, event: int, seconds: float) -> None:
        await until_ready(connection.fileno(), to_write=event == select.POLLOUT, seconds=seconds)

    async def _call(self, slow: Callable[[], CommandResult | None]) -> CommandResult | None:
        return await asyncio.to_thread(slow)
