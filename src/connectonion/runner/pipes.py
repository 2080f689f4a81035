"""Move bytes between a call and its commands' pipes, at the pace of the slower side."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable, Sequence
from contextlib import suppress

from connectonion.core.errors import CallError
from connectonion.core.output import Input, Output
from connectonion.core.tuning import PIPE_BYTES, WIDE_PIPE_BYTES, widen_pipe
from connectonion.helper import proctree
from connectonion.net.readiness import until_ready
from connectonion.protocol.frames import CHUNK_BYTES

TAIL_BYTES = 1000


class OutputPipe:
    """One stream of a line. Commands write to `fd`; while the reader is behind, the pipe fills and they wait.

    Negative `ends` stand for a pipe that a spawner holds, and may hand over to `read_from`.
    """

    def __init__(self, output: Output, stream: int, ends: Sequence[int] = ()) -> None:
        self._output, self._stream = output, stream
        self.source, self.fd = ends or os.pipe()
        self._read_bytes = PIPE_BYTES
        self.has_ended = True  # nothing more can be read from it
        self.tail = b""
        if self.source >= 0:
            self.read_from(self.source)

    def read_from(self, source: int) -> None:
        os.set_blocking(source, False)
        self.source, self.has_ended = source, False

    async def pump(self) -> None:
        """Pass output on as it comes, until cancelled. Raises CallError past a limit."""
        loop = asyncio.get_running_loop()
        while not self.has_ended:
            await self._output.wait_ready()
            loop.add_reader(self.source, self._on_readable, paused := loop.create_future())
            try:
                await paused
            finally:
                loop.remove_reader(self.source)
                if paused.done() and not paused.cancelled():
                    paused.result()  # a cancellation that came just after an error must not hide it

    def _on_readable(self, paused: asyncio.Future[None]) -> None:
        """Pass a chunk on from the loop's own callback, since waking a task for each would cost as much again."""
        if paused.done():
            return
        try:
            if self._output.ready:
                self._pass_one_chunk()
            if self.has_ended or not self._output.ready:
                paused.set_result(None)
        except Exception as error:
            paused.set_exception(error)

    def drain(self) -> bool:
        """Pass on what the pipe holds now, and say whether it held anything."""
        passed = 0
        while not self.has_ended and passed <= WIDE_PIPE_BYTES and (size := self._pass_one_chunk()):
            passed += size
        return passed > 0

    def pass_on(self, data: bytes) -> None:
        """Pass on what a spawner drained from the pipe. Like `drain`, it does not wait for the reader."""
        for start in range(0, len(data), CHUNK_BYTES):
            self._forward(data[start : start + CHUNK_BYTES])

    async def print(self, data: bytes, stream: int | None = None) -> None:
        """Pass on what the host itself prints, after what earlier commands wrote."""
        self.drain()
        for start in range(0, len(data), CHUNK_BYTES):
            await self._output.wait_ready()
            self._forward(data[start : start + CHUNK_BYTES], stream)

    def _forward(self, data: bytes, stream: int | None = None) -> None:
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        self._output.write(self._stream if stream is None else stream, data)

    def _pass_one_chunk(self) -> int:
        try:
            data = os.read(self.source, self._read_bytes)
        except BlockingIOError:
            return 0
        except OSError:  # a terminal reports its end as an error
            data = b""
        if not data:
            self.has_ended = True
            return 0
        self._forward(data)
        if len(data) == self._read_bytes < CHUNK_BYTES:
            self._read_bytes = CHUNK_BYTES
            widen_pipe(self.source)
        return len(data)


class InputPipe:
    """The stdin of a line. Commands read from `source`, which the host keeps open too, to see how much they leave."""

    def __init__(self, source: int, sink: int) -> None:
        self._source, self._sink = source, sink
        self._taken_in_the_end: int | None = None
        self._is_wide = False
        self.written = 0

    @property
    def taken(self) -> int:
        if self._taken_in_the_end is not None:
            return self._taken_in_the_end
        return self.written - int.from_bytes(fcntl.ioctl(self._source, termios.FIONREAD, bytes(4)), sys.byteorder)

    async def is_awaited(self) -> bool:
        if self.written or self._taken_in_the_end is not None:
            return self.taken == self.written
        return await asyncio.to_thread(proctree.is_read_awaited, os.fstat(self._source).st_ino)

    async def feed(self, stdin: Input) -> None:
        while data := await stdin.read():
            if len(data) > PIPE_BYTES and not self._is_wide:
                self._is_wide = True
                widen_pipe(self._sink)
            await write_all(self._sink, data, self._count)

    def settle(self) -> None:
        """Record how much the commands have read. Call it before the descriptors are closed."""
        self._taken_in_the_end = self.taken

    def _count(self, size: int) -> None:
        self.written += size


async def write_all(fd: int, data: bytes, count: Callable[[int], None] = lambda _: None) -> None:
    """Write all of `data`, or raise BrokenPipeError. No command may share `fd`, since it is made non-blocking."""
    os.set_blocking(fd, False)
    left = memoryview(data)
    while left:
        try:
            count(size := os.write(fd, left))
            left = left[size:]
        except BlockingIOError:
            await until_ready(fd, to_write=True)


async def read_all(fd: int, limit: int) -> bytes:
    """A command's stdin, for a command that runs inside the host."""
    data = b""
    while True:
        with suppress(PermissionError):  # a file or /dev/null cannot be polled, and never blocks
            await until_ready(fd)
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
