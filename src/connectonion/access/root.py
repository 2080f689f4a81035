"""The root folder through which the host opens a caller's files."""

import errno
import os
import stat
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

from connectonion.access.paths import Resolved, UnknowableError, nearest, resolve, within

PASS_THROUGH = os.O_DIRECTORY | getattr(os, "O_PATH", 0)  # opens a folder with no right to list it
_OPENAT2 = 437  # the same on every architecture
_RESOLVE_NO_SYMLINKS, _RESOLVE_IN_ROOT = 0x04, 0x10


@dataclass(frozen=True, eq=False)
class Root:
    """The root of a view, or with no `fd` the machine's own. Its descriptor stays open for as long as it is held."""

    fd: int | None = None
    # For each mount: "read" or "write" if it shows the machine's files, and "own" for the caller's or for none.
    mounts: Mapping[str, str] = field(default_factory=lambda: {"/": "write"})
    home: str | None = None  # what `~` means inside, if that is not the host's home folder
    mask_device: int | None = None  # a file on this device is a mask, or stands in for a secret

    def access(self, path: str) -> str:
        """`read`, `write`, or `own` for a real path at which the view does not have the machine's file."""
        return self.mounts[nearest(path, self.mounts) or "/"]

    @property
    def is_sandbox(self) -> bool:
        return self.home is not None

    def is_kernels(self, path: str) -> bool:
        """Whether a real path is in /proc or /dev. The host has more rights in a view's than its commands have."""
        return within(path, "/proc") or (within(path, "/dev") and not within(path, "/dev/shm"))

    def is_mask(self, status: os.stat_result | None) -> bool:
        """Whether a file is a mask. It has no permissions, but a host that runs as root could still open it."""
        return status is not None and status.st_dev == self.mask_device and not status.st_mode & 0o777

    def open(self, path: str, flags: int) -> int:
        """Open a real path inside this root, through no link. So what is opened is what was judged, or it fails."""
        if self.fd is not None and (fd := _open_in_root(self.fd, path, flags | os.O_NOFOLLOW)) is not None:
            return fd
        *folders, last = path.split("/")[1:]
        fd = os.open("/", PASS_THROUGH) if self.fd is None else os.dup(self.fd)
        try:
            for name in folders:
                parent, fd = fd, os.open(name, PASS_THROUGH | os.O_NOFOLLOW, dir_fd=fd)
                os.close(parent)
            return os.open(last or ".", flags | os.O_NOFOLLOW, dir_fd=fd)
        finally:
            os.close(fd)

    def resolve(self, path: str, cwd: str) -> Resolved:
        """Where a path leads inside this root. Raises UnknowableError."""
        if self.fd is None:
            return resolve(path, cwd)
        names = [name for name in os.path.join(cwd, path).split("/") if name not in ("", ".")]
        if ".." not in names and not self.is_kernels(real := "/" + "/".join(names)):
            status, link = self.look(real)  # most paths have no link on their way, so one lookup does
            if status and link is None:
                return Resolved(real, (), status)
        return resolve(path, cwd, self.look)

    def look(self, path: str) -> tuple[os.stat_result | None, str | None]:
        """For `resolve`: the status of what a view has at a real path, and its text if it is a link."""
        try:
            fd = self.open(path, os.O_PATH)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG and len(os.fsencode(path)) >= os.pathconf("/", "PC_PATH_MAX"):
                raise UnknowableError from None
            return None, None
        try:
            status = os.fstat(fd)
            return status, os.readlink("", dir_fd=fd) if stat.S_ISLNK(status.st_mode) else None
        finally:
            os.close(fd)


MACHINE = Root()


def _open_in_root(root: int, path: str, flags: int) -> int | None:
    """One `openat2`. None where the kernel has no such call."""
    how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_SYMLINKS)
    result = _openat2()(root, os.fsencode(path), how)
    if result < 0 and -result != errno.ENOSYS:
        raise OSError(-result, os.strerror(-result), path)
    return result if result >= 0 else None


@cache
def _openat2() -> Callable[[int, bytes, bytes], int]:
    """The system call, which returns a descriptor or a negative errno. Python has no function for it."""
    import ctypes

    syscall = ctypes.CDLL(None, use_errno=True).syscall
    syscall.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t

    def call(root: int, path: bytes, how: bytes) -> int:
        fd: int = syscall(_OPENAT2, root, path, how, len(how))
        return fd if fd >= 0 else -ctypes.get_errno()

    return call
