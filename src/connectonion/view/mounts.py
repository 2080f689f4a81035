"""Change the mounts of a running sandbox from outside it.

The process that does so joins the sandbox's user and mount namespaces, but keeps the machine's root folder. So a plain
path names the real file, and the sandbox's version of it is reached through a descriptor.
"""

import ctypes
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from connectonion.access.paths import lstat
from connectonion.helper.confine import checked, libc
from connectonion.view.layout import OWN_FOLDER, STAGE, Layout

_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_DETACH, _NO_FOLLOW = 2, 8  # for umount2
_GET_OWNING_NAMESPACE = 0xB701
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_BYTES_PER_INODE = 4096


class MountView:
    """The file tree that the process `pid` sees. Making one moves this process into its namespaces for good."""

    def __init__(self, pid: int, layout: Layout) -> None:
        self._root = _join(pid)
        self._pinned: set[tuple[int, int]] = set()
        if layout.spec.isolated:
            self._finish_sandbox(layout)
        # Masks are prepared on the stage: a mount that no path inside leads to, since an empty folder covers it.
        _mount("tmpfs", self.inside(STAGE), kind="tmpfs")
        self._stage = f"/proc/self/fd/{os.open(self.inside(STAGE), os.O_PATH)}"
        for name in ("empty", "settings"):
            os.mkdir(f"{self._stage}/{name}", 0o755)
        _touch(f"{self._stage}/null")
        _bind(self.inside("/dev/null"), f"{self._stage}/null")
        _restrict(f"{self._stage}/null", _READ_ONLY | _NO_DEVICES)  # so that opening it fails, even for root
        _bind(f"{self._stage}/empty", self.inside(STAGE))
        _restrict(self.inside(STAGE))

    def inside(self, path: str) -> str:
        """A name by which this process reaches a path of the sandbox."""
        return f"/proc/self/fd/{self._root}{path}"

    def mask(self, path: str, *, with_settings: bool = False) -> None:
        """Cover a folder with an empty one, or a file with one that cannot be opened."""
        with self._uncovered(path) as target:
            if target and not os.path.isdir(target):
                _bind(f"{self._stage}/null", target)
            elif target:
                self._cover(f"{self._stage}/{'settings' if with_settings else 'empty'}", target)

    def show_setting(self, path: str) -> None:
        """Put a file's present contents in the folder that `with_settings` shows."""
        shown = f"{self._stage}/settings/{os.path.basename(path)}"
        try:
            os.replace(shutil.copy2(path, f"{self._stage}/draft"), shown)
        except OSError:
            with suppress(FileNotFoundError):
                os.unlink(shown)

    def make_read_only(self, path: str) -> None:
        with self._uncovered(path) as target:
            if target and not os.statvfs(target).f_flag & _READ_ONLY:
                self._cover(target, target)

    def pin(self, path: str, *, is_real: bool = True) -> None:
        """Keep a folder or link from being renamed or removed, which the kernel refuses for a mount point.

        The mount is made on a copy that the sandbox cannot see, so files can still be moved in and out of the folder.
        """
        with self._uncovered(path) if is_real else self._opened(path) as target:
            if target is None:
                return
            status = os.stat(target)
            if (identity := (status.st_dev, status.st_ino)) not in self._pinned:
                copy = self._staged(target)
                with _descriptor(copy) as point:
                    _bind(f"{self._stage}/{'empty' if os.path.isdir(target) else 'null'}", point)
                self._pinned.add(identity)

    def _cover(self, source: str, target: str) -> None:
        """Mount `source` on `target`, read-only from the first instant."""
        copy = self._staged(source)
        with _descriptor(copy) as staged:
            _restrict(staged)
            _bind(staged, target)
        checked(libc.umount2(os.fsencode(copy), _DETACH | _NO_FOLLOW))
        if os.path.isdir(copy):
            os.rmdir(copy)
        else:
            os.unlink(copy)

    def _staged(self, source: str) -> str:
        """Mount a file or folder at a new place on the stage."""
        place = f"{self._stage}/{os.urandom(8).hex()}"
        if os.path.isdir(source):
            os.mkdir(place)
        else:
            _touch(place)
        _bind(source, place)
        return place

    @contextmanager
    def _uncovered(self, path: str) -> Iterator[str | None]:
        """A name for the sandbox's file at a path, if that is the machine's own: neither absent nor masked already."""
        with self._opened(path) as target:
            real = lstat(path)
            try:
                yield target if target and real and os.path.samestat(real, os.stat(target)) else None
            except FileNotFoundError:
                if real and (now := lstat(path)) and os.path.samestat(real, now):
                    raise  # the file is still there, so the mount failed for another reason

    @contextmanager
    def _opened(self, path: str) -> Iterator[str | None]:
        """A name for the sandbox's file at a path, or None if it has none."""
        with ExitStack() as stack:
            target = None
            # The sandbox has fewer rights than this process, so it cannot reach such a file either.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                target = stack.enter_context(_descriptor(self.inside(path)))
            yield target

    def _finish_sandbox(self, layout: Layout) -> None:
        """Leave nothing writable but the scope and the private folders, which share one bounded file system."""
        for path, expected in layout.expected.items():
            if not os.path.samestat(os.lstat(self.inside(path)), expected):
                raise OSError(f"{path} changed while the sandbox was being built")
        root, size = self.inside("/"), layout.spec.tmp_bytes
        _mount(None, root, _RECURSIVE | _PRIVATE)  # or a disk that is mounted later would arrive writable and unmasked
        options = f"size={size},nr_inodes={1024 + size // _BYTES_PER_INODE}"
        _mount(None, root, _REMOUNT | _NO_SUID | _NO_DEVICES, options=options)
        for folder in sorted(layout.private):
            _bind(self.inside(folder), self.inside(folder))
        _bind(self.inside(f"{OWN_FOLDER}/shm"), self.inside("/dev/shm"))
        # Root owns the machine's device files and /proc/sys, and needs no capability to change what it owns.
        for path in ("/", "/proc", "/dev", *(f"/dev/{name}" for name in _DEVICES), *layout.devices):
            _restrict(self.inside(path))


def _join(pid: int) -> int:
    """Enter a process's namespaces, but for its PIDs, and return a descriptor of its root folder."""
    machine = os.open("/", os.O_PATH)
    mounts, network = (os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("mnt", "net"))
    user = fcntl.ioctl(mounts, _GET_OWNING_NAMESPACE)
    shared = [os.stat(f"/proc/self/ns/{kind}") for kind in ("user", "net")]
    for namespace in (user, network, mounts):
        if not any(os.path.samestat(os.fstat(namespace), own) for own in shared):
            checked(libc.setns(namespace, 0))
    root = os.open("/", os.O_PATH)
    os.fchdir(machine)
    os.chroot(".")
    return root


@contextmanager
def _descriptor(path: str) -> Iterator[str]:
    """A name for exactly this file, even if it is a link."""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


def _touch(path: str) -> None:
    os.mknod(path, stat.S_IFREG)


def _bind(source: str, target: str) -> None:
    _mount(source, target, _BIND | _RECURSIVE)


def _restrict(point: str, flags: int = _READ_ONLY) -> None:
    """Add flags to a mount."""
    kept = os.statvfs(point).f_flag & (_NO_SUID | _NO_DEVICES | _NO_EXEC)  # the kernel refuses to drop these
    _mount(None, point, _REMOUNT | _BIND | kept | flags)


def _mount(source: str | None, target: str, flags: int = 0, *, kind: str = "", options: str = "") -> None:
    arguments = (source and os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags))
    checked(libc.mount(*arguments, options.encode()))
