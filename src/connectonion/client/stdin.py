"""Feed a call's stdin from a thread, which lets go of the source once the call is over."""

import io
import os
import select
import stat
import sys
import threading
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import IO, TYPE_CHECKING

from connectonion.client.calls import CallTable
from connectonion.client.pending import PendingCall
from connectonion.protocol.frames import CHUNK_BYTES

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Stdin = bytes | str | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes]

_TICK_SECONDS = 0.1  # how soon a quiet source is let go


def pieces_of(stdin: Stdin, call: PendingCall, loop: "AbstractEventLoop | None") -> Iterator[bytes | str]:
    if isinstance(stdin, bytes | bytearray | str):
        return iter([stdin])
    if isinstance(stdin, io.BufferedReader) and _is_live(stdin):
        return _as_it_comes(stdin, call)
    if isinstance(stdin, io.TextIOWrapper) and _is_live(stdin.buffer):
        return _text_as_it_comes(stdin)
    if read := getattr(stdin, "read1", None) or (None if hasattr(stdin, "__aiter__") else getattr(stdin, "read", None)):
        return iter(lambda: read(CHUNK_BYTES) or b"", b"")
    if not isinstance(stdin, AsyncIterable):
        return iter(stdin)
    if loop is None:
        raise TypeError("an async iterable as stdin needs call_async or stream_async")
    return _from_loop(stdin, call, loop)


def start_feeding(table: CallTable, call: PendingCall, pieces: Iterator[bytes | str]) -> None:
    try:
        threading.Thread(target=_feed, args=(table, call, pieces), name="co-stdin", daemon=True).start()
    except RuntimeError as error:
        _give_up(table, call, error)


def _feed(table: CallTable, call: PendingCall, pieces: Iterator[bytes | str]) -> None:
    try:
        for piece in pieces:
            if piece and not table.send_stdin(call, piece.encode() if isinstance(piece, str) else piece):
                return
    except Exception as error:  # an end of file here would pass a part off as the whole
        _give_up(table, call, error)
    else:
        table.send_stdin(call, b"")


def _give_up(table: CallTable, call: PendingCall, error: Exception) -> None:
    table.cancel(call, ("failed", f"cancelled, because stdin could not be read: {error!r}"))


def _is_live(file: object) -> bool:
    """A pipe, a socket or a terminal, whose reads may wait for ever."""
    raw = getattr(file, "raw", None)
    if not isinstance(raw, io.FileIO) or raw.closed:
        return False
    mode = os.fstat(raw.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or raw.isatty()


def _as_it_comes(file: io.BufferedReader, call: PendingCall) -> Iterator[bytes]:
    """Never waits inside a read: that holds the file's lock, so closing it would hang, and Python's exit abort."""
    fd, poller = file.fileno(), select.poll()
    poller.register(fd, select.POLLIN)
    was_blocking = os.get_blocking(fd)
    os.set_blocking(fd, False)
    try:
        buffered = file.read1(CHUNK_BYTES)
    finally:
        os.set_blocking(fd, was_blocking)
    yield buffered
    while not call.finished:
        if poller.poll(_TICK_SECONDS * 1000) and not call.finished:
            if not (piece := file.read1(CHUNK_BYTES)):
                return
            yield piece


def _text_as_it_comes(file: io.TextIOWrapper) -> Iterator[str]:
    """`read` waits until it has all that it was asked for, so ask for what has surely come, or else for a line."""
    import fcntl
    import termios

    while True:
        unread = int.from_bytes(fcntl.ioctl(file, termios.FIONREAD, bytes(4)), sys.byteorder)
        characters = min(unread // 4, CHUNK_BYTES)
        if not (piece := file.read(characters) if characters else file.readline(CHUNK_BYTES)):
            return
        yield piece


def _from_loop(stdin: AsyncIterable[bytes], call: PendingCall, loop: "AbstractEventLoop") -> Iterator[bytes]:
    import asyncio
    from concurrent.futures import wait

    source = aiter(stdin)

    async def following() -> bytes | None:
        return await anext(source, None)

    while not call.finished:
        coming = asyncio.run_coroutine_threadsafe(following(), loop)
        while not wait([coming], _TICK_SECONDS).done:
            if call.finished:
                coming.cancel()
                return
        if (piece := coming.result()) is None:
            return
        yield piece
