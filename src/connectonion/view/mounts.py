"""Change the mounts of a running view from outside it. This holds no policy: the host says what to mask.

The process that does so joins the view's user and mount namespaces, but keeps the machine's root folder. So a plain
path names the real file, and the view's version of it is reached through a descriptor.
"""

import ctypes
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from connectonion.access.mounts import read_mounts
from connectonion.access.paths import folders_above, within
from connectonion.helper.confine import checked, libc
from connectonion.view.layout import OWN_FOLDER, PUBLISHED, STAGE, SandboxLayout

_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_DETACH, _NO_FOLLOW = 2, 8  # for umount2
_GET_OWNING_NAMESPACE = 0xB701
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_BYTES_PER_INODE = 4096


class Mounts:
    """The file tree that the process `pid` sees. Making one moves this process into its namespaces for good.

    A path that the view does not have is passed over. Any other failure raises OSError, and the view must then end.
    """

    def __init__(self, pid: int, sandbox: SandboxLayout | None) -> None:
        is_root = os.geteuid() == 0
        self._pid, self.root = pid, _join(pid)
        self._pinned: set[tuple[int, int]] = set()
        if sandbox:
            self._finish_sandbox(sandbox)
        # Build each mask in a hidden tmpfs, the stage, and then bind it into place.
        _mount("tmpfs", self.inside(STAGE), _NO_DEVICES, kind="tmpfs")
        self._stage = f"/proc/self/fd/{os.open(self.inside(STAGE), os.O_PATH)}"
        self.mask_device = os.stat(self._stage).st_dev
        os.mkdir(f"{self._stage}/empty", 0o755)
        # Nobody may open this. Outside a sandbox root can read any plain file, but no device on this file system.
        os.mknod(f"{self._stage}/closed", stat.S_IFCHR if is_root and not sandbox else stat.S_IFREG)
        _bind(f"{self._stage}/empty", self.inside(STAGE))
        _restrict(self.inside(STAGE))
        self._stand_ins: dict[str, str] = {}
        self._published: str | None = None
        for root in sandbox.roots if sandbox else ():
            for folder in folders_above(root):
                if sandbox and any(within(folder, private) for private in sandbox.private):
                    self.pin(folder)  # or the scope could be moved away from its masks

    def inside(self, path: str) -> str:
        """A name by which this process reaches a path of the view."""
        return f"/proc/self/fd/{self.root}{path}"

    def mask(self, path: str) -> None:
        """Cover a folder with an empty one, or a file with an empty one that cannot be opened."""
        with self._uncovered(path) as target:
            if target:
                self._cover(f"{self._stage}/{'empty' if os.path.isdir(target) else 'closed'}", target)

    def replace(self, path: str, contents: bytes | tuple[tuple[str, bytes], ...]) -> None:
        """Cover a file with one that has these contents, or a folder with one that has only these files."""
        if isinstance(contents, bytes):
            self.unmask(path)
            _write(stand_in := self._new_place(), contents)
        else:
            stand_in = self._stand_ins.setdefault(path, self._new_place())
            os.makedirs(stand_in, 0o755, exist_ok=True)
            for name, data in contents:
                _write(new := self._new_place(), data)
                os.replace(new, f"{stand_in}/{name}")
            for name in {*os.listdir(stand_in)} - dict(contents).keys():
                os.unlink(f"{stand_in}/{name}")
        with self._uncovered(path) as target:
            if target:
                self._cover(stand_in, target)

    def publish(self, name: str, contents: bytes) -> None:
        """Add a file to `PUBLISHED`. That is a file system of its own, or it would be taken for a mask."""
        if not self._published:
            os.mkdir(folder := self._new_place())
            _mount("tmpfs", folder, _NO_DEVICES, kind="tmpfs", options="mode=755")
            self._cover(folder, self.inside(PUBLISHED))
            self._published = folder
        _write(f"{self._published}/{name}", contents)

    def masked(self) -> list[str]:
        """Where the masks are now. Each follows its file when the owner renames that."""
        device = f"{os.major(self.mask_device)}:{os.minor(self.mask_device)}"
        with open(f"/proc/{self._pid}/mountinfo", "rb") as table:
            return [
                mount.point for mount in read_mounts(table) if mount.device == device and not within(mount.point, STAGE)
            ]

    def unmask(self, path: str) -> None:
        with self._opened(path) as target:
            if target and os.stat(target).st_dev == self.mask_device:
                checked(libc.umount2(os.fsencode(target), _DETACH))

    def make_read_only(self, path: str) -> None:
        with self._uncovered(path) as target:
            if target and not os.statvfs(target).f_flag & _READ_ONLY:
                self._cover(target, target)

    def pin(self, path: str) -> None:
        """Keep a folder or link from being renamed or removed, which the kernel refuses for a mount point.

        The mount is made on a copy that the sandbox cannot see, so files can still be moved in and out of the folder.
        """
        with self._opened(path) as target:
            if target is None:
                return
            status = os.stat(target)
            if (identity := (status.st_dev, status.st_ino)) not in self._pinned:
                with _descriptor(self._staged(target, with_mounts=False)) as point:
                    _bind(f"{self._stage}/{'empty' if os.path.isdir(target) else 'closed'}", point)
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

    def _staged(self, source: str, *, with_mounts: bool = True) -> str:
        """Mount a file or folder at a new place on the stage."""
        place = self._new_place()
        if os.path.isdir(source):
            os.mkdir(place)
        else:
            os.mknod(place, stat.S_IFREG)
        if not with_mounts:
            with suppress(OSError):  # the kernel refuses if a mount below it came from the machine
                _mount(source, place, _BIND)
                return place
        _bind(source, place)
        return place

    def _new_place(self) -> str:
        return f"{self._stage}/{os.urandom(8).hex()}"

    @contextmanager
    def _uncovered(self, path: str) -> Iterator[str | None]:
        """A name for the view's file at a path, unless that is absent, a link or masked already."""
        with self._opened(path) as target:
            status = os.stat(target) if target else None
            yield target if status and status.st_dev != self.mask_device and not stat.S_ISLNK(status.st_mode) else None

    @contextmanager
    def _opened(self, path: str) -> Iterator[str | None]:
        """A name for the view's file at a real path, or None if it has none. No link on the way is followed."""
        if (fd := self._open(path)) is None:
            yield None
            return
        try:
            yield f"/proc/self/fd/{fd}"
        except FileNotFoundError:
            if not os.readlink(f"/proc/self/fd/{fd}").endswith(" (deleted)"):
                raise  # the file is still there, so the mount failed for another reason
        finally:
            os.close(fd)

    def _open(self, path: str) -> int | None:
        fd = os.dup(self.root)
        for name in filter(None, path.split("/")):
            try:
                fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=(parent := fd))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                return None  # commands have fewer rights than this process, so they cannot reach it either
            finally:
                os.close(parent)
        return fd

    def _finish_sandbox(self, layout: SandboxLayout) -> None:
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


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(data)


def _bind(source: str, target: str) -> None:
    _mount(source, target, _BIND | _RECURSIVE)


def _restrict(point: str, flags: int = _READ_ONLY) -> None:
    """Add flags to a mount."""
    kept = os.statvfs(point).f_flag & (_NO_SUID | _NO_DEVICES | _NO_EXEC)  # the kernel refuses to drop these
    _mount(None, point, _REMOUNT | _BIND | kept | flags)


def _mount(source: str | None, target: str, flags: int = 0, *, kind: str = "", options: str = "") -> None:
    arguments = (source and os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags))
    checked(libc.mount(*arguments, options.encode()))
