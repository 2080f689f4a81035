"""Carry out a sandbox's layout, both at its start and when its scope grows while commands run.

Each new mount is put together on the stage, where no command sees it, and then moved to its place. Every path is walked
by descriptors and through no link, since the caller chooses the names in its HOME, its draft and its `write` paths.
"""

import os
import queue
import stat
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from connectonion.access.paths import outermost, prefixes, within
from connectonion.helper.confine import checked, libc
from connectonion.view import mounting
from connectonion.view.layout import Mount, SandboxLayout, Shown
from connectonion.view.mounting import NO_DEVICES, NO_SUID, READ_ONLY, closing, mount, name_of, open_below, restrict
from connectonion.view.mounts import Mounts

_OWN_FOLDERS, _NEW_MOUNT_NAMESPACE = 0x200, 0x20000  # for `unshare`
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_BYTES_PER_INODE = 4096


class MachineFiles:
    """Makes mounts of the machine's files. Create it in the sandbox's user namespace, before joining its mounts.

    The kernel copies only mounts of a thread's own namespace, and lets no thread go back to the machine's. So one
    thread stays there. For each request it starts another, which may copy in a short-lived namespace of its own.
    """

    def __init__(self) -> None:
        self._requests = queue.SimpleQueue[list[str]]()
        self._answers = queue.SimpleQueue[dict[str, int] | OSError]()
        threading.Thread(target=self._serve, daemon=True).start()
        self._answers.get()

    def copies(self, paths: Iterable[str]) -> dict[str, int]:
        """A mount, not yet attached, of each real path. Raises OSError."""
        self._requests.put(list(paths))
        if isinstance(answer := self._answers.get(), OSError):
            raise answer
        return answer

    def _serve(self) -> None:
        libc.unshare(_OWN_FOLDERS)  # if this fails, so does joining the sandbox's mounts
        self._answers.put({})
        while True:
            threading.Thread(target=self._copy, args=[self._requests.get()], daemon=True).start()

    def _copy(self, paths: list[str]) -> None:
        try:
            checked(libc.unshare(_NEW_MOUNT_NAMESPACE))
            copies = {}
            with closing(os.open("/", os.O_PATH)) as root:
                for path in paths:
                    with closing(_open(root, path)) as fd:
                        copies[path] = mounting.copy_of_tree(fd)
            self._answers.put(copies)
        except OSError as error:
            self._answers.put(error)


