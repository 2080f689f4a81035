"""Learn which entries of some folders have changed: from inotify, or from a folder's time where that cannot serve."""

import ctypes
import errno
import fcntl
import os
import struct
import sys
import termios
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable

from connectonion.access.mounts import current_mounts
from connectonion.access.paths import lstat
from connectonion.core.quick_work import may_take_long

_WRITTEN, _MOVED_FROM, _MOVED_TO, _CREATED, _DELETED, _MOVED_SELF = 0x8, 0x40, 0x80, 0x100, 0x200, 0x800
_MODE_CHANGED, _OVERFLOW, _DROPPED, _IS_FOLDER = 0x4, 0x4000, 0x8000, 0x40000000
_ONLY_A_FOLDER, _NO_FOLLOW, _ADD_TO_MASK = 0x1000000, 0x2000000, 0x20000000
_MASK = _MOVED_FROM | _MOVED_TO | _CREATED | _DELETED | _MOVED_SELF | _ONLY_A_FOLDER | _NO_FOLLOW | _ADD_TO_MASK
_EVENT = struct.Struct("iIII")
_NAME_CODEC = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # as `os.fsdecode`, which is slower
_QUICK_BYTES = 4096  # of events
_GONE = (0, 0)
CLOCK_TICK_NS = 20_000_000  # two changes this close together can share a time
_POLL_SECONDS = 1.0
_POLL_SHARE = 20  # polling takes at most one part in this many of the time
_QUOTA_SHARE = 4  # the user's watches are shared with its editor and its dev servers, so take one in this many

_libc = ctypes.CDLL(None, use_errno=True)


class Changes:
    """What has happened in the watched folders since the last look."""

    def __init__(self) -> None:
        # By folder, the names that came, went or were written. The empty name means that any entry may have.
        self.names: defaultdict[str, set[str]] = defaultdict(set)
        self.moved_folders: set[str] = set()  # each under its old path and its new one


class FolderWatch:
    """Reports changes in some folders, but not in those below them. It is not thread-safe."""

    def __init__(self, *, enabled: bool = True) -> None:
        self._is_enabled, self._most, self._poll_at = enabled, _quota() // _QUOTA_SHARE, 0.0
        self.fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if enabled and self._most else -1
        if self.fd >= 0:
            weakref.finalize(self, os.close, self.fd)
        self._folders: dict[int, set[str]] = {}  # by watch; a folder that is mounted twice has two paths
        self._watched: set[str] = set()
        self.polled: dict[str, tuple[int, int] | None] = {}

    def __contains__(self, folder: str) -> bool:
        return folder in self._watched or folder in self.polled

    def add(self, folder: str, *, writes: bool = False) -> None:
        """Watch a folder; do so before reading it. With `writes`, files that are changed in place count too."""
        if not self._is_enabled:
            return
        has_room = len(self._folders) < self._most or folder in self._watched
        if self.fd >= 0 and has_room and not current_mounts().holding(folder).is_remote:
            mask = _MASK | (_WRITTEN | _MODE_CHANGED if writes else 0)
            watch = _libc.inotify_add_watch(self.fd, os.fsencode(folder), mask)
            if watch >= 0:
                self._folders[watch] = {folder, *filter(os.path.isdir, self._folders.get(watch, ()))}
                self._watched.add(folder)
                self.polled.pop(folder, None)
                return
            if ctypes.get_errno() in (errno.ENOENT, errno.ENOTDIR):
                return
        self.polled[folder] = _stamp(folder)

    def changes(self, urgent: Iterable[str]) -> Changes:
        """What has changed since the last call. Polled folders are looked at now and then, and `urgent` ones always."""
        if not self.polled:
            return self._events()
        began = time.monotonic()
        if is_due := began >= self._poll_at:
            may_take_long()
        found = self._events()
        for folder in list(self.polled) if is_due else filter(self.polled.__contains__, urgent):
            if (new := _stamp(folder)) != self.polled[folder] or new is None:
                self.polled[folder] = new
                found.names[folder].add("")
            if new == _GONE:
                del self.polled[folder]
        if is_due:
            self._poll_at = began + max(_POLL_SECONDS, (time.monotonic() - began) * _POLL_SHARE)
        return found

    def is_quiet(self) -> bool:
        """Whether `changes` is sure to have nothing to report."""
        return not self.polled and not self._waiting_bytes()

    def _waiting_bytes(self) -> int:
        return int.from_bytes(fcntl.ioctl(self.fd, termios.FIONREAD, bytes(4)), sys.byteorder) if self.fd >= 0 else 0

    def _events(self) -> Changes:
        # Read exactly what waits now, so that a writer who never stops cannot keep this from ending.
        waiting = self._waiting_bytes()
        if waiting > _QUICK_BYTES:
            may_take_long()
        data = os.read(self.fd, waiting) if waiting else b""
        found, offset = Changes(), 0
        while offset < len(data):
            watch, mask, _, size = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + size
            name = data[offset - size : offset].rstrip(b"\0").decode(*_NAME_CODEC)
            for folder in self._watched if mask & _OVERFLOW else self._folders.get(watch, ()):
                found.names[folder].add(name)
                if mask & _IS_FOLDER and mask & (_MOVED_FROM | _MOVED_TO):
                    found.moved_folders.add(os.path.join(folder, name))
            if mask & _DROPPED:
                self._watched.difference_update(self._folders.pop(watch, ()))
        return found


def _quota() -> int:
    """How many folders this user may watch in all. 0 where there is no inotify."""
    try:
        with open("/proc/sys/fs/inotify/max_user_watches") as file:
            return int(file.read())
    except OSError:
        return 8192 if sys.platform == "linux" else 0


def _stamp(folder: str) -> tuple[int, int] | None:
    """A folder's inode and time of change. None if that is so recent that the next change could go unnoticed."""
    status = lstat(folder)
    if status is None:
        return _GONE
    return None if abs(time.time_ns() - status.st_ctime_ns) < CLOCK_TICK_NS else (status.st_ino, status.st_ctime_ns)
