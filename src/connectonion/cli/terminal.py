"""Join this terminal to a remote one: raw mode, keys, resizes, the escape that leaves, and putting it all back."""

import os
import shlex
import signal
import sys
import termios
import threading
import time
import tty
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from connectonion.cli import starter
from connectonion.cli.common import note
from connectonion.cli.output.sinks import Streams
from connectonion.cli.reach import connector_for, route_words
from connectonion.client.call import CallHandle
from connectonion.client.connection import Connector
from connectonion.client.jobs import JobCall
from connectonion.client.terminal import on_terminal, terminal_call
from connectonion.core.errors import UNREACHABLE
from connectonion.core.result import CANCELLED, ExecResult, exit_status
from connectonion.core.terminal import ScreenModes, line_settings
from connectonion.core.text import printable, printable_lines
from connectonion.protocol.messages import Request, TerminalSize

_CONFIRM_SECONDS = 0.3  # for the host to hear that we leave
_END_OF_FILE = b"\x04"


def call_on_terminal(host: str, args: Namespace, request: Request, job: str | None, *, has_keys: bool = True) -> int:
    """Run a command line under a remote pseudo-terminal, and return the code that `co` exits with."""
    hold_resizes()
    connector = connector_for(host, args)
    driver = connector.after_handshake()  # before raw mode, so that Ctrl-C can stop the dialling
    if driver.failure:
        raise driver.failure
    request, keyboard = _on_this_terminal(request), _Keyboard(has_keys=has_keys)
    if job is not None:
        call: CallHandle = JobCall(connector, job, call=request, starts=True, stdin=keyboard.keys())
    else:
        call = terminal_call(
            connector, driver, request, lambda resumes: keyboard.keys(_END_OF_FILE if resumes else b"")
        )
    return _run(call, keyboard, None if job is None else [*route_words(args), host, job])


def attach_terminal(connector: Connector, job: str, caller: str | None, where: list[str]) -> int:
    """Attach to a job that has a terminal. `where` is what follows `co job attach` on the command line."""
    request, keyboard = _on_this_terminal(Request("", "", {})), _Keyboard(has_keys=True)
    return _run(JobCall(connector, job, call=request, caller=caller, stdin=keyboard.keys()), keyboard, where)


def hold_resizes() -> None:
    """Call this before any thread starts, so that only `_following_resizes` gets the signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])


def _on_this_terminal(request: Request) -> Request:
    settings = line_settings(0) if os.isatty(0) else {}
    if sys.getfilesystemencoding() == "utf-8":
        settings["IUTF8"] = 1  # or Backspace would take one byte off a character
    return on_terminal(request, os.environ.get("TERM"), _size(), settings)


def _run(call: CallHandle, keyboard: "_Keyboard", job_words: list[str] | None) -> int:
    streams, modes, unanswered = Streams(), ScreenModes(), threading.Event()
    keyboard.leave = lambda: _leave(call, unanswered)
    with _following_resizes(call), _raw_mode(modes), closing(call.events()) as events:
        for event in events:
            if isinstance(event, ExecResult):
                result = event
            elif event.stream == "stderr":  # a notice, since all of the command's own output is stdout
                streams.write(2, event.data.replace(b"\n", b"\r\n"))
            else:
                modes.watch(event.data)
                streams.write(1, event.data)
    if keyboard.has_left:
        if job_words:
            note(f"\nco: detached. The job runs on: {printable(shlex.join(['co', 'job', 'attach', *job_words]))}")
        elif unanswered.is_set() or call.channel.failure or not call.channel.was_sent:
            note("\nco: you left. The host may not have heard, so the command may run until it stops waiting for you")
        else:
            note("\nco: you left, which ends the terminal")
        return UNREACHABLE  # as ssh does, since the command's own code is not known
    if not result.ok and result.exit_code is None:
        note(printable_lines(str(result.error)))
    return exit_status(result)


def _leave(call: CallHandle, unanswered: threading.Event) -> None:
    """Tell the host, but do not wait long for one that may be out of reach."""
    call.cancel()
    deadline = time.monotonic() + _CONFIRM_SECONDS
    while call.is_running and time.monotonic() < deadline:
        time.sleep(0.01)
    if call.is_running:
        unanswered.set()
        call.step(lambda: call.channel.finish(CANCELLED))


class _Keyboard:
    """The keys that are typed, less the escapes. At a line's start, `~.` leaves and `~~` is one tilde, as in ssh."""

    def __init__(self, *, has_keys: bool) -> None:
        self.leave: Callable[[], None] = lambda: None
        self.has_left = False
        self._has_keys, self._is_terminal = has_keys, has_keys and os.isatty(0)
        self._is_line_start, self._holds_tilde = True, False

    def keys(self, last: bytes = _END_OF_FILE) -> Iterator[bytes]:
        """`last` follows the end of a pipe or a file. A terminal that ends was closed, which is to leave."""
        if not self._is_terminal:
            yield from iter(Streams().read, b"") if self._has_keys else ()
            yield last
            return
        with suppress(OSError):
            while not self.has_left and (typed := Streams().read()):
                yield self._without_escapes(typed)
        self.has_left = True
        self.leave()

    def _without_escapes(self, typed: bytes) -> bytes:
        keys = bytearray()
        for key in (typed[at : at + 1] for at in range(len(typed))):
            if self._holds_tilde and key == b".":
                self.has_left = True
                break
            if self._holds_tilde:
                keys += b"~" if key == b"~" else b"~" + key
            elif not (self._is_line_start and key == b"~"):
                keys += key
            self._holds_tilde, self._is_line_start = self._is_line_start and key == b"~", key in b"\r\n"
        return bytes(keys)


@contextmanager
def _raw_mode(modes: ScreenModes) -> Iterator[None]:
    """Pass every key on as it is typed, Ctrl-C included. Afterwards, undo what a program that was cut off switched."""
    starter.current.wait_to_set_modes()
    before = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        if before:
            tty.setraw(0, termios.TCSADRAIN)  # which keeps what was typed ahead
        yield
    finally:
        with suppress(OSError, termios.error):  # the terminal has gone
            if os.isatty(1):
                os.write(1, modes.switches(back=True))
            if before:
                termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> TerminalSize:
    for fd in (0, 1, 2):
        with suppress(termios.error):
            return termios.tcgetwinsize(fd)
    return 24, 80


@contextmanager
def _following_resizes(call: CallHandle) -> Iterator[None]:
    def follow() -> None:
        while signal.sigwait([signal.SIGWINCH]) and not ended.is_set():
            call.resize(_size())

    ended = threading.Event()
    threading.Thread(target=follow, name="co-resize", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        os.kill(os.getpid(), signal.SIGWINCH)
