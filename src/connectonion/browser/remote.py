"""Run commands from an event loop: a host's for its callers, or the steps of a task in words."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from connectonion.browser import protocol
from connectonion.browser.client import DaemonClient
from connectonion.browser.protocol import NO_MODEL, BrowserReply
from connectonion.browser_grammar.parser import BrowserCommand, parse, show_help
from connectonion.browser_grammar.url_policy import BrowserRefusal, parse_remote
from connectonion.core.errors import UsageError, UserError

RunStep = Callable[[Sequence[str]], Awaitable[BrowserReply]]
DoTask = Callable[[str, RunStep], Awaitable[str]]
Authorize = Callable[[Sequence[str]], str | None]

# Not asyncio's own few threads: a command holds one while it waits, and a slow tab must delay no other.
_threads = ThreadPoolExecutor(1024, "browser")


async def run_remote(
    args: Sequence[str],
    *,
    caller: str,
    sites: Sequence[str] | None,
    cwd: str,
    read_stdin: Callable[[], Awaitable[bytes]],
    authorize: Authorize,
    do_task: DoTask | None = None,
    is_owner: bool = False,
) -> BrowserReply:
    """What a host awaits in place of starting `co browser`. Cancelling it cancels the page command.

    `authorize` is asked about every step before any runs; a string is its refusal.
    """
    remote = {"caller": caller, "sites": None if sites is None else list(sites), "is_owner": is_owner}
    request = {"args": list(args), "cwd": cwd, "display": protocol.display(), "remote": remote}
    try:
        if _admit(request, None).wants_stdin:
            request = protocol.with_stdin(request, await read_stdin())
        return await run(request, authorize, do_task)
    except (UserError, OSError) as error:
        return _failure(error)


async def run(request: dict[str, Any], authorize: Authorize | None, do_task: DoTask | None) -> BrowserReply:
    command = _admit(request, authorize)
    if command.verb.name == "help":
        return BrowserReply.of_text(show_help(command))
    if command.verb.name != "do":
        return await _send(command, request)
    if do_task is None:
        raise UserError(
            "a task in words needs an LLM, and none is configured. Set `model:` in .co/host.yaml and that provider's "
            "API key, or use the verbs of: co browser help",
            NO_MODEL,
        )
    answer = await do_task(command.args["task"], _step_runner(command, request, authorize))
    return BrowserReply.of_text(json.dumps({"ok": True, "answer": answer}) if command.json else answer)


def _admit(request: dict[str, Any], authorize: Authorize | None) -> BrowserCommand:
    args, stdin, remote = request["args"], protocol.stdin_of(request), request.get("remote")
    command = parse_remote(args, stdin, remote["sites"]) if remote else parse(args, stdin)
    for step in command.steps:
        if authorize and (objection := authorize(step.words)) is not None:
            raise BrowserRefusal(objection)
    return command


def _step_runner(task: BrowserCommand, request: dict[str, Any], authorize: Authorize | None) -> RunStep:
    options = [f"--tab={task.tab or 'main'}", *(["--headless"] if task.headless else [])]
    options += [f"--who={task.who}"] if task.who else []

    async def run_step(words: Sequence[str]) -> BrowserReply:
        step = {**request, "args": [*options, *words], "inline_images": True, "at_terminal": False}
        try:
            if (parsed := _admit(step, None)).wants_stdin:
                raise UsageError("a task has no stdin")
            for one in parsed.steps:
                if one.verb.name == "do" or not (one.verb.on_tab or one.verb.name == "help"):
                    raise UsageError(f"a task drives its own tab, and cannot use `{one.verb.name}`")
            return await run(step, authorize, None)
        except (UserError, OSError) as error:
            return _failure(error)

    return run_step


def _failure(error: UserError | OSError) -> BrowserReply:
    return BrowserReply.of_error(
        error if isinstance(error, UserError) else UserError(f"cannot reach the browser: {error}")
    )


async def _send(command: BrowserCommand, request: dict[str, Any]) -> BrowserReply:
    client = DaemonClient(command, request)
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, client.send)
    finally:
        client.cancel()
