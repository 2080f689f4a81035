"""Where the daemon listens, and what goes over its socket.

The daemon greets with a line of JSON, and the client sends a request, which holds a parsed command, as another. The
daemon sends `ACCEPTED` before it runs the request, and then a line with the exit code and the lengths of the stdout and
stderr that follow. The client may then send its next request. A client that hangs up cancels its command.
"""

import binascii
import json
import os
import stat

from connectonion import __version__
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.browser_grammar.verbs import VERBS
from connectonion.core.command import CommandResult
from connectonion.core.errors import UserError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ACCEPTED = b" "  # JSON skips it as white space. A request that did not get it has not run, and can be sent again.
NO_TAB = 3
BUSY = 4
NO_MODEL = 5
MAX_STDIN_BYTES = 45 << 20  # which fits in a request, as base64
MAX_REQUEST_BYTES = 64 << 20
MAX_SOCKET_PATH = 100
_DISPLAY = ("DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "XDG_RUNTIME_DIR", "SSH_CONNECTION")


def encode_reply(reply: CommandResult) -> bytes:
    head = {"code": reply.code, "stdout": len(reply.stdout), "stderr": len(reply.stderr), "image": reply.image}
    return line(head | {"refusal": reply.refusal}) + reply.stdout + reply.stderr


def decode_reply(data: bytearray) -> CommandResult | None:
    """The reply, or None if part of it has yet to arrive."""
    start = data.find(b"\n") + 1
    if not start:
        return None
    head = json.loads(data[:start].decode())
    middle = start + head["stdout"]
    if len(data) < middle + head["stderr"]:
        return None
    return CommandResult(head["code"], bytes(data[start:middle]), bytes(data[middle:]), head["image"], head["refusal"])


def check_stdin(data: bytes) -> bytes:
    if len(data) > MAX_STDIN_BYTES:
        raise UserError(f"stdin is over the {MAX_STDIN_BYTES >> 20} MiB that `co browser` takes")
    return data


def encode_command(command: BrowserCommand) -> "dict[str, Any]":
    args = dict(command.args)
    if "content" in args:
        args["content"] = binascii.b2a_base64(args["content"]).decode()
    steps = [encode_command(step) for step in command.steps if step is not command]
    return {"verb": command.verb.name, "args": args, "options": command.options, "steps": steps}


def decode_command(fields: "dict[str, Any]") -> BrowserCommand:
    command = BrowserCommand(VERBS[fields["verb"]], fields["args"], fields["options"], ())
    if "content" in command.args:
        command.args["content"] = binascii.a2b_base64(command.args["content"])
    command.steps = [*map(decode_command, fields["steps"])] or command.steps
    return command


def line(message: "dict[str, Any]") -> bytes:
    return json.dumps(message).encode() + b"\n"


def greeting() -> bytes:
    return line({"version": __version__, "pid": os.getpid()})


def check_greeting(data: bytes) -> None:
    try:
        version = json.loads(data)["version"]
    except (ValueError, KeyError, TypeError):
        version = "unknown"
    if version != __version__:
        raise UserError(f"the browser daemon is version {version}, not {__version__}. End it with: co browser close")


def display() -> dict[str, str]:
    """The variables that name the caller's screen. The daemon may have been started without them."""
    return {name: os.environ[name] for name in _DISPLAY if name in os.environ}


def log_path() -> str:
    return os.path.expanduser("~/.co/browser.log")


def socket_path() -> str:
    """Where the daemon listens. By default it depends only on HOME, so ssh, cron and a desktop agree."""
    if given := os.environ.get("CO_BROWSER_SOCK"):
        path = os.path.abspath(given)
        if len(os.fsencode(path)) > MAX_SOCKET_PATH + 7:
            raise UserError("CO_BROWSER_SOCK is too long for a Unix socket. Choose a path of under 100 bytes.")
    else:
        path = os.path.expanduser("~/.co/browser/daemon.sock")
        if len(os.fsencode(path)) > MAX_SOCKET_PATH:
            from hashlib import sha256

            path = f"/tmp/co-browser-{os.getuid()}-{sha256(os.fsencode(path)).hexdigest()[:16]}/daemon.sock"
    _check_private(path, is_chosen=bool(given))
    return path


def _check_private(path: str, *, is_chosen: bool) -> None:
    """Refuse a path where another user could put a socket, which would be sent all that is typed into the browser."""
    folder = os.path.dirname(path)
    try:
        status = os.stat(folder) if is_chosen else os.lstat(folder)
        is_own = status.st_uid == os.getuid()
        is_private = is_own and not status.st_mode & 0o022
        is_like_tmp = status.st_uid == 0 and status.st_mode & stat.S_ISVTX  # nobody can replace another's file
        if is_own and not is_chosen and stat.S_ISDIR(status.st_mode) and status.st_mode & 0o077:
            os.chmod(folder, 0o700)
        elif not is_private and not (is_chosen and is_like_tmp):
            raise UserError(f"other users can change {folder}. Set CO_BROWSER_SOCK to a path in a private folder.")
        if os.lstat(path).st_uid != os.getuid():
            raise UserError(f"{path} is another user's. Set CO_BROWSER_SOCK to a path in a private folder.")
    except FileNotFoundError:
        pass
