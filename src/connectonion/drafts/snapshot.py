"""Turning the files of a draft, or of the project, into a tree in the draft's store.

git never opens those files: it could be led through a link, or into a nested repository. They are read here and handed
to it. A file is read again only if its stamp has changed, which no program can prevent.
"""

import marshal
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any, NamedTuple

from connectonion.access.paths import by_folder
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.drafts.folder import ABSENT, Folder, if_present, join, open_file, statuses
from connectonion.drafts.git import FILE, LINK, PROGRAM, Store, TreeEdit
from connectonion.drafts.names import is_reserved
from connectonion.drafts.parallel import in_shares
from connectonion.drafts.room import Room

_STAMPS_VERSION = 1
_TICK_NS = 20_000_000  # file times advance in ticks, so a stamp as new as this may hide a second edit
_COARSE_TICK_NS = 2_000_000_000  # on a file system that keeps whole seconds
_DEEPEST, _LONGEST = 100, 3000  # of a path, in folders and in bytes
_PIECE_BYTES = 1 << 20
_READS = 3


def stamp(status: os.stat_result, now: int) -> int:
    """A number that changes with a file. Zero, which matches nothing, for a file that changed just now."""
    changed = status.st_ctime_ns
    return 0 if abs(now - changed) < (_TICK_NS if changed % 10**9 else _COARSE_TICK_NS) else changed + status.st_ino


class Snapshot(NamedTuple):
    """A tree, and the paths that could not be read. Those keep what they had in the last one."""

    tree: str
    unread: list[str]


