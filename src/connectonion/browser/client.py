"""Send one command to the daemon, with blocking calls and the standard library alone."""

import json
import socket
import time

from connectonion.browser import protocol
from connectonion.browser.protocol import NO_TAB, Reply
from connectonion.browser_grammar.parser import BrowserCommand, unknown_verb
from connectonion.browser_grammar.verbs import family, help_text
from connectonion.core.errors import UserError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CLOSED = "Browser closed."
START_SECONDS = 30
_CLOSE_GREETING_SECONDS = 3
_CLOSE_SECONDS = 6.5


def send(command: BrowserCommand, request: "dict[str, Any]") -> Reply:
    path = protocol.socket_path()
    if ends_daemon(command):
        return _close(command, request, path)
    give_up = time.monotonic() + START_SECONDS
    while time.monotonic() < give_up:
        try:
            reply = _exchange(path, request, greeting_seconds(command), reply_seconds(command))
        except (TimeoutError, BlockingIOError):
            raise protocol.frozen() from None
        if reply:
            return reply
        if not starts_daemon(command):
            return without_daemon(command)
        from connectonion.browser import lifecycle

        lifecycle.start(path)
        time.sleep(0.02)
    raise cannot_start()


def ends_daemon(command: BrowserCommand) -> bool:
    return command.verb.name == "close" and command.tab in (None, "main")


def starts_daemon(command: BrowserCommand) -> bool:
    """A new daemon has no tab but `main`, so a command for another would fail anyway."""
    return any(step.verb.starts and (command.tab in (None, "main") or not step.verb.on_tab) for step in command.steps)


def greeting_seconds(command: BrowserCommand) -> float:
    return START_SECONDS if starts_daemon(command) else 8


def reply_seconds(command: BrowserCommand) -> float:
    """The daemon keeps each command to its time. This is for a daemon that froze meanwhile."""
    return sum(2 * max(step.timeout or 0, command.timeout or 0) + 119 for step in command.steps)


def cannot_start() -> UserError:
    return UserError(f"the browser daemon did not start. Its log is {protocol.log_path()}")


def show_help(command: BrowserCommand) -> str:
    name = command.args.get("verb")
    if name and not family(name):
        raise unknown_verb(name)
    if command.json:
        verbs = family(name or "")
        return json.dumps(
            [{"verb": v.name, "usage": v.signature, "does": v.summary, "locked": v.locked} for v in verbs]
        )
    return help_text(name)


def without_daemon(command: BrowserCommand) -> Reply:
    if ends_daemon(command):
        return announce(command, CLOSED)
    if command.verb.name == "status":
        state = "Browser: not running. Start it with: co browser go_to URL"
        return Reply.of_text(json.dumps({"running": False, "tabs": []}) if command.json else state)
    if command.verb.name == "tab ls":
        return Reply.of_text("[]") if command.json else Reply(stderr=b"note: no browser is open\n")
    if command.tab not in (None, "main"):
        raise UserError(f"no browser is open, so no tab is. Open it with: co browser tab open {command.tab}", NO_TAB)
    raise UserError("no browser is open. Start one with: co browser go_to URL", NO_TAB)


def announce(command: BrowserCommand, message: str) -> Reply:
    return Reply.of_text(json.dumps({"ok": True, "message": message}) if command.json else message)


def _exchange(path: str, request: "dict[str, Any]", for_greeting: float, for_reply: float) -> Reply | None:
    """None if no daemon took the request, which can therefore be sent again."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as incoming:
        connection.settimeout(for_greeting)
        try:
            connection.connect(path)
            greeting = incoming.readline()
        except (FileNotFoundError, ConnectionError):
            return None
        if not greeting:
            return None
        protocol.check_greeting(greeting)
        connection.settimeout(for_reply)
        try:
            connection.sendall(protocol.line(request))
            return Reply.decode(incoming.read())
        except ConnectionError:
            return Reply.decode(b"")


def _close(command: BrowserCommand, request: "dict[str, Any]", path: str) -> Reply:
    """Ask first. A daemon that is frozen, or of another version, gets signals."""
    import os
    import signal

    from connectonion.browser import lifecycle

    if not os.path.exists(f"{path}.lock"):
        return announce(command, CLOSED)
    signals = [signal.SIGKILL]
    try:
        _exchange(path, request, _CLOSE_GREETING_SECONDS, _CLOSE_SECONDS)
        if lifecycle.wait_until_gone(path, 3):
            return announce(command, CLOSED)
    except UserError:
        signals.insert(0, signal.SIGTERM)
    except OSError:
        pass
    if not lifecycle.stop(path, *signals):
        raise UserError(f"the browser daemon does not end, even when killed. Its pid is in {path}.lock")
    lifecycle.end_orphan()
    return announce(command, CLOSED)