class SandboxTree:
    """The mounts of one sandbox. Nothing in it is writable but the scope, HOME and a bounded file system in memory."""

    def __init__(self, mounts: Mounts, machine: MachineFiles, layout: SandboxLayout) -> None:
        self._mounts, self._machine = mounts, machine
        mount(None, mounts.inside("/"), mounting.RECURSIVE | mounting.PRIVATE)
        self._memory, self._devices = self._writable_copy("/"), self._writable_copy("/dev")
        # Root owns the machine's device files and /proc/sys, and needs no capability to change what it owns.
        for path in ("/", "/proc", "/dev", *(f"/dev/{name}" for name in _DEVICES)):
            restrict(mounts.inside(path))
        self._layout = {path: Mount(path) for path in layout.base - layout.scope}
        self._access = dict.fromkeys(self._layout, "read")
        self.prepare(layout)
        while mounts.covered:  # no process is in them
            os.close(mounts.covered.pop()[1])
        self.reveal()

    def prepare(self, layout: SandboxLayout) -> Shown:
        """Put together on the stage whatever differs in this layout. Returns what `reveal` will then show."""
        size, old, new = layout.spec.tmp_bytes, self._layout, layout.mounts
        options = f"size={size},nr_inodes={1024 + size // _BYTES_PER_INODE}"
        mount(None, name_of(self._memory), mounting.REMOUNT | NO_SUID | NO_DEVICES, options=options)
        changed = {path for path in new if old.get(path) != new[path]}
        # A path that is no longer held read-only takes on the rights of the mount around it.
        holders = (_holder(path, new) for path in old.keys() - new.keys())
        tops = outermost(
            changed | {path for path in holders if path and new[path].source == path and new[path].is_writable}
        )
        anew = {path: each for path, each in sorted(new.items()) if not tops.isdisjoint(prefixes(path))}
        self._layout = {path: each for path, each in old.items() if tops.isdisjoint(prefixes(path))} | anew
        copies = self._machine.copies({each.source for each in anew.values() if not each.in_memory})
        for path, each in anew.items():
            tree = self._stage(self._from_memory(each) if each.in_memory else copies[each.source], each)
            self._make_point(path, is_folder=os.path.isdir(name_of(tree)))
            if path in tops:
                self._mounts.covered += [(path, fd) for fd in [open_below(self._mounts.root, path)] if fd]
                self._mounts.waiting[path] = tree
            else:
                top = next(filter(tops.__contains__, prefixes(path)))
                with closing(tree):
                    self._move(tree, path, self._mounts.waiting[top], top)
        for link, target in layout.links.items():
            self._make_link(link, target)
        shown = layout.shown
        self._access = {path: shown.mounts.get(path) or self._access[path] for path in ("/", *self._layout)}
        return shown._replace(mounts=self._access)

    def reveal(self) -> None:
        while self._mounts.waiting:
            path, tree = self._mounts.waiting.popitem()
            with closing(tree):
                self._move(tree, path, self._mounts.root, "")

    def _writable_copy(self, path: str) -> int:
        place = self._mounts.new_mount_point(is_folder=True)
        mount(self._mounts.inside(path), place, mounting.BIND)
        return os.open(place, os.O_PATH)

    def _from_memory(self, wanted: Mount) -> int:
        source = name_of(self._memory) + wanted.source  # no command can change the folders on the way
        os.makedirs(source if wanted.contents is None else os.path.dirname(source), exist_ok=True)
        if wanted.contents is not None:
            with open(source, "wb") as file:
                file.write(wanted.contents)
        with closing(os.open(source, os.O_PATH)) as fd:
            return mounting.copy_of_tree(fd)

    def _stage(self, tree: int, wanted: Mount) -> int:
        """Attach a new mount to the stage, with the rights that it is to have."""
        with closing(os.open(self._mounts.new_mount_point(is_folder=os.path.isdir(name_of(tree))), os.O_PATH)) as point:
            mounting.move_tree(tree, point)
            place = os.path.basename(os.readlink(name_of(point)))
        # Private, or a disk that is mounted later would arrive writable and unmasked.
        mount(None, name_of(tree), mounting.RECURSIVE | mounting.PRIVATE)
        flags = NO_SUID | (0 if wanted.is_device else NO_DEVICES) | (0 if wanted.is_writable else READ_ONLY)
        if not mounting.restrict_tree(tree, flags):
            for below in self._mounts.points_on_stage(place):
                with closing(_open(tree, below)) as fd:
                    restrict(name_of(fd), flags)
        return tree

    def _move(self, tree: int, path: str, top: int, top_path: str) -> None:
        """Move a mount to a path of the tree `top`."""
        holder = _holder(path, self._layout)
        if holder and self._layout[holder].source != holder and self._layout[path].source == path:
            # In the caller's own folder, a mount could otherwise be moved away from the path by which it is masked.
            for folder in prefixes(os.path.dirname(path)):
                for _ in self._mounts.each_copy(folder) if within(folder, holder) and folder != holder else ():
                    self._mounts.pin(folder)
        with closing(_open(top, path[len(top_path) :])) as point:
            mounting.move_tree(tree, point)
        with closing(_open(top, path[len(top_path) :])) as found:
            if not os.path.sameopenfile(found, tree):
                raise OSError(f"{path} changed while the sandbox was being built")

    def _make_point(self, path: str, *, is_folder: bool) -> None:
        def make(folder: int, name: str) -> None:
            _make(folder, name, is_folder=is_folder)

        self._in_own_folder(path, make)

    def _make_link(self, path: str, target: str) -> None:
        def make(folder: int, name: str) -> None:
            with suppress(OSError):
                if os.readlink(name, dir_fd=folder) != target:  # the owner has since chosen another version
                    os.unlink(name, dir_fd=folder)
            with suppress(FileExistsError):
                os.symlink(target, name, dir_fd=folder)

        self._in_own_folder(path, make)

    def _in_own_folder(self, path: str, make: Callable[[int, str], None]) -> None:
        """Make the folders on the way to a path, and call `make` with the last. In the machine's files, do nothing."""
        holder = _holder(path, self._layout) or ("/dev" if within(path, "/dev") else "")
        around = self._layout.get(holder)
        if around is None:
            folder = os.dup(self._devices if holder else self._memory)
        elif around.in_memory:
            folder = _open(self._memory, around.source)
        elif around.is_callers:
            with closing(os.open("/", os.O_PATH)) as machine:
                folder = _open(machine, around.source)
        else:
            return
        *names, last = path[len(holder) + 1 :].split("/")
        for name in names:
            with closing(folder) as parent:
                _make(parent, name, is_folder=True)
                folder = _open(parent, name)
            if ~(mode := os.fstat(folder).st_mode) & stat.S_IRWXU:  # or the caller would stay shut out of its project
                os.chmod(name_of(folder), mode | stat.S_IRWXU)
        with closing(folder):
            make(folder, last)


def _holder(path: str, mounts: dict[str, Mount]) -> str:
    """The innermost mount above a path. Empty if that is the sandbox's root."""
    return next((above for above in prefixes(path.rpartition("/")[0]) if above in mounts), "")


def _make(folder: int, name: str, *, is_folder: bool) -> None:
    """See to it that a name is a folder, or a file. Whatever else the caller has put there is renamed."""
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISDIR(mode) == is_folder and not stat.S_ISLNK(mode):
            return
        os.rename(name, f"{name[:60]}.moved-{os.urandom(3).hex()}", src_dir_fd=folder, dst_dir_fd=folder)
    if is_folder:
        os.mkdir(name, 0o755, dir_fd=folder)
    else:
        os.mknod(name, stat.S_IFREG | 0o644, dir_fd=folder)


def _open(folder: int, path: str) -> int:
    """A descriptor of what is at a path below a folder. Raises OSError if that is missing, or a link is on the way."""
    fd = open_below(folder, path)
    if fd is None or stat.S_ISLNK(os.fstat(fd).st_mode):
        raise OSError(f"{path} changed while the sandbox was being built")
    return fd
