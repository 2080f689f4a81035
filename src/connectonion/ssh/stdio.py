"""This process's stdin and stdout as one transport, which AsyncSSH takes as its `tunnel`.

asyncio's own pipe transports will not do. They make a system call for each SSH packet, and they take input for a
hang-up where both streams are one socket, as under libssh.
"""

import asyncio
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from connectonion.core.errors import UsageError
from connectonion.core.tuning import WIDE_PIPE_BYTES, widen_pipe

_STDIN, _STDOUT = 0, 1
_BULK_BYTES = 1 << 20  # the pipes are widened only after this much, since large pipes have a quota


def require_pipes() -> None:
    modes = [os.fstat(fd).st_mode for fd in (_STDIN, _STDOUT)]
    if not all(stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) for mode in modes):
        raise UsageError("--proxy speaks SSH over pipes, and is for ssh to start. Run: co ssh-config >> ~/.ssh/config")


class Stdio(asyncio.Transport):
    """All that is written in one turn of the event loop leaves in one system call."""

    _protocol: asyncio.Protocol

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._unsent, self._carried = bytearray(), 0
        self._is_closed = self._is_backlogged = False
        self.all_sent = asyncio.Event()

    async def create_connection(
        self, factory: Callable[[], asyncio.Protocol], *_: object
    ) -> tuple["Stdio", asyncio.Protocol]:
        os.set_blocking(_STDIN, False)
        os.set_blocking(_STDOUT, False)
        self._protocol = factory()
        self.resume_reading()
        self._protocol.connection_made(self)
        return self, self._protocol

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._unsent:
            self.all_sent.clear()
            self._loop.call_soon(self._send)
        self._unsent += data

    def pause_reading(self) -> None:
        self._loop.remove_reader(_STDIN)

    def resume_reading(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(_STDIN, self._receive)

    def close(self) -> None:
        """Read no more. What was written still leaves, since it may tell the client why."""
        if not self._is_closed:
            self._is_closed = True
            self.pause_reading()
            self._loop.call_soon(lambda: self._protocol.connection_lost(None))

    abort = close

    def _receive(self) -> None:
        try:
            data = os.read(_STDIN, WIDE_PIPE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._count(len(data))
            self._protocol.data_received(data)
        else:
            self.close()

    def _send(self) -> None:
        try:
            with suppress(BlockingIOError):
                del self._unsent[: (size := os.write(_STDOUT, self._unsent))]
                self._count(size)
        except OSError:
            self._unsent.clear()
            self.close()
        if not self._unsent:
            self.all_sent.set()
        if self._unsent and not self._is_backlogged:
            self._is_backlogged = True
            self._loop.add_writer(_STDOUT, self._send)
            self._protocol.pause_writing()
        elif self._is_backlogged and not self._unsent:
            self._is_backlogged = False
            self._loop.remove_writer(_STDOUT)
            self._protocol.resume_writing()

    def _count(self, size: int) -> None:
        if self._carried < _BULK_BYTES <= self._carried + size:
            widen_pipe(_STDIN)
            widen_pipe(_STDOUT)
        self._carried += size
