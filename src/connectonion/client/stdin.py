"""Turn whatever a caller gives as stdin into pieces, and let go of a quiet source as soon as the call is over."""

import io
import os
import select
import socket
import stat
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import IO, TYPE_CHECKING

from connectonion.protocol.channel import ClientChannel
from connectonion.protocol.frames import CHUNK_BYTES

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Stdin = bytes | str | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes]


def pieces_of(stdin: Stdin, channel: ClientChannel, loop: "AbstractEventLoop | None") -> Iterator[bytes | str]:
    """An iterator for a thread to read, which may block."""
    if isinstance(stdin, bytes | bytearray | str):
        return iter([stdin])
    if isinstance(stdin, io.BufferedReader) and _is_live(stdin):
        return _as_it_comes(stdin, channel)
    if isinstance(stdin, io.TextIOWrapper) and _is_live(stdin.buffer):
        return iter(lambda: stdin.readline(CHUNK_BYTES), "")  # `read` would wait for all that it asked for
    if read := getattr(stdin, "read1", None) or (None if hasattr(stdin, "__aiter__") else getattr(stdin, "read", None)):
        return iter(lambda: read(CHUNK_BYTES) or b"", b"")
    if isinstance(stdin, AsyncIterable) and loop:
        return _from_loop(stdin, channel, loop)
    if isinstance(stdin, Iterable):
        return iter(stdin)
    raise TypeError(
        f"stdin must be bytes, text, a file or an iterable of bytes, and not {type(stdin).__name__}. "
        "An async iterable needs call_async or stream_async."
    )


def _is_live(file: object) -> bool:
    """Whether this is a pipe, a socket or a terminal, whose reads may wait for ever."""
    raw = getattr(file, "raw", None)
    if not isinstance(raw, io.FileIO) or raw.closed:
        return False
    mode = os.fstat(raw.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or raw.isatty()


def _as_it_comes(file: io.BufferedReader, channel: ClientChannel) -> Iterator[bytes]:
    """Wait outside of `read`, which holds the file's lock: closing the file would hang, and Python's exit abort."""
    fd, poller = file.fileno(), select.poll()
    was_blocking = os.get_blocking(fd)
    os.set_blocking(fd, False)
    try:
        buffered = file.read1(CHUNK_BYTES)
    finally:
        os.set_blocking(fd, was_blocking)
    yield buffered
    wake_read, wake_write = socket.socketpair()
    with wake_read, wake_write:
        channel.on_finish.append(wake_write.close)
        poller.register(fd, select.POLLIN)
        poller.register(wake_read, select.POLLIN)
        while not channel.is_finished and poller.poll() and not channel.is_finished:
            if not (piece := file.read1(CHUNK_BYTES)):
                return
            yield piece


def _from_loop(stdin: AsyncIterable[bytes], channel: ClientChannel, loop: "AbstractEventLoop") -> Iterator[bytes]:
    import asyncio
    from concurrent.futures import FIRST_COMPLETED, Future, wait

    source = aiter(stdin)
    finished: Future[bytes | None] = Future()
    channel.on_finish.append(lambda: finished.set_result(None))

    async def following() -> bytes | None:
        return await anext(source, None)

    while not channel.is_finished:
        coming = asyncio.run_coroutine_threadsafe(following(), loop)
        wait([coming, finished], return_when=FIRST_COMPLETED)
        if coming.cancel() or (piece := coming.result()) is None:
            return
        yield piece
