"""The daemon's process: it serves the socket that `lifecycle` hands over, runs each request, and ends when idle."""

import asyncio
import base64
import gc
import json
import logging
import os
import re
import signal
import socket
import sys
import time
from contextlib import nullcontext, suppress
from typing import Any, cast

import uvloop

from connectonion import __version__
from connectonion.browser import client, protocol
from connectonion.browser.chromium import Chromium, has_display, sandbox_state
from connectonion.browser.installed import find_program
from connectonion.browser.profile import Profile
from connectonion.browser.registry import TabEntry, TabRegistry, TabUser
from connectonion.browser.tab import Tab
from connectonion.browser.verbs.context import VerbContext, VerbResult, done, polling
from connectonion.browser.verbs.perform import LONGEST_SECONDS, perform
from connectonion.browser_grammar.parser import BrowserCommand, convert, parse, show_help
from connectonion.browser_grammar.url_policy import UrlPolicy
from connectonion.browser_grammar.verbs import usage
from connectonion.core.command import CommandResult
from connectonion.core.errors import BLOCKED, UsageError, UserError
from connectonion.core.text import parse_duration, printable

log = logging.getLogger(__name__)
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_IDLE_SECONDS = 3600
_UNUSED_SECONDS = 2  # for a daemon whose starter left before it asked for anything


class DaemonRequest:
    """One request, and its output so far."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.command = parse(fields["args"], protocol.stdin_of(fields))
        if fields.get("remote") and self.command.verb.name == "download" and not self.command.json:
            self.command.args.setdefault("path", "-")  # the file, since a path on the host is of no use from afar
        self.display: dict[str, str] = fields["display"]
        self.stdout: list[bytes] = []
        self.stderr: list[str] = []
        self.has_image = False
        self.arrived = time.monotonic()

    def user(self, step: BrowserCommand) -> TabUser:
        if remote := self.fields.get("remote"):
            return TabUser(remote["caller"], UrlPolicy.of(remote["sites"]), remote["is_owner"])
        who = self.command.who or step.who or self.fields.get("who")
        return TabUser(str(convert("who", who)) if who else None)

    def add(self, step: BrowserCommand, result: VerbResult) -> None:
        if step.json or self.command.json:
            self.stdout.append(f"{json.dumps(result.data, default=_base64)}\n".encode())
        elif result.file is not None:
            self.stdout.append(result.file)
        elif result.text:
            text = result.text if result.is_image else _escaped(result.text)
            self.stdout.append(f"{text}\n".encode(errors="replace"))
            self.has_image |= result.is_image

    def reply(self, error: UserError | None = None) -> CommandResult:
        errors = [*self.stderr, *([f"co: {error}"] if error else [])]
        stderr = "".join(f"{_escaped(line)}\n" for line in errors)
        code = error.exit_code if error else 0
        refusal = _escaped(str(error)) if code == BLOCKED else None
        return CommandResult(code, b"".join(self.stdout), stderr.encode(errors="replace"), self.has_image, refusal)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _escaped(text: str) -> str:
    """Spell out control characters, so that a page's text cannot drive the terminal that shows it."""
    return _TERMINAL_CONTROLS.sub(lambda control: printable(control[0]), text)


