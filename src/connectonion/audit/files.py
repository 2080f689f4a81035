"""The log's files. A record costs one `stat` and one `write`, and survives `kill -9` without an `fsync`."""

import errno
import logging
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from connectonion.audit import room
from connectonion.audit.layout import archive_numbers, archive_path, current_path
from connectonion.core import store

KEEP_SECONDS = 30 * 86400  # nothing that a guest does removes a younger record
_RESERVE_BYTES = 128 << 10  # allocated past the file's end, for the records that a full disk must still take
_HELD_BYTES = 4 << 20
_log = logging.getLogger("connectonion")


class LogFiles:
    """Appends lines, from any thread. It rotates at `file_bytes`, and keeps at least `archives` full files.

    `gap` gives the line with which a file begins after the one before it was deleted, emptied or replaced.
    """

    def __init__(self, project: str, file_bytes: float, archives: int, gap: Callable[[], str]) -> None:
        self._project, self._path = project, current_path(project)
        self._file_bytes, self._archives, self._gap = file_bytes, archives, gap
        self._lock = threading.Lock()
        self._fd = -1
        self._opened: tuple[int, ...] = ()
        self._known_size = 0  # at which the file is known to end with a whole line
        self._allocated = 0  # the size up to which it needs no more room from the disk
        self._held: list[str] = []  # urgent lines that even the reserve could not take
        self._admins_bytes = 0  # what the calls of the owner and admins have added to this file
        self._open()
        with suppress(OSError):
            self._reserve(os.fstat(self._fd).st_size)

    def append(self, line: str, *, is_urgent: bool, by_admin: bool = False) -> None:
        """Raises OSError if the line cannot be written. A full disk refuses no urgent line."""
        with self._lock:
            try:
                self._prepare(len(line), is_urgent)
                self._write(line)
            except OSError as error:
                if not is_urgent or error.errno not in room.FULL or sum(map(len, self._held)) > _HELD_BYTES:
                    raise
                self._held.append(line)
                _log.warning("the disk is full, so this record waits in memory for room in the audit log: %s", line)
            if by_admin:
                self._admins_bytes += len(line)

    def check(self) -> None:
        """Write any line that waits for room. Raises OSError if a line that is not urgent would be refused."""
        with self._lock:
            self._prepare(0, is_urgent=False)

    def close(self) -> None:
        with self._lock:
            if self._held:
                with suppress(OSError):
                    self._prepare(0, is_urgent=True)
            self._release()

    def _prepare(self, length: int, is_urgent: bool) -> None:
        """Reopen or rotate the file if need be. An open file takes writes even after it was deleted, so `stat` it."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            status = None
        before, size_before = self._opened, self._known_size
        if status is None or _identity(status) != before:
            status = self._open()
        if before and (before[:2] != self._opened[:2] or status.st_size < size_before):
            self._allocated = 0
            self._mend_tail(status.st_size)
            self._write(self._gap())
        elif status.st_size >= self._file_bytes and room.free_bytes(self._path) > 2 * _RESERVE_BYTES:
            self._rotate()  # not on a full disk, where the new file could get no reserve
        elif status.st_size != self._known_size:
            self._mend_tail(status.st_size)
        if self._known_size + length + _RESERVE_BYTES > self._allocated:
            try:
                self._reserve(self._known_size + length)
            except OSError:
                if not is_urgent:
                    raise
        while self._held:
            self._write(self._held[0])
            del self._held[0]

    def _reserve(self, size: int) -> None:
        """Make sure of room for the file to reach this size, and for the reserve after it."""
        wanted = size + _RESERVE_BYTES + room.LOW_BYTES
        start = min(self._known_size or size, size)
        room.allocate(self._fd, start, wanted - start)
        self._allocated = wanted

    def _open(self) -> os.stat_result:
        make_folder(self._project)
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or not status.st_mode & stat.S_IWUSR:  # root could write it regardless
            os.close(fd)
            raise OSError(errno.EACCES, "it is not a writable file")
        self._release()
        self._fd, self._opened, self._known_size, self._allocated = fd, _identity(status), 0, 0
        return status

    def _release(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._opened = -1, ()

    def _rotate(self) -> None:
        numbers = archive_numbers(self._project)
        numbers.append(max(numbers, default=0) + 1)
        os.rename(self._path, archive_path(self._project, numbers[-1]))
        self._release()
        # The owner and admins have no limit, so a file that is mostly theirs takes the place of the oldest.
        replaced = numbers[0] if self._admins_bytes >= self._file_bytes / 2 else None
        self._admins_bytes = 0
        for number in numbers[: -self._archives]:
            with suppress(OSError):
                path = archive_path(self._project, number)
                if number == replaced or time.time() - os.stat(path).st_mtime > KEEP_SECONDS:
                    os.unlink(path)
        self._mend_tail(self._open().st_size)

    def _mend_tail(self, size: int) -> None:
        """End a line that a crash or a full disk tore, or it would take the next record with it."""
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            size += os.write(self._fd, b"\n")
        self._known_size = size

    def _write(self, line: str) -> None:
        data = f"{line}\n".encode()
        if os.write(self._fd, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._known_size += len(data)


def make_folder(project: str) -> None:
    """Make the log's folder, but never `.co/` or the project: those were moved or deleted on purpose."""
    folder = os.path.dirname(current_path(project))
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if not os.path.exists(ignore := os.path.join(folder, ".gitignore")):
        store.write_atomic(ignore, b"*\n", replace=False)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_dev, status.st_ino, status.st_mode, status.st_uid)
