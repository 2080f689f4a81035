"""Change the mounts of a running view from outside it. This holds no policy: the host says what to mask.

The process that does so joins the view's user and mount namespaces, but keeps the machine's root folder. So a plain
path names the real file, and the view's version of it is reached through a descriptor.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from connectonion.access.mounts import read_mounts
from connectonion.access.paths import within
from connectonion.helper.confine import checked, libc
from connectonion.view.layout import PUBLISHED, STAGE
from connectonion.view.mounting import BIND, MOVE, NO_DEVICES, READ_ONLY, bind, closing, mount, open_below, restrict
from connectonion.view.sockets import leads_outside

_DETACH = 2  # for umount2
_GET_OWNING_NAMESPACE = 0xB701


class Mounts:
    """The file tree that the process `pid` sees. Making one moves this thread into its mount namespace for good.

    A path that the view does not have is passed over. Any other failure raises OSError, and the view must then end.
    """

    def __init__(self, pid: int, *, closes_to_root: bool, has_own_network: bool) -> None:
        self._pid, self.root = pid, _join_mounts(pid)
        self._has_own_network = has_own_network
        self._pinned: set[tuple[int, int]] = set()
        self.waiting: dict[str, int] = {}  # trees that are yet to be moved to their paths
        self.covered: list[tuple[str, int]] = []  # trees that others were moved onto. A process may still be in one.
        self._top = "", self.root  # the tree in which paths are looked up, and its own path
        # Build each mask in a hidden tmpfs, the stage, and then bind it into place.
        mount("tmpfs", self.inside(STAGE), NO_DEVICES, kind="tmpfs")
        self._stage = f"/proc/self/fd/{os.open(self.inside(STAGE), os.O_PATH)}"
        self.mask_device = os.stat(self._stage).st_dev
        os.mkdir(f"{self._stage}/empty", 0o755)
        # In the view of the machine, root can read any plain file. So a mask there is a device, which nobody can open.
        self._closed_kind = stat.S_IFCHR if closes_to_root else stat.S_IFREG
        # Give the temporary mount points a mount of their own: a bind gets slower with each mount on its source's.
        os.mkdir(places := f"{self._stage}/places")
        bind(places, places)
        bind(f"{self._stage}/empty", self.inside(STAGE))
        restrict(self.inside(STAGE))
        self._stand_ins: dict[str, str] = {}
        self._published: str | None = None

    def inside(self, path: str) -> str:
        """A name by which this process reaches a path of the view."""
        return f"/proc/self/fd/{self.root}{path}"

    def each_copy(self, path: str) -> Iterator[None]:
        """Loop over the trees that have a path. In the loop's body, the other methods act on one of them."""
        first = next((tree for tree in self.waiting.items() if within(path, tree[0])), None)
        try:
            for tree in (first or ("", self.root), *(each for each in self.covered if within(path, each[0]))):
                self._top = tree
                yield
        finally:
            self._top = "", self.root

    def mask(self, path: str) -> None:
        """Cover a folder with an empty one, or a file with an empty one that cannot be opened."""
        with self._uncovered(path) as target:
            if target:
                self._cover(self._mask_for(target), target)

    def mask_socket(self, path: str) -> None:
        """Mask a socket, unless it is the sandbox's own or is bound no more."""
        with self._uncovered(path) as target, self._opened(os.path.dirname(path)) as folder:
            is_socket = target and stat.S_ISSOCK(os.stat(target).st_mode)
            if (
                target
                and is_socket
                and (not folder or leads_outside(target, folder, has_own_network=self._has_own_network))
            ):
                self._cover(self._mask_for(target), target)

    def replace(self, path: str, contents: bytes | tuple[tuple[str, bytes], ...]) -> None:
        """Cover a file with one that has these contents, or a folder with one that has only these files."""
        if isinstance(contents, bytes):
            _write(stand_in := self._new_place(), contents)
        else:
            stand_in = self._stand_ins.setdefault(path, self._new_place())
            os.makedirs(stand_in, 0o755, exist_ok=True)
            for name, data in contents:
                _write(new := self._new_place(), data)
                os.replace(new, f"{stand_in}/{name}")
            for name in {*os.listdir(stand_in)} - dict(contents).keys():
                os.unlink(f"{stand_in}/{name}")
        # A file's older stand-in stays below the new one, since lifting it would show the real file for an instant.
        with (self._opened if isinstance(contents, bytes) else self._uncovered)(path) as target:
            if target and not stat.S_ISLNK(os.stat(target).st_mode):
                self._cover(stand_in, target)

    def publish(self, name: str, contents: bytes) -> None:
        """Add a file to `PUBLISHED`. That is a file system of its own, or it would be taken for a mask."""
        if not self._published:
            folder = self.new_mount_point(is_folder=True)
            mount("tmpfs", folder, NO_DEVICES, kind="tmpfs", options="mode=755")
            self._cover(folder, self.inside(PUBLISHED))
            self._published = folder
        _write(f"{self._published}/{name}", contents)

    def masked(self) -> list[str]:
        """Where the masks are now. Each follows its file when the owner renames that."""
        device = f"{os.major(self.mask_device)}:{os.minor(self.mask_device)}"
        with open(f"/proc/{self._pid}/mountinfo", "rb") as table:
            return [
                each.point for each in read_mounts(table) if each.device == device and not within(each.point, STAGE)
            ]

    def points_on_stage(self, place: str) -> list[str]:
        """The mounts at and below one place of the stage, as paths from that place."""
        with open(f"/proc/{self._pid}/mountinfo", "rb") as table:
            points = [each.point for each in read_mounts(table) if within(each.point, f"{STAGE}/places/{place}")]
        return [point.removeprefix(f"{STAGE}/places/{place}") for point in points] or [""]

    def unmask(self, path: str) -> None:
        while True:
            with self._opened(path) as target:
                if not target or os.stat(target).st_dev != self.mask_device or not self._is_mount_point(path):
                    return
                checked(libc.umount2(os.fsencode(target), _DETACH))

    def _is_mount_point(self, path: str) -> bool:
        with self._opened(os.path.dirname(path)) as folder:
            return path != self._top[0] and folder is not None and os.stat(folder).st_dev != self.mask_device

    def make_read_only(self, path: str) -> None:
        with self._uncovered(path) as target:
            if target and not os.statvfs(target).f_flag & READ_ONLY:
                self._cover(target, target)

    def pin(self, path: str) -> None:
        """Keep a folder or link from being renamed or removed, which the kernel refuses for a mount point.

        The mount is made on a hidden bind of the folder. One in the sandbox would make renames across it fail.
        """
        with self._opened(path) as target:
            if target is None:
                return
            status = os.stat(target)
            if (identity := (status.st_dev, status.st_ino)) not in self._pinned:
                with _descriptor(self._staged(target, with_mounts=False)) as point:
                    bind(self._mask_for(target), point)
                self._pinned.add(identity)

    def _mask_for(self, target: str) -> str:
        """The empty folder, or a new file that nobody may open.

        Masks cannot share one file: `diff` and `cmp` would call any two secrets equal, without opening them.
        """
        if os.path.isdir(target):
            return f"{self._stage}/empty"
        os.mknod(closed := f"{self._stage}/{os.urandom(8).hex()}", self._closed_kind)
        return closed

    def _cover(self, source: str, target: str) -> None:
        """Mount `source` on `target`, read-only from the first instant."""
        copy = self._staged(source)
        with _descriptor(copy) as staged:
            restrict(staged)
            mount(staged, target, MOVE)  # a move, since a bind and an unmount would be much slower
        if os.path.isdir(copy):
            os.rmdir(copy)
        else:
            os.unlink(copy)

    def new_mount_point(self, *, is_folder: bool) -> str:
        """A place on the stage, which no command can see."""
        place = self._new_place()
        if is_folder:
            os.mkdir(place)
        else:
            os.mknod(place, stat.S_IFREG)
        return place

    def _staged(self, source: str, *, with_mounts: bool = True) -> str:
        """Mount a file or folder at a new place on the stage."""
        place = self.new_mount_point(is_folder=os.path.isdir(source))
        if not with_mounts:
            with suppress(OSError):  # the kernel refuses if a mount below it came from the machine
                mount(source, place, BIND)
                return place
        bind(source, place)
        return place

    def _new_place(self) -> str:
        return f"{self._stage}/places/{os.urandom(8).hex()}"

    @contextmanager
    def _uncovered(self, path: str) -> Iterator[str | None]:
        """A name for the view's file at a path, unless that is absent, a link or masked already."""
        with self._opened(path) as target:
            status = os.stat(target) if target else None
            yield target if status and status.st_dev != self.mask_device and not stat.S_ISLNK(status.st_mode) else None

    @contextmanager
    def _opened(self, path: str) -> Iterator[str | None]:
        """A name for the view's file at a real path, or None if it has none. No link on the way is followed."""
        if (fd := open_below(self._top[1], path[len(self._top[0]) :])) is None:
            yield None
            return
        try:
            yield f"/proc/self/fd/{fd}"
        except FileNotFoundError:
            if not os.readlink(f"/proc/self/fd/{fd}").endswith(" (deleted)"):
                raise  # the file is still there, so the mount failed for another reason
        finally:
            os.close(fd)


def join_all_but_mounts(pid: int) -> None:
    """Enter a process's user and network namespaces. The kernel allows that only while there is no second thread."""
    with closing(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)) as mounts:
        user, network = fcntl.ioctl(mounts, _GET_OWNING_NAMESPACE), os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    for kind, namespace in (("user", user), ("net", network)):
        with closing(namespace):
            if not os.path.samestat(os.fstat(namespace), os.stat(f"/proc/self/ns/{kind}")):
                checked(libc.setns(namespace, 0))


def _join_mounts(pid: int) -> int:
    """Enter a process's mount namespace, and return a descriptor of its root folder."""
    with closing(os.open("/", os.O_PATH)) as machine, closing(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)) as mounts:
        checked(libc.setns(mounts, 0))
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