class RequestHandler:
    """Runs requests: it starts Chromium, answers the verbs that manage tabs, and queues the rest on their tab."""

    def __init__(self) -> None:
        self.registry = TabRegistry()
        self.chromium: Chromium | None = None
        self.closing = asyncio.Event()
        self.profile: Profile | None = None
        self.in_use = False  # a tab or Chromium has been opened. Until then the daemon ends with its last client.
        self._launch: asyncio.Task[Chromium] | None = None

    async def answer(self, fields: dict[str, Any]) -> CommandResult:
        try:
            request = DaemonRequest(fields)
        except UserError as error:
            return CommandResult.of_error(error)
        try:
            await self._run(request)
        except UserError as error:
            return request.reply(error)
        return request.reply()

    async def close(self) -> None:
        if self._launch:
            await asyncio.wait([self._launch], timeout=3)
        if self.chromium:
            await self.chromium.close()
        if self.profile:
            self.profile.release()

    async def _run(self, request: DaemonRequest) -> None:
        command = request.command
        if not any(step.verb.on_tab for step in command.steps):
            await self._run_steps(request, None)
            return
        entry = self.registry.find(command.tab or "main")
        with entry.used_by(request.user(command.steps[0]), command):
            await _take_turn(entry, LONGEST_SECONDS if command.timeout is None else max(command.timeout, 1))
            try:
                await self._run_steps(request, entry)
            finally:
                entry.queue.release()

    async def _run_steps(self, request: DaemonRequest, entry: TabEntry | None) -> None:
        for number, step in enumerate(request.command.steps, 1):
            try:
                if entry and step.verb.on_tab:
                    request.add(step, await self._on_page(request, step, entry))
                else:
                    request.add(step, await self._manage(request, step))
            except UserError as error:
                place = "" if step is request.command else f"step {number} ({step.verb.name}): "
                signature = f"\n{usage(step.verb.name)}" if isinstance(error, UsageError) else ""
                raise UserError(f"{place}{error}{signature}", error.exit_code) from None

    async def _on_page(self, request: DaemonRequest, step: BrowserCommand, entry: TabEntry) -> VerbResult:
        chromium = await self._browser(request, step)
        self.registry.find(entry.name)  # an earlier step may have closed it
        entry.tab = entry.tab or Tab(chromium, isolated=entry.isolated)
        fields, url_policy = request.fields, request.user(step).url_policy
        at_terminal = fields.get("at_terminal", False) and step is request.command
        inline_images = fields.get("inline_images", False)
        ctx = VerbContext(entry.tab, fields["cwd"], url_policy, request.command.timeout, inline_images, at_terminal)
        try:
            return await perform(ctx, step, time.monotonic() - request.arrived if step is request.command else 0)
        finally:
            # A tab that is still under no policy has notes about a page that a remote caller may not read.
            if url_policy is None or entry.tab.url_policy is not None:
                request.stderr += entry.tab.take_notes()

    async def _manage(self, request: DaemonRequest, step: BrowserCommand) -> VerbResult:
        user, name, args = request.user(step), step.verb.name, step.args
        tab = args.get("name") or request.command.tab
        if name == "tab open":
            self._lock_profile()
            entry = self.registry.open(tab, user, args.get("purpose"), args.get("needs", 0), bool(args.get("isolated")))
            self.in_use = True
            return VerbResult(entry.name, {"tab": entry.name})
        if name == "tab close" or (name == "close" and tab not in (None, "main")):
            return await self._close_tab(tab or "main", user)
        if name == "close":
            if user.url_policy is not None:  # a local `close` always works
                for entry in self.registry.entries.values():
                    entry.check_free_for(user)
            self.closing.set()
            return done(client.CLOSED)
        if name == "open_browser":
            return done(f"Browser open ({_mode(await self._browser(request, step))})")
        if name == "help":
            return done(show_help(step))
        rows = [entry.row(user) for entry in self.registry.entries.values()]
        return VerbResult(_table(rows), rows) if name == "tab ls" else self._status(rows)

    async def _close_tab(self, name: str, user: TabUser) -> VerbResult:
        entry = self.registry.remove(name, user)
        for task in entry.active.keys() - {asyncio.current_task()}:
            task.cancel()
        if entry.tab:
            await asyncio.shield(entry.tab.close())
        return done(f"Closed tab {name}")

    def _status(self, rows: list[dict[str, Any]]) -> VerbResult:
        facts = {
            "mode": _mode(self.chromium) if self.chromium else "no page yet",
            "pid": os.getpid(),
            "sandbox": sandbox_state(),
            "version": __version__,
        }
        lines = "".join(f"{name}: {value}\n" for name, value in facts.items())
        chromium_pid = self.profile.chromium_pid if self.profile and self.chromium else None
        data = {"running": True, **facts, "chromium_pid": chromium_pid, "tabs": rows}
        return VerbResult(f"Browser: running\n{lines}\n{_table(rows)}", data)

    def _lock_profile(self) -> Profile:
        """Lock the profile. Raises if that fails, or if no Chromium is installed."""
        find_program()
        self.profile = self.profile or Profile("daemon")
        return self.profile

    async def _browser(self, request: DaemonRequest, step: BrowserCommand) -> Chromium:
        """The running Chromium, started if need be. The first request decides whether it has a window."""
        asked = request.command.headless
        headless = bool(asked or step.headless) or not has_display(request.display)
        if self._launch is None:
            self._launch = asyncio.create_task(self._start(self._lock_profile(), headless, request.display))
        chromium = self.chromium or await asyncio.shield(self._launch)
        if asked is None:
            differs = step.verb.starts and chromium.headless and not headless
        else:
            differs = asked != chromium.headless
        if differs:
            request.stderr.append(
                f"note: the browser runs {_mode(chromium)}. To change that, first run: co browser close"
            )
        return chromium

    async def _start(self, profile: Profile, headless: bool, display: dict[str, str]) -> Chromium:
        try:
            self.chromium = await Chromium.start(profile, headless=headless, display=display)
        except UserError as error:
            log.error("%s\n%s", error, error.__cause__ or "")
            self._launch = None
            raise
        log.info("Chromium runs %s, pid %s", _mode(self.chromium), profile.chromium_pid)
        self.in_use = True
        self.chromium.context.on("close", lambda _: self.closing.set())
        return self.chromium


async def _take_turn(entry: TabEntry, seconds: float) -> None:
    """Acquire the tab's queue. A command that is alone on its tab has no wait to time."""
    try:
        async with asyncio.timeout(seconds) if len(entry.active) > 1 else nullcontext():
            await entry.queue.acquire()
    except TimeoutError:
        raise UserError(
            f"timed out after {seconds:g} s behind earlier commands on tab {entry.name!r}. "
            "Use another tab: co browser tab open"
        ) from None


