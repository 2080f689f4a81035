"""Offer a pipe or a file to a remote command, and leave in it whatever the command does not read.

A file is read with `pread`, and its offset is set when the call ends. A pipe is copied with `tee(2)` and a socket with
MSG_PEEK, and those bytes are taken out only once the host says that the command has read them. That costs a round trip
for each piece, so past OFFERED_BYTES a pipe is simply read ahead.
"""

import os
import select
import socket
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from connectonion.core.errors import UsageError
from connectonion.protocol.frames import CHUNK_BYTES
from connectonion.protocol.stdin import OFFERED_BYTES, OutgoingStdin

GROUP_BYTES = 64 << 20  # a group's hosts start at different times, so all of its stdin is held


class OfferedStdin:
    """A descriptor as the stdin of one call, or `for_group` of several, each of which gets all of it.

    `close` it when they have ended. Positions count from where the descriptor stood at the start.
    """

    def __init__(self, fd: int, mode: int, *, for_group: bool = False) -> None:
        self.refusal: str | None = None  # why its calls cannot take stdin, if they cannot
        self._fd, self._is_for_group = fd, for_group
        self._peek = _peek_socket if stat.S_ISSOCK(mode) else _peek_pipe if stat.S_ISFIFO(mode) else None
        if self._peek is _peek_pipe and sys.platform != "linux":
            self._peek = None
        self._start: int | None = None  # a file's offset
        if not self._peek:
            with suppress(OSError):
                self._start = os.lseek(fd, 0, os.SEEK_CUR)
        self._lock = threading.Lock()  # held while the descriptor is used or waited for
        self._queues: list[OutgoingStdin] = []
        self._kept = bytearray()  # all that has been seen, for a group's later hosts
        self._seen = self._consumed = 0
        self._has_ended = False
        self._first = self._fetch() or b""
        self._is_short = self._has_ended  # the first piece is all of it

    def has_data(self, seconds: float = 0) -> bool:
        """Whether anything has come, after waiting this long for a writer that is slow to start."""
        if not (self._first or self._has_ended) and _poll([self._fd], seconds):
            self._first = self._fetch() or b""
            self._is_short = self._has_ended
        return bool(self._first)

    def begin(self, queue: OutgoingStdin) -> bool:
        """Give a call what was there at the start, so that it leaves with the request. True if more may come."""
        self._queues.append(queue)
        queue.refusal = self.refusal
        if self._first:
            queue.write(self._first)
        if self._is_short:
            queue.write(b"")
        return not self._is_short

    def rest(self, queue: OutgoingStdin, wait_until: Callable[[Callable[[], bool]], bool]) -> Iterator[bytes]:
        """The pieces after those of `begin`. `wait_until` blocks for a condition, and gives False if the call ends."""
        wake_read, wake_write = socket.socketpair()
        with wake_read, wake_write:
            queue.on_close.append(wake_write.close)
            while wait_until(lambda: not queue.taken < queue.written <= OFFERED_BYTES):
                piece = self._kept_piece(queue.written) or self._new_piece(queue, wake_read.fileno())
                if not piece:
                    return
                yield piece

    def close(self) -> bool:
        """Leave the descriptor just past what was read. True if it cannot be copied, and so lost bytes unread."""
        for queue in self._queues:
            queue.close()
        with self._lock, suppress(OSError):  # a launcher that has gone has taken its descriptor with it
            taken = max((queue.taken for queue in self._queues), default=0)
            if self._start is not None and taken:
                os.lseek(self._fd, self._start + taken, os.SEEK_SET)
            elif self._start is None:
                self._consume(taken)
                return self._consumed > 0 and not taken and not self._peek
        return False

    def _kept_piece(self, position: int) -> bytes:
        end = OFFERED_BYTES if position < OFFERED_BYTES else position + CHUNK_BYTES
        return bytes(self._kept[position:end])

    def _new_piece(self, queue: OutgoingStdin, wake: int) -> bytes:
        """Wait for the next piece. It is empty at the end of file, and once the call is over."""
        with self._lock:
            while not (queue.is_closed or (piece := self._kept_piece(queue.written)) or self._has_ended):
                if fetched := self._fetch():
                    return fetched
                if fetched is None:
                    _poll([self._fd, wake], None)
            return b"" if queue.is_closed else piece

    def _fetch(self) -> bytes | None:
        """What follows all that was seen, which some command must have read by now. None if it has not come yet."""
        self._check_group_limit()
        is_offer = self._seen < OFFERED_BYTES
        size = OFFERED_BYTES - self._seen if is_offer else CHUNK_BYTES
        if self._start is not None:
            piece = os.pread(self._fd, size, self._start + self._seen)
            is_last = len(piece) < size and not os.pread(self._fd, 1, self._start + self._seen + len(piece))
        else:
            self._consume(self._seen)
            if not (events := _poll([self._fd], 0)):
                return None
            try:
                if self._peek and is_offer:
                    is_empty = events == select.POLLHUP  # which spares an empty pipe the import of ctypes
                    piece = b"" if is_empty else self._peek(self._fd, size)
                else:
                    piece = os.read(self._fd, size)
                    self._consumed += len(piece)
            except BlockingIOError:  # another reader came first
                return None
            is_last = not piece or (len(piece) < size and bool(events & select.POLLHUP))
        self._seen += len(piece)
        if self._is_for_group:
            self._check_group_limit()
            self._kept += piece
        self._has_ended = is_last
        return piece

    def _check_group_limit(self) -> None:
        if self._is_for_group and self._seen > GROUP_BYTES:
            raise UsageError(
                f"a group takes up to {GROUP_BYTES >> 20} MiB of stdin, so the command was ended. Use `co cp`."
            )

    def _consume(self, position: int) -> None:
        """Take the bytes up to here, which were only copied so far, out of the pipe."""
        if position > self._consumed:
            if _poll([self._fd], 0):
                os.read(self._fd, position - self._consumed)
            self._consumed = position


def _poll(fds: list[int], seconds: float | None) -> int:
    """Wait until one of them can be read, and return the events that they have."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return sum(events for _, events in poller.poll(seconds and seconds * 1000))


def _peek_socket(fd: int, size: int) -> bytes:
    with socket.socket(fileno=os.dup(fd)) as copy:
        return copy.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT)


def _peek_pipe(fd: int, size: int) -> bytes:
    source, sink = os.pipe()
    try:
        copied = _tee()(fd, sink, size)
        return os.read(source, copied) if copied else b""
    finally:
        os.close(source)
        os.close(sink)


@cache
def _tee() -> Callable[[int, int, int], int]:
    """tee(2), without waiting. Python's `os` lacks it."""
    import ctypes

    function = ctypes.CDLL(None, use_errno=True).tee

    def tee(source: int, sink: int, size: int) -> int:
        if (copied := function(source, sink, ctypes.c_size_t(size), os.SPLICE_F_NONBLOCK)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(copied)

    return tee
