"""The pseudo-terminal that a line can run under."""

import asyncio
import os
import re
import termios
from collections.abc import Mapping, Sequence

from connectonion.core.output import Input, Output
from connectonion.core.terminal import apply_line_settings
from connectonion.protocol.frames import STDOUT
from connectonion.runner import pipes

_END_OF_FILE = b"\x04"
_REDRAW_SECONDS = 0.1
_LARGEST = 0xFFFF


class Terminal:
    """A caller's terminal: its kind and size, and the pseudo-terminal that stands for it while the line runs.

    All output arrives as stdout. Keys travel as stdin, so Ctrl-C is the byte 3, which the kernel turns into SIGINT.
    """

    def __init__(self, term: str, rows: int, columns: int, settings: Mapping[str, object] | None = None) -> None:
        # The name picks a file of the terminfo database, so it must not be a path.
        self.env = {"TERM": term if re.fullmatch(r"\w[\w.+-]{0,63}", term, re.ASCII) else "dumb"}
        self._master: int | None = None
        self._settings = settings
        self._size = (0, 0)
        self.resize(rows, columns)

    def resize(self, rows: int, columns: int) -> None:
        """Set the size, at any time. A running program gets SIGWINCH."""
        size = (max(0, min(rows, _LARGEST)), max(0, min(columns, _LARGEST)))
        if size != self._size:
            self._size = size
            self._apply_size()

    def _apply_size(self) -> None:
        if self._master is not None:
            termios.tcsetwinsize(self._master, self._size)

    def ask_for_redraw(self) -> None:
        """Make a full-screen program draw everything again, which many do only for a size that has changed."""
        rows, columns = self._size
        if self._master is not None and columns > 1:
            termios.tcsetwinsize(self._master, (rows, columns - 1))
            asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._apply_size)

    def attach(self, ends: Sequence[int], output: Output) -> pipes.OutputPipe:
        """Take over a new pseudo-terminal. The pipe that is returned owns its ends."""
        pipe = _Screen(output, STDOUT, ends)
        self._master = os.dup(pipe.source)  # the event loop watches each descriptor for one thing at a time
        self._apply_size()
        if self._settings:
            apply_line_settings(pipe.fd, self._settings)
        return pipe

    async def type(self, stdin: Input | None) -> None:
        """Pass the caller's keys on, and Ctrl-D after the last."""
        if self._master is not None:
            if stdin:
                await pipes.feed(stdin, self._master)
            await pipes.write_all(self._master, _END_OF_FILE)

    def close(self) -> None:
        """With the pipe closed too, this hangs up on whatever still uses the terminal."""
        if self._master is not None:
            os.close(self._master)
            self._master = None


class _Screen(pipes.OutputPipe):
    async def print(self, data: bytes, stream: int | None = None) -> None:
        """Print the host's own text with CR LF line ends. It does not pass the terminal, which would add the CR."""
        await super().print(data.replace(b"\n", b"\r\n"))