def _mode(chromium: Chromium) -> str:
    return "headless" if chromium.headless else "headed"


def _table(rows: list[dict[str, Any]]) -> str:
    columns = ("tab", "url", "who", "purpose", "last_line", "last_at")
    lines = [[name.upper() for name in columns], *([printable(row[name] or "-") for name in columns] for row in rows)]
    return "\n".join("\t".join(line) for line in lines)


class Daemon:
    """Accepts connections, and answers their requests until there is a reason to end."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._path: str = listener.getsockname()
        self._handler = RequestHandler()
        self.closing = self._handler.closing
        self.clients: set[_Client] = set()
        self._commands: set[asyncio.Task[Any]] = set()
        self._closed = asyncio.Event()
        self._last_use = time.monotonic()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self.closing.set)
        server = await loop.create_unix_server(lambda: _Client(self), sock=self._listener, backlog=1024)
        log.info("listening on %s", self._path)
        log.info("ending: %s", await self._reason_to_end())
        server.close()
        with suppress(OSError):
            os.unlink(self._path)
        self.closing.set()
        for one in list(self.clients):
            one.close_if_idle()
        for command in self._commands:
            command.cancel()
        await self._handler.close()
        self._closed.set()
        async for _ in polling(1):  # for the last replies to leave
            if not self.clients:
                return

    async def answer(self, request: dict[str, Any]) -> CommandResult:
        """Run a request in the current task. Cancelling that gives a reply too."""
        command = asyncio.current_task()
        assert command is not None
        self._commands.add(command)
        try:
            reply = await self._handler.answer(request)
        except asyncio.CancelledError:
            what = "the browser" if self.closing.is_set() else "its tab"
            reply = CommandResult.of_error(UserError(f"the command was cancelled: {what} was closed"))
        except Exception as error:
            log.exception("a command failed")
            failure = UserError(f"the browser failed ({type(error).__name__}). See {protocol.log_path()}")
            reply = CommandResult.of_error(failure)
        self._commands.discard(command)
        self._last_use = time.monotonic()
        if not self._handler.in_use and not self._commands and reply.code:
            self.closing.set()  # it failed to start, and the next try may have better settings
        if self.closing.is_set():
            await self._closed.wait()
        return reply

    async def _reason_to_end(self) -> str:
        handler, idle_seconds = self._handler, _idle_seconds()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(handler.closing.wait(), 0.5)
                return "it was closed, or Chromium ended"
            if not os.path.exists(self._path):
                return "its socket was removed"
            if handler.chromium and handler.chromium.has_ended:
                return "Chromium ended"
            if self._commands or any(entry.holder for entry in handler.registry.entries.values()):
                self._last_use = time.monotonic()
            limit = idle_seconds if handler.in_use else _UNUSED_SECONDS
            has_window = handler.chromium and not handler.chromium.headless
            if limit and not has_window and time.monotonic() - self._last_use > limit:
                return "it was idle"


class _Client(asyncio.Protocol):
    """One connection to the daemon. It has one request at a time, and hanging up cancels that."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._received = bytearray()
        self._answering: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(protocol.greeting())
        self._daemon.clients.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._answering or self._daemon.closing.is_set() or len(self._received) > protocol.MAX_REQUEST_BYTES:
            self._transport.close()
        elif data.endswith(b"\n"):
            try:
                request = dict(json.loads(self._received.decode()))
            except (ValueError, TypeError, RecursionError):
                self._transport.close()
                return
            self._received.clear()
            self._transport.write(protocol.ACCEPTED)
            self._answering = asyncio.create_task(self._answer(request))

    def connection_lost(self, exc: Exception | None) -> None:
        self._daemon.clients.discard(self)
        if self._answering:
            self._answering.cancel()

    def close_if_idle(self) -> None:
        if not self._answering:
            self._transport.close()

    async def _answer(self, request: dict[str, Any]) -> None:
        reply = await self._daemon.answer(request)
        self._answering = None
        if not self._transport.is_closing():
            self._transport.write(protocol.encode_reply(reply))
        if self._daemon.closing.is_set():
            self._transport.close()


def _idle_seconds() -> float:
    given = os.environ.get("CO_BROWSER_IDLE", "").strip()
    seconds = parse_duration(given)
    if given and seconds is None:
        log.warning("CO_BROWSER_IDLE=%r is not a duration, so it is ignored", given)
    return _IDLE_SECONDS if seconds is None else seconds


def main() -> None:
    listener, lock = map(int, sys.argv[1:])
    for descriptor in (listener, lock):
        os.set_inheritable(descriptor, False)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s [%(process)d] %(message)s")
    gc.freeze()  # what the imports made lives for good, so no collection need look at it
    uvloop.new_event_loop().run_until_complete(Daemon(socket.socket(fileno=listener)).run())
    os._exit(0)  # a thread that is stuck in a name lookup must not keep the lock


if __name__ == "__main__":
    main()
