"""`co shell` and `co call -t`: a command under a remote pseudo-terminal, with the local terminal in raw mode."""

import os
import re
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from connectonion.cli.common import Parser, note
from connectonion.cli.output.sinks import Streams, leave_on_signals
from connectonion.cli.reach import add_route_options, connector_for
from connectonion.client.call import CallHandle, new_request
from connectonion.client.connection import Connector
from connectonion.core.errors import UsageError
from connectonion.core.result import SHELL_TOOL, ExecResult, exit_status
from connectonion.core.text import printable_lines
from connectonion.protocol.messages import TERMINAL, Request, TerminalSize
from connectonion.state import remotes

_SHELL = "bash -l"
_MODE_SWITCH = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])")
# The modes that full-screen programs switch, each with the letter that puts it back: the cursor, the arrow keys, the
# alternate screen, the mouse and bracketed paste.
_MODES = {b"25": b"h"} | dict.fromkeys(b"1 47 1047 1049 1000 1002 1003 1004 1006 2004".split(), b"l")


def shell_parser() -> Parser:
    parser = Parser(
        "co shell",
        "Open bash on a host: a login if its whitelist gives you `bash`, or your sandbox if it gives you that.",
        "co shell box",
    )
    parser.add_argument("address", metavar="ADDRESS", help="an address, or a name")
    add_route_options(parser)
    return parser


def run_shell(argv: list[str]) -> int:
    args = shell_parser().parse_args(argv)
    if remotes.is_group(args.address):
        raise UsageError("a terminal is for one host, and not for a group")
    leave_on_signals()
    return call_on_terminal(connector_for(args.address, args), new_request(SHELL_TOOL, {"command": _SHELL}, None))


def call_on_terminal(connector: Connector, request: Request, *, has_keys: bool = True) -> int:
    """Run a command line under a remote pseudo-terminal, and return the code that `co` exits with."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])  # first, so that only `_follow_resizes` gets it
    if failure := connector.after_handshake().failure:  # before raw mode, so that Ctrl-C can stop the dialling
        raise failure
    streams, modes = Streams(), _ScreenModes()
    request = request._replace(kind=TERMINAL, stdin=True, term=os.environ.get("TERM", "dumb"), terminal_size=_size())
    call = CallHandle(connector, request, stdin=iter(streams.read, b"") if has_keys else b"", streamed=True)
    threading.Thread(target=_follow_resizes, args=(call,), name="co-resize", daemon=True).start()
    with _raw_mode(), closing(modes), closing(call.events()) as events:
        for event in events:
            if isinstance(event, ExecResult):
                result = event
            else:
                modes.watch(event.data)
                streams.write(1, event.data)
    if not result.ok and result.exit_code is None:
        note(printable_lines(str(result.error)))
    return exit_status(result)


class _ScreenModes:
    """Resets the screen modes that a remote program switched and did not reset, such as one that was cut off."""

    def __init__(self) -> None:
        self._now = dict(_MODES)
        self._tail = b""  # a switch may be cut in two by the end of a chunk

    def watch(self, data: bytes) -> None:
        data = self._tail + data
        for numbers, letter in _MODE_SWITCH.findall(data):
            self._now |= {number: letter for number in numbers.split(b";") if number in _MODES}
        self._tail = data[-48:]

    def close(self) -> None:
        switched = [b"\x1b[?" + number + usual for number, usual in _MODES.items() if self._now[number] != usual]
        if switched and os.isatty(1):
            with suppress(OSError):  # the terminal has gone
                os.write(1, b"".join(switched))


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Pass every key on as it is typed, Ctrl-C included."""
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)  # which keeps what was typed ahead
        yield
    finally:
        with suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> TerminalSize:
    for fd in (0, 1, 2):
        with suppress(termios.error):
            return termios.tcgetwinsize(fd)
    return 24, 80


def _follow_resizes(call: CallHandle) -> None:
    while signal.sigwait([signal.SIGWINCH]):
        call.step(lambda: call.channel.resize(_size()))
