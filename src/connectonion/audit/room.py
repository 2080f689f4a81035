"""Room that is set aside on the project's disk, so that the owner and admins can still mend it when it is full."""

import ctypes
import errno
import os
import sys
from contextlib import suppress

from connectonion.core import store
from connectonion.core.errors import UserError

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LOW_BYTES = 32 << 10  # a disk with less room than this counts as full
_SPARE_BYTES = 128 << 10
_KEEP_SIZE = 1
_libc = ctypes.CDLL(None, use_errno=True)


def allocate(fd: int, offset: int, length: int) -> None:
    """Give a file the blocks for bytes that it does not have yet, and leave its size alone.

    Raises OSError if the disk is full. Does nothing on a system or a file system that cannot do it.
    """
    if sys.platform != "linux":
        return
    fallocate = getattr(_libc, "fallocate64", _libc.fallocate)  # `os.posix_fallocate` would make the file longer
    if fallocate(fd, _KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(length)) and ctypes.get_errno() in FULL:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def free_bytes(folder: str) -> float:
    """What `df` shows as available on the folder's disk: none if no file can be made, and infinity if unknown."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return float("inf")
    if disk.f_files and not disk.f_ffree:
        return 0
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else float("inf")


class Spare:
    """A file that only takes up room. Deleting it lets a full disk take an edit of host.yaml, or a host's start."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, "spare")

    def keep(self) -> None:
        """Make it if it is missing and the disk has ample room."""
        if (
            not os.path.exists(self._path)
            and os.path.isdir(self._folder)
            and free_bytes(self._folder) > 4 * _SPARE_BYTES
        ):
            with suppress(UserError):
                store.write_atomic(self._path, os.urandom(_SPARE_BYTES))  # zeros would take no room once compressed

    def use_if_full(self) -> None:
        if free_bytes(self._folder) < LOW_BYTES:
            with suppress(OSError):
                os.unlink(self._path)
