"""Learn which entries of some folders have changed: from inotify, or from a folder's time where that cannot serve."""

import ctypes
import errno
import os
import struct
import sys
import time
import weakref
from collections.abc import Container, Iterator
from typing import NamedTuple

from connectonion.access.mounts import current_mounts
from connectonion.access.paths import lstat

_WRITTEN, _MOVED_FROM, _MOVED_TO, _CREATED, _DELETED, _MOVED_SELF = 0x8, 0x40, 0x80, 0x100, 0x200, 0x800
_OVERFLOW, _DROPPED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_ONLY_A_FOLDER, _NO_FOLLOW, _ADD_TO_MASK = 0x1000000, 0x2000000, 0x20000000
_MASK = _MOVED_FROM | _MOVED_TO | _CREATED | _DELETED | _MOVED_SELF | _ONLY_A_FOLDER | _NO_FOLLOW | _ADD_TO_MASK
_EVENT = struct.Struct("iIII")
CLOCK_TICK_NS = 20_000_000  # two changes this close together can share a time

_libc = ctypes.CDLL(None, use_errno=True)


class Change(NamedTuple):
    """An entry that came or went. With no name, any entry of the folder may have."""

    folder: str
    name: str = ""
    is_folder: bool = False
    is_move: bool = False


class FolderWatch:
    """Reports changes in some folders, but not in those below them. It is not thread-safe."""

    def __init__(self) -> None:
        self.fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        if self.fd >= 0:
            weakref.finalize(self, os.close, self.fd)
        self._folders: dict[int, set[str]] = {}  # by watch; a folder that is mounted twice has two paths
        self._watched: set[str] = set()
        self.polled: dict[str, tuple[int, int] | None] = {}

    def __contains__(self, folder: str) -> bool:
        return folder in self._watched or folder in self.polled

    def add(self, folder: str, *, writes: bool = False) -> None:
        """Watch a folder; do so before reading it. With `writes`, files that are changed in place count too."""
        if self.fd >= 0 and not current_mounts().holding(folder).is_remote:
            watch = _libc.inotify_add_watch(self.fd, os.fsencode(folder), _MASK | (_WRITTEN if writes else 0))
            if watch >= 0:
                self._folders[watch] = {folder, *filter(os.path.isdir, self._folders.get(watch, ()))}
                self._watched.add(folder)
                return
            if ctypes.get_errno() in (errno.ENOENT, errno.ENOTDIR):
                return
        self.polled[folder] = _stamp(folder)

    def changes(self, poll: Container[str] | None = None) -> Iterator[Change]:
        """What has changed since the last call. Of the polled folders it looks at `poll`, or else at all."""
        yield from self._events()
        for folder, old in list(self.polled.items()):
            if (poll is None or folder in poll) and (old != (new := _stamp(folder)) or new is None):
                self.polled[folder] = new
                yield Change(folder)

    def _events(self) -> Iterator[Change]:
        try:
            data = os.read(self.fd, 1 << 20) if self.fd >= 0 else b""
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            watch, mask, _, size = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + size
            name = os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
            folders = list(self._watched if mask & _OVERFLOW else self._folders.get(watch, ()))
            if mask & (_OVERFLOW | _DROPPED):
                self._watched.difference_update(folders)
                self._folders.pop(watch, None)
            for folder in folders:
                yield Change(folder, name, bool(mask & _IS_FOLDER), bool(mask & (_MOVED_FROM | _MOVED_TO)))
        if len(data) > 1 << 19:  # there may be more than one read can take
            yield from self._events()


def _stamp(folder: str) -> tuple[int, int] | None:
    """A folder's inode and time of change. None if that is so recent that the next change could go unnoticed."""
    status = lstat(folder)
    if status is None:
        return (0, 0)
    return None if abs(time.time_ns() - status.st_ctime_ns) < CLOCK_TICK_NS else (status.st_ino, status.st_ctime_ns)
