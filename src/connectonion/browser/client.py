"""The daemon's client. It blocks, so that `co browser` need not load asyncio. `remote` makes it wait on a loop."""

import json
import os
import select
import socket
import sys
import time
from functools import cached_property

from connectonion.browser import protocol
from connectonion.browser.protocol import NO_TAB
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.core.command import CommandResult
from connectonion.core.errors import UserError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from typing import Any, ClassVar

CLOSED = "Browser closed."
_READ_BYTES = 1 << 18
_START_SECONDS = 30
_ACCEPT_SECONDS = 8
_STEP_SECONDS = 119  # a little more than the daemon gives a step
_LOGIN_SECONDS = 115


class DaemonClient:
    """Sends one request to the daemon, which it starts if the command calls for that.

    The exchange is a coroutine that waits only in `_until_ready` and `_call`. Here both block, so it needs no loop.
    """

    _kept: "ClassVar[list[socket.socket] | None]" = None  # if a list, it keeps one connection for the next request

    def __init__(self, command: BrowserCommand, request: "dict[str, Any]") -> None:
        self._command = command
        self._give_up = time.monotonic() + _START_SECONDS
        # A new daemon has no tab but `main`, so a command for another would fail anyway.
        self._starts = request.get("as_tool", False) or any(
            step.verb.starts and (command.tab in (None, "main") or not step.verb.on_tab) for step in command.steps
        )
        self._request = protocol.line({**request, "command": protocol.encode_command(command), "starts": self._starts})
        if len(self._request) > protocol.MAX_REQUEST_BYTES:
            raise UserError(f"the command is over the {protocol.MAX_REQUEST_BYTES >> 20} MiB that `co browser` takes")
        # The daemon keeps each command to its time. These limits are for a daemon that has frozen.
        self._accept_seconds: float = _START_SECONDS if self._starts else _ACCEPT_SECONDS
        timeouts = (max(step.timeout or 0, command.timeout or 0) for step in command.steps)
        self._reply_seconds = sum(2 * seconds + _STEP_SECONDS for seconds in timeouts)

    @cached_property
    def _path(self) -> str:
        return protocol.socket_path()

    def send(self) -> CommandResult:
        reply = _finish(self.ask())
        assert reply
        return reply

    async def ask(self) -> CommandResult:
        try:
            while True:
                kept = self._kept.pop() if self._kept else None
                reply = await self._exchange(kept)
                if reply is None and kept is None:
                    reply = await self._call(self._start_or_answer)
                if reply:
                    return reply
        except (TimeoutError, BlockingIOError):
            raise UserError("the browser daemon does not answer. End it with: co browser close") from None

    def end_daemon(self) -> CommandResult:
        """Send a local `close`. A daemon that is frozen, or of another version, gets signals."""
        import signal

        from connectonion.browser import lifecycle

        closed = announce(self._command, CLOSED)
        if not os.path.exists(f"{self._path}.lock"):
            return closed
        signals = [signal.SIGKILL]
        self._accept_seconds = self._reply_seconds = 3
        try:
            _finish(self._exchange(None))
            if lifecycle.wait_until_gone(self._path, 9.5):
                return closed
        except UserError:
            signals.insert(0, signal.SIGTERM)
        except OSError:
            pass
        if not lifecycle.stop(self._path, *signals):
            raise UserError(f"the browser daemon does not end, even when killed. Its pid is in {self._path}.lock")
        lifecycle.end_orphan()
        return closed

    async def _exchange(self, kept: socket.socket | None) -> CommandResult | None:
        """The reply, or None if no daemon accepted the request."""
        connection, received = kept or socket.socket(socket.AF_UNIX), bytearray()
        try:
            if kept is None:
                connection.setblocking(False)
                connection.connect(self._path)  # a Unix socket connects at once, or not at all
                if not (greeting := await self._read(connection, self._accept_seconds)):
                    return None
                protocol.check_greeting(greeting)
            await self._write(connection)
            while chunk := await self._read(connection, self._reply_seconds if received else self._accept_seconds):
                received += chunk
                if reply := protocol.decode_reply(received):
                    if self._kept == []:
                        self._kept.append(connection)
                    return reply
        except (FileNotFoundError, ConnectionError):
            pass
        finally:
            if connection not in (self._kept or ()):
                connection.close()
        if received:
            raise UserError(f"the browser daemon ended before it answered. Its log is {protocol.log_path()}")
        return None

    async def _read(self, connection: socket.socket, seconds: float) -> bytes:
        await self._until_ready(connection, select.POLLIN, seconds)
        return connection.recv(_READ_BYTES)

    async def _write(self, connection: socket.socket) -> None:
        rest = memoryview(self._request)
        while rest:
            try:
                rest = rest[connection.send(rest) :]
            except BlockingIOError:
                await self._until_ready(connection, select.POLLOUT, self._accept_seconds)

    async def _until_ready(self, connection: socket.socket, event: int, seconds: float) -> None:
        poll = select.poll()
        poll.register(connection, event)
        if not poll.poll(min(seconds * 1000, 2**31 - 1)):
            raise TimeoutError

    async def _call(self, slow: "Callable[[], CommandResult | None]") -> CommandResult | None:
        return slow()

    def _start_or_answer(self) -> CommandResult | None:
        """With no daemon running, start one and return None, or answer a command that does not start one."""
        if not self._starts:
            return without_browser(self._command)
        if time.monotonic() > self._give_up:
            raise UserError(f"the browser daemon did not start. Its log is {protocol.log_path()}")
        from connectonion.browser import lifecycle

        lifecycle.start(self._path)
        time.sleep(0.02)
        return None


def _finish(exchange: "Coroutine[Any, Any, CommandResult | None]") -> CommandResult | None:
    """Run a coroutine that never suspends."""
    try:
        exchange.send(None)
    except StopIteration as finished:
        reply: CommandResult | None = finished.value
        return reply
    raise AssertionError("a blocking client has no event loop to wait on")


def ends_daemon(command: BrowserCommand) -> bool:
    return command.verb.name == "close" and command.tab in (None, "main")


def without_browser(command: BrowserCommand) -> CommandResult:
    """The answer to a command that starts no browser, when its caller has none open."""
    if ends_daemon(command):
        return announce(command, CLOSED)
    if command.verb.name == "status":
        state = "Browser: not running. Start it with: co browser go_to URL"
        return CommandResult.of_text(json.dumps({"running": False, "tabs": []}) if command.json else state)
    if command.verb.name == "tab ls":
        return CommandResult.of_text("[]") if command.json else CommandResult(stderr=b"note: no browser is open\n")
    if command.tab not in (None, "main"):
        raise UserError(f"no browser is open, so no tab is. Open it with: co browser tab open {command.tab}", NO_TAB)
    raise UserError("no browser is open. Start one with: co browser go_to URL", NO_TAB)


def announce(command: BrowserCommand, message: str) -> CommandResult:
    return CommandResult.of_text(json.dumps({"ok": True, "message": message}) if command.json else message)


def wait_for_enter(prompt: str, seconds: float | None) -> str:
    """Wait for the person who signs in by hand."""
    seconds = seconds or _LOGIN_SECONDS
    print(prompt, file=sys.stderr, flush=True)
    if not select.select([sys.stdin], [], [], seconds)[0] or not sys.stdin.readline():
        raise UserError(f"Enter was not pressed within {seconds:g} s. --timeout SECONDS allows longer.")
    return "Signed in; the profile keeps the login."
