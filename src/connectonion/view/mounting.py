"""The system calls that change mounts. Each takes descriptors or their names in /proc, so that no link is followed."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from connectonion.helper.confine import checked, libc, syscall

READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, MOVE, RECURSIVE, PRIVATE = 1 << 12, 1 << 13, 1 << 14, 1 << 18

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # the same numbers on every architecture but Alpha
_CLONE, _EMPTY_PATH, _WHOLE_TREE, _BOTH_PATHS_EMPTY = 1, 0x1000, 0x8000, 0x44


def name_of(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def open_below(folder: int, path: str) -> int | None:
    """A descriptor of the file at a path below a folder, or None if there is none. No link is followed."""
    fd = os.dup(folder)
    for name in filter(None, path.split("/")):
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=(parent := fd))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None  # commands have fewer rights than this process, so they cannot reach it either
        finally:
            os.close(parent)
    return fd


def copy_of_tree(fd: int) -> int:
    """A new mount of an open file or folder, with the mounts below it. It is attached nowhere yet."""
    return syscall(_OPEN_TREE, fd, b"", _CLONE | os.O_CLOEXEC | _EMPTY_PATH | _WHOLE_TREE)


def move_tree(tree: int, target: int) -> None:
    syscall(_MOVE_MOUNT, tree, b"", target, b"", _BOTH_PATHS_EMPTY)


def restrict_tree(tree: int, flags: int) -> bool:
    """Add flags to a mount and to all below it. Returns False before Linux 5.12, which has no call for that."""
    try:
        syscall(_MOUNT_SETATTR, tree, b"", _EMPTY_PATH | _WHOLE_TREE, struct.pack("4Q", flags, 0, 0, 0), 32)
    except OSError as error:
        if error.errno == errno.ENOSYS:
            return False
        raise
    return True


def restrict(point: str, flags: int = READ_ONLY) -> None:
    """Add flags to one mount."""
    kept = os.statvfs(point).f_flag & (READ_ONLY | NO_SUID | NO_DEVICES | NO_EXEC)  # the kernel refuses to drop these
    mount(None, point, REMOUNT | BIND | kept | flags)


def bind(source: str, target: str) -> None:
    mount(source, target, BIND | RECURSIVE)


def mount(source: str | None, target: str, flags: int = 0, *, kind: str = "", options: str = "") -> None:
    arguments = (source and os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags))
    checked(libc.mount(*arguments, options.encode()))