class Scan:
    """One look at a draft, which finds what differs from the last snapshot and reads no file yet.

    It covers the files of `base`, and every other that `is_skipped` does not pass, given a path and whether it is a
    folder. That is asked again only after the base or a .gitignore has changed. For the first snapshot, which becomes
    the base, `base` is the paths that were copied.
    """

    def __init__(
        self, store: Store, files: Folder, base: str | Collection[str], is_skipped: Callable[[str, bool], bool]
    ) -> None:
        self._store, self._files, self._base, self._is_skipped = store, files, base, is_skipped
        self._now = time.time_ns()
        # For each folder: its stamp, its .gitignore's, its files' names and stamps, its folders, and what was skipped.
        self._old: dict[str, Any]
        self._tree: str | None
        self._old_base: str | None
        self._tree, self._old_base, self._old = _read_stamps(store, "draft") or (None, None, {})
        self._new: dict[str, Any] = {}
        self._read: list[str] = []
        self._gone: list[str] = []
        self._locked: list[str] = []
        self._unread: list[str] = []
        self._newest = 0
        known = list(self._old) if self._old_base == base else []
        count = sum(len(self._old[folder][2]) for folder in known)
        self._unchanged = set[str]().union(*in_shares(self._unchanged_among, known, count))
        self._enter("", self._old_base != base)

    @property
    def has_changes(self) -> bool:
        return bool(self._read or self._gone)

    @property
    def quiet_seconds(self) -> float:
        """How long ago the newest change was made."""
        return abs(self._now - self._newest) / 1e9

    @property
    def locked(self) -> list[str]:
        """The folders and the changed files that the host's user has no right to read."""
        return [
            *self._locked,
            *(path for path, status in self._files.statuses(self._read) if not status.st_mode & 0o400),
        ]

    def start_from(self, tree: str, different: Iterable[str]) -> None:
        """Base the first snapshot on a tree, so that it reads only the files that the tree lacks or that differ."""
        held = set(self._store.paths(tree))
        same = held.intersection(self._read).difference(different)
        self._tree, self._gone = tree, list(held - same)
        self._read = [path for path in self._read if path not in same]

    def snapshot(self, room: Room) -> Snapshot:
        tree = self._tree
        if self.has_changes or tree is None:
            tree, unread = _import(self._store, self._files, tree, self._read, self._gone, room)
            for folder, names in by_folder(unread).items():  # so that they are tried again
                _, rules, all_names, stamps, *rest = self._new[folder]
                stamps = [0 if name in names else each for name, each in zip(all_names, stamps, strict=True)]
                self._new[folder] = (0, rules, all_names, stamps, *rest)
            self._unread += unread
        base = self._base if isinstance(self._base, str) else tree
        if (stamps := (tree, base, self._new)) != (self._tree, self._old_base, self._old):
            _write_stamps(self._store, "draft", stamps)
        return Snapshot(tree, [*self._locked, *self._unread])

    @cached_property
    def _given(self) -> set[str]:
        """The files of the base, and its folders with a slash."""
        paths = set(self._store.paths(self._base) if isinstance(self._base, str) else self._base)
        for folder in by_folder(list(paths)):
            while folder and f"{folder}/" not in paths:
                paths.add(f"{folder}/")
                folder = folder.rpartition("/")[0]
        return paths

    def _unchanged_among(self, folders: Sequence[str]) -> list[str]:
        return [folder for folder, fd in self._files.each_opened(folders) if _is_unchanged(fd, self._old[folder])]

    def _enter(self, folder: str, has_new_rules: bool) -> None:
        new: Any = self._old.get(folder)
        if has_new_rules or folder not in self._unchanged:
            with self._files.opened(folder) as fd:
                new, has_new_rules = self._list(fd, folder, os.fstat(fd), new, has_new_rules)
        self._new[folder] = new
        for name in new[4]:
            path = join(folder, name)
            try:
                self._enter(path, has_new_rules)
            except PermissionError:
                self._locked.append(path)
                self._new.update(item for item in self._old.items() if f"{item[0]}/".startswith(f"{path}/"))
            except OSError as error:
                if error.errno not in ABSENT:
                    raise
                self._gone.append(path)

    def _list(self, fd: int, folder: str, status: os.stat_result, old: Any, has_new_rules: bool) -> tuple[Any, bool]:
        _, old_rules, old_names, old_stamps, old_folders, old_skipped = old or (0, None, [], [], [], [])
        found, before = dict(statuses(fd, os.listdir(fd))), dict(zip(old_names, old_stamps, strict=True))
        rules = stamp(found[".gitignore"], self._now) if ".gitignore" in found else None
        has_new_rules = has_new_rules or rules == 0 or rules != old_rules
        verdicts = dict.fromkeys(old_skipped, False) | dict.fromkeys([*before, *(f"{n}/" for n in old_folders)], True)
        names, stamps, folders, skipped, read = [], [], [], [], []
        for name, each in found.items():
            is_folder = stat.S_ISDIR(each.st_mode)
            key = f"{name}/" if is_folder else name
            is_covered = None if has_new_rules else verdicts.get(key)
            if not (is_folder or stat.S_ISREG(each.st_mode) or stat.S_ISLNK(each.st_mode)):
                continue
            if not (self._covers(join(folder, key), has_new_rules) if is_covered is None else is_covered):
                skipped.append(key)
            elif is_folder:
                folders.append(name)
            else:
                names.append(name)
                stamps.append(stamp(each, self._now))
                if not stamps[-1] or stamps[-1] != before.get(name):
                    read.append(join(folder, name))
                    self._newest = max(self._newest, each.st_ctime_ns)
        if gone := (before.keys() - names) | (set(old_folders) - set(folders)):
            self._gone += (join(folder, name) for name in gone)
            self._newest = max(self._newest, status.st_ctime_ns)
        self._read += read
        return (stamp(status, self._now), rules, names, stamps, folders, skipped), has_new_rules

    def _covers(self, key: str, is_one_of_many: bool) -> bool:
        """Whether a path is covered. For many, it is quicker to list the base first than to ask git about each."""
        if is_reserved(key):
            return False
        if is_one_of_many and key in self._given:
            return True
        if key.count("/") > _DEEPEST or len(os.fsencode(key)) > _LONGEST:
            self._unread.append(key.rstrip("/"))
            return False
        return not self._is_skipped(key.rstrip("/"), key.endswith("/")) or key in self._given


def _is_unchanged(fd: int, old: Any) -> bool:
    """Whether a folder and its files have the stamps that they had. Most of a scan's time is spent here."""
    lstat = os.lstat
    try:
        return bool(
            old[0] == (each := os.fstat(fd)).st_ctime_ns + each.st_ino
            and [(each := lstat(name, dir_fd=fd)).st_ctime_ns + each.st_ino for name in old[2]] == old[3]
            and (old[1] is None or old[1] == (each := lstat(".gitignore", dir_fd=fd)).st_ctime_ns + each.st_ino)
        )
    except OSError:  # listing it will meet the same error, if that matters
        return False


