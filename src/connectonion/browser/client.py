"""The daemon's client, for `co browser` and for a host. It blocks, so that the command need not load asyncio."""

import json
import os
import select
import socket
import sys
import time
from contextlib import suppress

from connectonion.browser import protocol
from connectonion.browser.protocol import NO_TAB, BrowserReply
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.core.errors import UserError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CLOSED = "Browser closed."
_START_SECONDS = 30
_LOGIN_SECONDS = 115


class DaemonClient:
    """Sends one request to the daemon, which it starts if the command calls for that."""

    def __init__(self, command: BrowserCommand, request: "dict[str, Any]") -> None:
        self._command, self._request = command, request
        self._path = protocol.socket_path()
        self._connection: socket.socket | None = None
        self._is_cancelled = False

    def send(self) -> BrowserReply:
        command = self._command
        # A new daemon has no tab but `main`, so a command for another would fail anyway.
        starts = any(
            one.verb.starts and (command.tab in (None, "main") or not one.verb.on_tab) for one in command.steps
        )
        # The daemon keeps each command to its time. This limit is for a daemon that freezes meanwhile.
        reply_seconds = sum(2 * max(step.timeout or 0, command.timeout or 0) + 119 for step in command.steps)
        give_up = time.monotonic() + _START_SECONDS
        while time.monotonic() < give_up and not self._is_cancelled:
            try:
                reply = self._exchange(_START_SECONDS if starts else 8, reply_seconds)
            except (TimeoutError, BlockingIOError):
                raise UserError("the browser daemon does not answer. End it with: co browser close") from None
            if reply or not starts:
                return reply or _without_daemon(command)
            from connectonion.browser import lifecycle

            lifecycle.start(self._path)
            time.sleep(0.02)
        raise UserError(f"the browser daemon did not start. Its log is {protocol.log_path()}")

    def cancel(self) -> None:
        """Hang up, from any thread. The daemon then cancels the command."""
        self._is_cancelled = True
        if self._connection:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def end_daemon(self) -> BrowserReply:
        """Send a local `close`. A daemon that is frozen, or of another version, gets signals."""
        import signal

        from connectonion.browser import lifecycle

        closed = announce(self._command, CLOSED)
        if not os.path.exists(f"{self._path}.lock"):
            return closed
        signals = [signal.SIGKILL]
        try:
            self._exchange(greeting_seconds=3, reply_seconds=6.5)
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

    def _exchange(self, greeting_seconds: float, reply_seconds: float) -> BrowserReply | None:
        """None if no daemon took the request, which can therefore be sent again."""
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as incoming:
            self._connection = connection
            connection.settimeout(greeting_seconds)
            try:
                connection.connect(self._path)
                greeting = incoming.readline()
            except (FileNotFoundError, ConnectionError):
                return None
            if not greeting or self._is_cancelled:
                return None
            protocol.check_greeting(greeting)
            connection.settimeout(reply_seconds)
            try:
                connection.sendall(protocol.line(self._request))
                return BrowserReply.decode(incoming.read())
            except ConnectionError:
                return BrowserReply.decode(b"")


def ends_daemon(command: BrowserCommand) -> bool:
    return command.verb.name == "close" and command.tab in (None, "main")


def _without_daemon(command: BrowserCommand) -> BrowserReply:
    if ends_daemon(command):
        return announce(command, CLOSED)
    if command.verb.name == "status":
        state = "Browser: not running. Start it with: co browser go_to URL"
        return BrowserReply.of_text(json.dumps({"running": False, "tabs": []}) if command.json else state)
    if command.verb.name == "tab ls":
        return BrowserReply.of_text("[]") if command.json else BrowserReply(stderr=b"note: no browser is open\n")
    if command.tab not in (None, "main"):
        raise UserError(f"no browser is open, so no tab is. Open it with: co browser tab open {command.tab}", NO_TAB)
    raise UserError("no browser is open. Start one with: co browser go_to URL", NO_TAB)


def announce(command: BrowserCommand, message: str) -> BrowserReply:
    return BrowserReply.of_text(json.dumps({"ok": True, "message": message}) if command.json else message)


def wait_for_enter(prompt: str, seconds: float | None) -> str:
    """Wait for the person who signs in by hand."""
    seconds = seconds or _LOGIN_SECONDS
    print(prompt, file=sys.stderr, flush=True)
    if not select.select([sys.stdin], [], [], seconds)[0] or not sys.stdin.readline():
        raise UserError(f"Enter was not pressed within {seconds:g} s. --timeout SECONDS allows longer.")
    return "Signed in; the profile keeps the login."
