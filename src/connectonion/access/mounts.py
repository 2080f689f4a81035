"""The machine's mounts, since a folder that is mounted twice gives every file in it a second path."""

import os
import re
import select
import sys
import threading
from collections.abc import Iterable
from typing import NamedTuple

from connectonion.access.paths import nearest, within

_REMOTE = ("nfs", "cifs", "smb", "9p", "ceph", "lustre", "fuse", "virtiofs", "vboxsf", "fakeowner")


class Mount(NamedTuple):
    """One file system, or one folder of it, shown at `point`."""

    point: str
    root: str = "/"  # the part of the file system that it shows
    device: str = ""
    kind: str = ""

    @property
    def is_remote(self) -> bool:
        """Whether its files can change without this kernel's knowledge."""
        return self.kind.startswith(_REMOTE)


class MountTable:
    """The mounts at one moment."""

    def __init__(self, mounts: Iterable[Mount]) -> None:
        self.by_point = {"/": Mount("/")} | {mount.point: mount for mount in mounts}
        self._by_device: dict[str, list[Mount]] = {}
        for mount in self.by_point.values():
            self._by_device.setdefault(mount.device, []).append(mount)
        self.has_aliases = len(self._by_device) < len(self.by_point)

    def holding(self, path: str) -> Mount:
        """The mount that a real path lies on."""
        return self.by_point[nearest(path, self.by_point) or "/"]

    def aliases(self, path: str) -> list[str]:
        """The other paths of a real path, which need not exist."""
        own = self.holding(path)
        inner = _moved(path, own.point, own.root)
        others = [mount for mount in self._by_device[own.device] if mount is not own and within(inner, mount.root)]
        return [alias for mount in others if self.holding(alias := _moved(inner, mount.root, mount.point)) is mount]


def _moved(path: str, old: str, new: str) -> str:
    """A path below the folder `old`, as the same path below `new`."""
    return (new.rstrip("/") + path[len(old.rstrip("/")) :]).rstrip("/") or "/"


class _LiveTable:
    """Reads the table again only when the kernel says that it has changed."""

    def __init__(self) -> None:
        self._table = MountTable([Mount("/System/Volumes/Data")] if sys.platform == "darwin" else [])
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # a child would share the descriptor's offset and its news

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._changes: select.poll | None = None

    def _open(self) -> None:
        self._changes = select.poll()
        try:
            self._fd = os.open("/proc/self/mountinfo", os.O_RDONLY)
        except FileNotFoundError:
            return
        self._changes.register(self._fd, select.POLLPRI)
        self._read()

    def get(self) -> MountTable:
        """The same object for as long as nothing is mounted or unmounted."""
        with self._lock:
            if self._changes is None:
                self._open()
            elif self._changes.poll(0):
                self._read()
            return self._table

    def _read(self) -> None:
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            self._table = MountTable(read_mounts(file))


def read_mounts(mountinfo: Iterable[bytes]) -> list[Mount]:
    lines = (line.rstrip(b"\n").split(b" ") for line in mountinfo)
    return [Mount(*map(_unescaped, (f[4], f[3], f[2], f[f.index(b"-", 6) + 1]))) for f in lines]


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))


current_mounts = _LiveTable().get