def snapshot_of_project(
    store: Store, files: Folder, paths: Sequence[str], is_secret: Callable[[str], bool], room: Room
) -> str:
    """The tree of some of the project's files. `is_secret` is asked about each link."""
    noted: tuple[str | None, dict[str, int]] = _read_stamps(store, "project") or (None, {})
    tree, old = noted
    new: dict[str, int] = {}
    for plain, links in in_shares(partial(_stamps_of, files, time.time_ns()), paths, len(paths)):
        new |= plain
        new |= {path: each for path, each in links.items() if not is_secret(path)}
    read = [path for path, each in new.items() if not each or each != old.get(path)]
    if read or len(new) != len(old) or tree is None:
        tree, unread = _import(store, files, tree, read, old.keys() - new.keys(), room)
        remember_project(store, tree, new | dict.fromkeys(unread, 0))
    return str(tree)


def _stamps_of(files: Folder, now: int, paths: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
    """The stamps of the plain files among some paths, and those of the links."""
    plain, links = {}, {}
    for path, status in files.statuses(filterfalse(is_reserved, paths)):
        if stat.S_ISREG(status.st_mode):
            plain[path] = stamp(status, now)
        elif stat.S_ISLNK(status.st_mode):
            links[path] = stamp(status, now)
    return plain, links


def remember_project(store: Store, tree: str, stamps: dict[str, int]) -> None:
    """Note that the project's files with these stamps make this tree."""
    _write_stamps(store, "project", (tree, stamps))


def remembered_trees(store: Store) -> list[str]:
    return [stamps[0] for side in ("draft", "project") if (stamps := _read_stamps(store, side))]


def _import(
    store: Store, files: Folder, tree: str | None, read: Iterable[str], gone: Iterable[str], room: Room
) -> tuple[str, list[str]]:
    """A tree with some paths read afresh and some removed, and the paths that could not be read."""
    unread: list[str] = []
    with store.editing(tree) as edit:
        for path in gone:
            edit.remove(path)
        for folder, names in by_folder(read).items():
            waiting = set(names)
            with suppress(PermissionError), if_present(), files.opened(folder) as fd:
                for name in names:
                    with suppress(PermissionError), if_present():
                        if _add(edit, fd, name, join(folder, name), room):
                            waiting.remove(name)
            unread += (join(folder, name) for name in waiting)
    return edit.tree, unread


def _add(edit: TreeEdit, fd: int, name: str, path: str, room: Room) -> bool:
    """Add a file or a link. False for a link named .gitmodules, which git refuses."""
    if stat.S_ISLNK(os.lstat(name, dir_fd=fd).st_mode):
        with suppress(OSError):  # it may be a link no longer
            target = os.fsencode(os.readlink(name, dir_fd=fd))
            if ".gitmodules" not in path.lower().split("/"):
                edit.add(path, LINK, len(target), [target])
                return True
        return False
    file, status = open_file(fd, name)
    try:
        mode = PROGRAM if status.st_mode & stat.S_IXUSR else FILE
        room.take(status.st_size, printable(path))
        if status.st_size < _PIECE_BYTES:
            data = os.read(file, status.st_size + 1)
            if len(data) <= status.st_size:
                edit.add(path, mode, len(data), [data])
                return True
        for _ in range(_READS):
            size = os.fstat(file).st_size
            room.take(max(0, size - status.st_size), printable(path))
            edit.add(path, mode, size, _pieces(file, size))
            if os.fstat(file).st_size >= size:
                return True
    finally:
        os.close(file)
    raise UserError(f"{printable(path)} keeps shrinking while it is read. Try again once it is at rest.")


def _pieces(file: int, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, as git was promised. If the file is shorter by now, zeros fill them up."""
    for start in range(0, size, _PIECE_BYTES):
        wanted = min(_PIECE_BYTES, size - start)
        yield os.pread(file, wanted, start).ljust(wanted, b"\0")


def _read_stamps(store: Store, side: str) -> Any:
    """The stamps from the last snapshot of `draft` or `project`. They only save time, so a damaged file gives None."""
    with suppress(OSError, EOFError, ValueError, TypeError), open(f"{store.folder}/{side}.stamps", "rb") as file:
        version, stamps = marshal.loads(file.read())
        return stamps if version == _STAMPS_VERSION else None
    return None


def _write_stamps(store: Store, side: str, stamps: tuple[Any, ...]) -> None:
    path = f"{store.folder}/{side}.stamps"
    with suppress(OSError):
        with open(f"{path}.new", "wb") as file:
            file.write(marshal.dumps((_STAMPS_VERSION, stamps)))
        os.replace(f"{path}.new", path)
