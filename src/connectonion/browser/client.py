"""The daemon's client. It blocks, so that `co browser` need not load asyncio. `remote` has one that does not."""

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
    from typing import Any

CLOSED = "Browser closed."
READ_BYTES = 1 << 18
_START_SECONDS = 30
_ACCEPT_SECONDS = 8
_STEP_SECONDS = 119  # a little more than the daemon gives a step
_LOGIN_SECONDS = 115


class DaemonClient:
    """Sends one request to the daemon, which it starts if the command calls for that."""

    def __init__(self, command: BrowserCommand, request: "dict[str, Any]") -> None:
        self._command, self._request = command, protocol.line(request)
        self._give_up = time.monotonic() + _START_SECONDS
        # A new daemon has no tab but `main`, so a command for another would fail anyway.
        self._starts = any(
            step.verb.starts and (command.tab in (None, "main") or not step.verb.on_tab) for step in command.steps
        )
        # The daemon keeps each command to its time. These limits are for a daemon that has frozen.
        self._accept_seconds: float = _START_SECONDS if self._starts else _ACCEPT_SECONDS
        timeouts = (max(step.timeout or 0, command.timeout or 0) for step in command.steps)
        self._reply_seconds = sum(2 * seconds + _STEP_SECONDS for seconds in timeouts)

    @cached_property
    def _path(self) -> str:
        return protocol.socket_path()

    def send(self) -> CommandResult:
        try:
            while True:
                if reply := self._exchange() or self._start_or_answer():
                    return reply
        except (TimeoutError, BlockingIOError):
            raise not_answering() from None

    def end_daemon(self) -> CommandResult:
        """Send a local `close`. A daemon that is frozen, or of another version, gets signals."""
        import signal

        from connectonion.browser import lifecycle

        closed = announce(self._command, CLOSED)
        if not os.path.exists(f"{self._path}.lock"):
            return closed
        signals = [signal.SIGKILL]
        self._accept_seconds, self._reply_seconds = 3, 6.5
        try:
            self._exchange()
            if lifecycle.wait_until_gone(self._path, 3):
                return closed
        except UserError:
            signals.insert(0, signal.SIGTERM)
        except OSError:
            pass
        if not lifecycle.stop(self._path, *signals):
            raise UserError(f"the browser daemon does not end, even when killed. Its pid is in {self._path}.lock")
        lifecycle.end_orphan()
        return closed

    def _exchange(self) -> CommandResult | None:
        """The reply, or None if no daemon accepted the request."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(self._accept_seconds)
            received = bytearray()
            try:
                connection.connect(self._path)
                if greeting := connection.recv(READ_BYTES):
                    protocol.check_greeting(greeting)
                    connection.sendall(self._request)
                    while chunk := connection.recv(READ_BYTES):
                        received += chunk
                        if reply := protocol.decode_reply(received):
                            return reply
                        connection.settimeout(self._reply_seconds)
            except (FileNotFoundError, ConnectionError):
                pass
        if received:
            raise ended_early()
        return None

    def _start_or_answer(self) -> CommandResult | None:
        """With no daemon running, start one and return None, or answer a command that does not start one."""
        if not self._starts:
            return _without_daemon(self._command)
        if time.monotonic() > self._give_up:
            raise UserError(f"the browser daemon did not start. Its log is {protocol.log_path()}")
        from connectonion.browser import lifecycle

        lifecycle.start(self._path)
        time.sleep(0.02)
        return None


def not_answering() -> UserError:
    return UserError("the browser daemon does not answer. End it with: co browser close")


def ended_early() -> UserError:
    return UserError(f"the browser daemon ended before it answered. Its log is {protocol.log_path()}")


def ends_daemon(command: BrowserCommand) -> bool:
    return command.verb.name == "close" and command.tab in (None, "main")


def _without_daemon(command: BrowserCommand) -> CommandResult:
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
