"""Feed a call whatever its caller gives as stdin, and let go of a quiet source as soon as the call is over."""

import io
import os
import select
import socket
import stat
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Protocol

from connectonion.client.offer import OfferedStdin
from connectonion.core.errors import UsageError
from connectonion.core.result import Outcome
from connectonion.protocol.channel import ClientChannel
from connectonion.protocol.frames import CHUNK_BYTES
from connectonion.protocol.stdin import OutgoingStdin

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Stdin = bytes | str | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes] | OfferedStdin


class FedCall(Protocol):
    """What a feeder needs of its `CallHandle`."""

    resumes: bool
    channel: ClientChannel

    def step(self, step: Callable[[], None], *, at_once: bool = True) -> None: ...

    def cancel(self, outcome: Outcome) -> None: ...


class Feeder:
    """Moves a call's stdin into its `queue` on a thread, no faster than the host takes it."""

    def __init__(self, call: FedCall, stdin: Stdin, loop: "AbstractEventLoop | None") -> None:
        self.queue = queue = OutgoingStdin(resumes=call.resumes)
        self._changed = threading.Event()
        queue.on_change = self._changed.set
        self._thread: threading.Thread | None = None
        if isinstance(stdin, bytes) and len(stdin) <= CHUNK_BYTES:  # it needs no thread, and leaves with the request
            queue.write(stdin)
            queue.write(b"")
            return
        if not isinstance(stdin, OfferedStdin):
            pieces = _pieces_of(stdin, queue, loop)
        elif stdin.begin(queue):
            pieces = stdin.rest(queue, self._wait_until)
        else:
            return
        self._thread = threading.Thread(target=self._feed, args=(call, pieces), name="co-stdin", daemon=True)

    def start(self, call: FedCall) -> None:
        try:
            if self._thread:
                self._thread.start()
        except RuntimeError as error:
            _give_up(call, error)

    def _feed(self, call: FedCall, pieces: Iterator[bytes | str]) -> None:
        queue = self.queue
        try:
            for piece in pieces:
                data = piece.encode() if isinstance(piece, str) else piece
                for start in range(0, len(data), CHUNK_BYTES):
                    if not self._wait_until(lambda: queue.unsent_bytes < CHUNK_BYTES):
                        return
                    self._write(call, data[start : start + CHUNK_BYTES])
                if queue.is_closed:
                    return
        except UsageError as error:
            problem = str(error)
            call.step(lambda: call.channel.refuse(problem))
        except Exception as error:
            _give_up(call, error)
        else:
            if not queue.is_closed:
                self._write(call, b"")

    def _write(self, call: FedCall, data: bytes) -> None:
        self.queue.write(data)
        # Any step also sends what is queued: a key at once, since somebody waits for its echo.
        call.step(lambda: call.channel.check_stdin(), at_once=bool(call.channel.request.term))

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """False if the call ended first."""
        while not (self.queue.is_closed or condition()):
            self._changed.wait()
            self._changed.clear()
        return not self.queue.is_closed


def _give_up(call: FedCall, error: Exception) -> None:
    """Cancel, because an end of file would make the part look complete."""
    call.cancel(Outcome("failed", f"cancelled, because stdin could not be read: {error!r}"))


def _pieces_of(stdin: Stdin, queue: OutgoingStdin, loop: "AbstractEventLoop | None") -> Iterator[bytes | str]:
    """An iterator for a thread to read, which may block."""
    if isinstance(stdin, bytes | bytearray | str):
        return iter([stdin])
    if isinstance(stdin, io.BufferedReader) and _is_live(stdin):
        return _as_it_comes(stdin, queue)
    if isinstance(stdin, io.TextIOWrapper) and _is_live(stdin.buffer):
        return iter(lambda: stdin.readline(CHUNK_BYTES), "")  # `read` would wait for all that it asked for
    if read := getattr(stdin, "read1", None) or (None if hasattr(stdin, "__aiter__") else getattr(stdin, "read", None)):
        return iter(lambda: read(CHUNK_BYTES) or b"", b"")
    if isinstance(stdin, AsyncIterable) and loop:
        return _from_loop(stdin, queue, loop)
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


def _as_it_comes(file: io.BufferedReader, queue: OutgoingStdin) -> Iterator[bytes]:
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
        queue.on_close.append(wake_write.close)
        poller.register(fd, select.POLLIN)
        poller.register(wake_read, select.POLLIN)
        while not queue.is_closed and poller.poll() and not queue.is_closed:
            if not (piece := file.read1(CHUNK_BYTES)):
                return
            yield piece


def _from_loop(stdin: AsyncIterable[bytes], queue: OutgoingStdin, loop: "AbstractEventLoop") -> Iterator[bytes]:
    import asyncio
    from concurrent.futures import FIRST_COMPLETED, Future, wait

    source = aiter(stdin)
    finished: Future[bytes | None] = Future()
    queue.on_close.append(lambda: finished.set_result(None))

    async def following() -> bytes | None:
        return await anext(source, None)

    while not queue.is_closed:
        coming = asyncio.run_coroutine_threadsafe(following(), loop)
        wait([coming, finished], return_when=FIRST_COMPLETED)
        if coming.cancel() or (piece := coming.result()) is None:
            return
        yield piece
