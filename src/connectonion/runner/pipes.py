"""Move bytes between a call and its commands' pipes, at the pace of the slower side."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable
from contextlib import suppress

from connectonion.core.errors import CallError
from connectonion.core.output import Input, Output
from connectonion.protocol.frames import CHUNK_BYTES

_DEFAULT_PIPE_BYTES = 64 << 10
_TAIL_BYTES = 1000


class OutputPipe:
    """One stream of a line. Commands write to `fd`; while the reader is behind, the pipe fills and they wait."""

    def __init__(self, output: Output, stream: int, fail: Callable[[CallError], None]) -> None:
        self._output, self._stream, self._fail = output, stream, fail
        self._loop = asyncio.get_running_loop()
        self._source, self.fd = os.pipe()
        self._read_bytes = _DEFAULT_PIPE_BYTES
        self._watching = False
        self._resuming: asyncio.Task[None] | None = None
        self.tail = b""

    def watch(self) -> None:
        if not self._watching and not self._resuming:
            self._watching = True
            os.set_blocking(self._source, False)
            self._loop.add_reader(self._source, self._readable)

    def drain(self) -> None:
        """Pass on what the pipe holds now. Waiting for its end would hang on a child left in the background."""
        if waiting := int.from_bytes(fcntl.ioctl(self._source, termios.FIONREAD, b"\0\0\0\0"), sys.byteorder):
            self.forward(os.read(self._source, waiting))

    def forward(self, data: bytes, stream: int | None = None) -> None:
        self.tail = (self.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._output.write(self._stream if stream is None else stream, data)

    def close(self) -> None:
        self._unwatch()
        if self._resuming:
            self._resuming.cancel()
        os.close(self._source)
        os.close(self.fd)

    def _unwatch(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._source)

    def _readable(self) -> None:
        if self._output.ready:
            self._pass_one_chunk()
        else:
            self._unwatch()
            self._resuming = self._loop.create_task(self._resume())

    async def _resume(self) -> None:
        await self._output.wait_ready()
        self._resuming = None
        self.watch()
        self._pass_one_chunk()  # unasked, so that a busier call on the same socket cannot always get in first

    def _pass_one_chunk(self) -> None:
        try:
            data = os.read(self._source, self._read_bytes)
            self.forward(data)
        except BlockingIOError:
            return
        except CallError as error:
            self._unwatch()
            self._fail(error)
            return
        if len(data) == self._read_bytes < CHUNK_BYTES and sys.platform == "linux":
            self._read_bytes = CHUNK_BYTES
            with suppress(OSError):  # bulk output: fewer, larger chunks
                fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, 2 * CHUNK_BYTES)


async def write_all(fd: int, data: bytes) -> None:
    """Raises BrokenPipeError. The descriptor must be the host's alone, since it is made non-blocking."""
    loop = asyncio.get_running_loop()
    os.set_blocking(fd, False)
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(fd, left) :]
        except BlockingIOError:
            await _until(loop.add_writer, loop.remove_writer, fd)


async def read_all(fd: int, limit: int) -> bytes:
    """A command's stdin, for a command that runs inside the host."""
    loop = asyncio.get_running_loop()
    data = b""
    while True:
        with suppress(PermissionError):  # a file or /dev/null cannot be polled, and never blocks
            await _until(loop.add_reader, loop.remove_reader, fd)
        piece = os.read(fd, CHUNK_BYTES)
        if not piece:
            return data
        data += piece
        if len(data) > limit:
            raise CallError("limit", f"limit: this command takes at most {limit} bytes on stdin")


async def feed(stdin: Input, fd: int) -> None:
    with suppress(BrokenPipeError):
        while data := await stdin.read():
            await write_all(fd, data)


async def _until(add: Callable[[int, Callable[[], None]], None], remove: Callable[[int], object], fd: int) -> None:
    ready = asyncio.Event()
    add(fd, ready.set)
    try:
        await ready.wait()
    finally:
        remove(fd)
