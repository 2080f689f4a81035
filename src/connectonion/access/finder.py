"""The one search for secrets. The gate, the guards, the file tools, copies, Landlock and every view use what it finds.

The rules judge a path by itself. Only a search learns the rest: what a secret links to, which files are hard links to
one, and where all of them are, so that each can be masked. The folders are then watched, and only changes are read.
"""

import itertools
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Literal, NamedTuple

from connectonion.access import known
from connectonion.access.git import repository_in
from connectonion.access.globs import fold, in_real_folder
from connectonion.access.hard_links import SecretInodes, first_files_in
from connectonion.access.names import is_key_name
from connectonion.access.paths import folders_above, lstat, real_path, within
from connectonion.access.places import Places, inner_link_target, link_target, users_homes
from connectonion.access.rules import ReadFile, SecretRules
from connectonion.access.watch import CLOCK_TICK_NS, FolderWatch
from connectonion.core.errors import ConnectOnionError
from connectonion.core.quick_work import may_take_long

Kind = Literal[
    "secret",  # a file or a folder
    "link",  # a secret that is a link. Its target is found too.
    "unsearched",  # a folder that is too deep, or that the host may not list
    "private",  # in /etc, and closed to other users
    "socket",
    "pipe",
    "repository",
    "read_only",  # a pasted rule denies writes to it, or a view protects it
]

_REFRESH_SECONDS = 5.0  # what no watch reports, such as a new link inside a secret folder, counts after this long
_SLICE_SECONDS = 0.02  # the longest that a walk holds the lock
_QUICK_CHANGES = 32  # more than this are not examined on the event loop
_SETTLING_ROUNDS = 100
_DEEPEST_BYTES = 3500  # the paths in a deeper folder may be too long for the kernel
_NOT_ENTERED = frozenset({"/proc", "/sys", "/dev", "/usr", "/nix"})  # unless one is itself the folder to search
_BULK_OF_A_REPOSITORY = frozenset({"objects", "refs", "logs"})
_serials = itertools.count()


class SearchError(ConnectOnionError):
    """Why some folders cannot be searched for secrets."""


class Found(NamedTuple):
    """One file or folder that some route must treat specially."""

    kind: Kind
    inode: int
    serial: int  # new whenever the path may lead to another file, since inodes are reused


class SecretFinder:
    """Knows the secrets in some folders (its trees) to any depth, and in the known places of the machine.

    Any thread may use it. Call `update` first, and then ask.
    """

    def __init__(self, rules: SecretRules, *, watches: bool = True) -> None:
        self.rules = rules
        self.watch = FolderWatch(enabled=watches)
        self.on_change: Callable[[], None] = lambda: None  # called, on any thread, when `found` has changed
        self.found: Mapping[str, Found] = {}  # replaced and never changed, so that it needs no lock
        self.places = Places({})
        self.inodes = SecretInodes()
        self.listings = 0  # counts the changes in the folders above secrets, which Landlock grants entry by entry
        self._lock = threading.Lock()
        self._found: dict[str, Found] = {}
        self._secret_paths: tuple[object, list[str]] = None, []
        self._is_changed = False
        self._unwalked: dict[str, deque[str]] = {}  # for each tree, the folders that are yet to be listed
        self._listed: set[str] = set()
        self._walk_again: set[str] = set()  # the folders in which hard links to new secrets are yet to be looked for
        self._protected: dict[str, set[str]] = {}  # names, by folder
        self._listed_once: set[str] = set()  # folders outside the trees, whose own entries alone are searched
        self._queue: dict[str, bool] = {}  # paths to examine, and whether each is new
        self._above_places: set[str] = set()
        self._above_secrets: set[str] = set()
        self._targets: dict[str, str] = {}  # where each secret that is a link leads
        self._suspects: set[str] = set()  # paths that are public only while git tracks them or they hold no key
        self._tracked = rules.tracked.stamp()
        self._refreshed_ns, self._refresh_at = 0, 0.0

    def is_secret(self, path: str, read: ReadFile | None = None) -> bool:
        """Whether a real path is a secret or lies in one. It does not look for hard links."""
        verdict = self.rules.judge(path, read)
        if verdict == "secret" or path in self.rules.public_settings:
            return verdict == "secret"
        return self.places.hide(path, verdict, self.rules)

    def suspect_names_in(self, folder: str) -> Callable[[str], object]:
        """A quick test of the names in a real, public folder. A plain file or folder that fails it is public.

        A link, a device or a file with several hard links is not plain.
        """
        if self.is_secret(f"{folder}/\1") or "/proc/" in f"{folder}/":  # if any name would be a secret here
            return lambda _: True
        by_rule, by_place = self.rules.suspects_in(folder), self.places.names_in(folder)
        return (lambda name: by_rule(name) or fold(name) in by_place) if by_place else by_rule

    def suspect_entries(self, by_name: Callable[[str], object]) -> Callable[[os.DirEntry[str]], bool]:
        """Such a test for a folder's entries, which also passes all that are not plain. It makes no system call."""
        inodes = self.inodes.paths

        def is_suspect(entry: os.DirEntry[str]) -> bool:
            if not (entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False)):
                return True
            return bool(by_name(entry.name) or entry.inode() in inodes)

        return is_suspect

    def secrets_among(self, found: Mapping[str, Found]) -> Sequence[str]:
        """The secrets and secret links in one value of `found`. Each repository asks, so the last answer is kept."""
        if (last := self._secret_paths)[0] is not found:
            last = self._secret_paths = found, [path for path, each in found.items() if each.kind in ("secret", "link")]
        return last[1]

    def has_searched(self, folder: str) -> bool:
        """Whether a folder lies in a tree."""
        return self._tree_of(folder) is not None

    def for_one_walk(self) -> "SecretFinder":
        """A finder that starts with this one's links and hard links, and watches nothing."""
        other = SecretFinder(self.rules, watches=False)
        with self._locked():
            other._targets, other.inodes = dict(self._targets), self.inodes.copy()
        return other

    def use(self, rules: SecretRules) -> None:
        """Go on with the rules for a new table of mounts."""
        may_take_long()
        with self._locked():
            old, self.rules, self._refresh_at = self.rules.mounts.by_point, rules, 0
            for point, _ in old.items() ^ rules.mounts.by_point.items():
                self._search_again({point})

    def protect(self, paths: Iterable[str]) -> None:
        """Report these paths as `read_only`, anew whenever one is replaced. They must lie in trees."""
        for path in itertools.filterfalse(self._is_protected, paths):
            folder, _, name = path.rpartition("/")
            with self._locked():
                self._protected.setdefault(folder, set()).add(name)
                self._queue.setdefault(path, False)

    def _is_protected(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in self._protected.get(folder, ())

    def update(
        self,
        trees: Sequence[str],
        listed: Sequence[str] = (),
        *,
        linked: os.stat_result | None = None,
        settle: bool = True,
    ) -> None:
        """Returns once all that exists now in these trees, and directly in the `listed` folders, has been found.

        `linked` is a file with hard links that is about to be judged. A folder that is moved during a walk may be
        missed at both of its places, so with `settle` this goes on until none has been. Raises SearchError.
        """
        if linked and self._refreshed_ns - CLOCK_TICK_NS < linked.st_ctime_ns <= time.time_ns():
            self._refresh_at = 0  # it may have gained a name in a secret folder
        if self._is_current(trees, listed):
            return
        for attempt in range(_SETTLING_ROUNDS):
            with self._locked():
                self._add_folders(trees, listed)
                has_moved = self._take_changes()
                waiting = self._work(trees)
            has_walked = waiting is not None
            while waiting:
                time.sleep(0)  # let in a thread that needs only another tree
                with self._locked():
                    waiting = self._work(trees)
            if not settle or not has_walked or (attempt and not has_moved):
                return
        raise SearchError("folders are being moved too fast to be searched for secrets")

    def _is_current(self, trees: Sequence[str], listed: Sequence[str]) -> bool:
        """Whether an update would have nothing to do, as is usual. It is quicker to tell than to do one."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            has_walk = self._walk_again or any(self._unwalked.values())
            has_work = has_walk or self._queue or time.monotonic() >= self._refresh_at
            has_all = all(map(self._tree_of, trees)) and self._listed_once.issuperset(listed)
            return not has_work and has_all and self.watch.is_quiet() and self.rules.tracked.stamp() == self._tracked
        finally:
            self._lock.release()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            may_take_long()
            self._lock.acquire()
        try:
            yield
        finally:
            if is_changed := self._is_changed:
                self._publish()
            self._lock.release()
            if is_changed:
                self.on_change()

    def _publish(self) -> None:
        """Show other threads what has been found."""
        self._is_changed, self.found = False, dict(self._found)
        secrets = (path for path, found in self.found.items() if found.kind == "secret")
        above = {folder for path in secrets for folder in folders_above(path)}
        self.listings += above != self._above_secrets
        self._above_secrets = above

    def _add_folders(self, trees: Sequence[str], listed: Iterable[str]) -> None:
        for tree in trees:
            if tree not in self._unwalked and not self._tree_of(tree):
                self._unwalked[tree] = deque()
                self._queue[tree] = True
        for folder in listed:
            if folder not in self._listed_once:
                self._listed_once.add(folder)
                self._queue[folder] = True

    def _tree_of(self, path: str) -> str | None:
        """The innermost tree whose walk comes to a path."""
        while path:
            if path in self._unwalked:
                return path
            if path in _NOT_ENTERED:
                return None
            path = path.rpartition("/")[0]
        return "/" if "/" in self._unwalked else None

    def _take_changes(self) -> bool:
        """Queue what has changed. Returns whether a folder was moved."""
        changes = self.watch.changes((self.rules.project, self.rules.own_folder, self.rules.home))
        if changes.names:
            for folder, names in changes.names.items():
                self._take(folder, names)
            if changes.moved_folders:
                self._search_again(changes.moved_folders)
            if unknown := {folder for folder, names in changes.names.items() if "" in names}:
                self._queue |= {path: True for path in self._found if os.path.dirname(path) in unknown}
        if (tracked := self.rules.tracked.stamp()) != self._tracked:
            self._tracked = tracked
            self._queue = dict.fromkeys((*self._suspects, *self._found), False) | self._queue
        return bool(changes.moved_folders)

    def _take(self, folder: str, names: set[str]) -> None:
        """Queue the entries of a folder that have changed. The empty name stands for the folder and all its entries."""
        if folder == self.rules.own_folder:
            if not names.isdisjoint(("", *known.PUBLIC_SETTINGS)):  # a view shows copies of those; Landlock grants each
                self._queue[folder], self.listings = True, self.listings + 1
            return
        self.listings += folder in self._above_secrets or folder in self._above_places
        start, is_searched = os.path.join(folder, ""), folder in self._listed_once or self._tree_of(folder)
        for name in names:
            path = start + name if name else folder
            if path in self._above_places or path in self.places:
                self._refresh_at = 0
            if name and (is_searched or path in self._unwalked):
                self._queue[path] = True
        if is_searched and "" in names:
            self._queue.setdefault(folder, False)
            self._list_later(folder)

    def _search_again(self, folders: set[str]) -> None:
        """Forget what was listed at and below these folders, and queue them."""
        starts = tuple(os.path.join(folder, "") for folder in folders)
        self._listed = {folder for folder in self._listed if not folder.startswith(starts)}
        known_paths = (*self._found, *self._suspects, *self._unwalked, *self._listed_once)
        self._queue |= {path: True for path in known_paths if path.startswith(starts)}
        self._queue |= {folder: True for folder in folders if self._tree_of(folder) or folder in known_paths}

    def _list_later(self, folder: str) -> None:
        if tree := self._tree_of(folder):
            self._unwalked[tree].append(folder)
        elif folder in self._listed_once:
            self._unwalked.setdefault("", deque()).append(folder)

    def _work(self, trees: Sequence[str]) -> bool | None:
        """Do a slice of what waits. Returns whether these trees need more, or None if no folder had to be listed."""
        deadline, has_walked = time.monotonic() + _SLICE_SECONDS, False
        while True:
            if time.monotonic() >= self._refresh_at:
                self._refresh()
            if self._queue:
                self._examine_queue()
            waiting = [folders for tree, folders in self._unwalked.items() if folders and _bears_on(tree, trees)]
            # Walk again only once the walk has ended, so that one more serves every hard link that it came across.
            if not waiting and (again := {top for top in self._walk_again if _bears_on(self._tree_of(top), trees)}):
                self._walk_again -= again
                for folder in filter(os.path.isdir, again):
                    self._list_later(folder)
                continue
            if not waiting and not self._queue and self._refresh_at:
                return False if has_walked else None
            if waiting:
                may_take_long()
                has_walked = True
                while waiting[0] and time.monotonic() < deadline:
                    self._list(waiting[0].popleft())
                if waiting[0]:
                    return True

    def _examine_queue(self) -> None:
        """Examine each queued path, unless a quick test shows it to be an ordinary file, as most are."""
        if len(self._queue) > _QUICK_CHANGES:
            may_take_long()
        suspects_in = cache(self._suspects_to_examine)
        for path, is_new in list(self._queue.items()):
            folder, _, name = path.rpartition("/")
            is_known = path in self._found or path in self._listed or path in self._suspects
            if is_known or suspects_in(folder)(name) or not self._is_plain_file_or_gone(path):
                self._examine(path, is_new=is_new)
            self._queue.pop(path, None)

    def _is_plain_file_or_gone(self, path: str) -> bool:
        status = lstat(path)
        return not status or (
            stat.S_ISREG(status.st_mode) and status.st_nlink < 2 and status.st_ino not in self.inodes.paths
        )

    def _suspects_to_examine(self, folder: str) -> Callable[[str], object]:
        """A quick test of a folder's names. A plain file or folder that fails it is of no `Kind`."""
        if within(folder, "/etc") or len(folder) > _DEEPEST_BYTES // 4 - 255:
            return lambda _: True
        by_name, protected = self.suspect_names_in(folder), self._protected.get(folder)
        return (lambda name: by_name(name) or name in protected) if protected else by_name

    def _list(self, folder: str) -> None:
        """Watch a folder and examine its entries. Most are plain files and folders, which cost no system call."""
        if (found := self._found.get(folder)) and found.kind in ("secret", "link"):
            return
        self.watch.add(folder)
        self._listed.add(folder)
        tree, is_suspect = self._tree_of(folder), self.suspect_entries(self._suspects_to_examine(folder.rstrip("/")))
        in_repository = "/.git/" in f"{folder}/"
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except (FileNotFoundError, NotADirectoryError):
            self._listed.discard(folder)
            return
        except PermissionError:
            self._record(folder, "unsearched", lstat(folder), is_new=False)
            return
        except OSError as error:
            self._list_later(folder)
            raise SearchError(f"{folder} cannot be searched for secrets: {error.strerror}") from None
        for entry in entries:
            if in_repository and entry.name in _BULK_OF_A_REPOSITORY:
                continue
            if is_suspect(entry):
                self._examine(entry.path, is_new=entry.path not in self._listed)
            elif tree and entry.is_dir(follow_symlinks=False) and entry.path not in self._listed:
                self._list_later(entry.path)

    def _examine(self, path: str, *, is_new: bool) -> None:
        """Record what one path is now. If it is a folder that is new or newly public, list it later."""
        status, old = lstat(path), self._found.get(path)
        kind = self._kind_of(path, status) if status else None
        self._record(path, kind, status, is_new=is_new)
        target = link_target(path, self.rules) if kind == "link" else None
        if self._targets.get(path) != target:
            self._refresh_at = 0
            self._targets.pop(path, None)
            self._targets |= {path: target} if target else {}
        if status is None:
            self._suspects.discard(path)
            self._listed.discard(path)
        elif stat.S_ISDIR(status.st_mode) and kind in ("secret", "unsearched"):
            if path in self._listed:  # it has just become one, and must be walked again if that is undone
                self._search_again({path})
                self._listed.discard(path)
        elif stat.S_ISDIR(status.st_mode):
            is_bulk = "/.git/" in path and os.path.basename(path) in _BULK_OF_A_REPOSITORY
            if not is_bulk and (is_new or (old and old.kind in ("secret", "unsearched"))):
                self._list_later(path)

    def _kind_of(self, path: str, status: os.stat_result) -> Kind | None:
        folder, name = os.path.split(path)
        mode = status.st_mode
        is_private = within(path, "/etc") and not mode & stat.S_IROTH
        if is_private or (stat.S_ISREG(mode) and is_key_name(name)):
            self.watch.add(folder, writes=True)  # a write, or a change of mode, can alter the verdict
        if self.is_secret(path):
            if stat.S_ISREG(mode):
                self._add_inode(path, status)
            elif stat.S_ISDIR(mode) and path not in self._found:
                self._refresh_at = 0  # to learn the files in it
            if os.path.basename(folder).startswith(".env") and folder in self._listed:
                self._queue.setdefault(folder, False)  # it may have passed for a virtualenv that was being made
            return "link" if stat.S_ISLNK(mode) else "secret"
        self.inodes.discard(path, status)
        if not stat.S_ISLNK(mode) and self.rules.judge(path) == "harmless":
            self._suspects.add(path)
        if stat.S_ISREG(mode) and status.st_nlink > 1:
            if self.inodes.is_hard_link(path, status):
                return "secret"
            if self._refreshed_ns < status.st_ctime_ns <= time.time_ns():
                self._refresh_at = 0  # its other name may be new in a secret folder
        if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
            return "socket" if stat.S_ISSOCK(mode) else "pipe"
        if stat.S_ISDIR(mode) and len(os.fsencode(path)) > _DEEPEST_BYTES:
            return "unsearched"
        if is_private:
            return "private"
        if name == ".git" or (name.endswith(".git") and repository_in(path, path)):
            return "repository"
        denied = self.rules.denied_writes
        is_denied = denied and denied.suspects_in(folder)(name) and denied.covers(path)
        return "read_only" if is_denied or self._is_protected(path) else None

    def _record(self, path: str, kind: Kind | None, status: os.stat_result | None, *, is_new: bool) -> None:
        old = self._found.get(path)
        if kind is None or status is None:
            self._is_changed |= self._found.pop(path, None) is not None
        elif is_new or old is None or old[:2] != (kind, status.st_ino):
            self._found[path], self._is_changed = Found(kind, status.st_ino, next(_serials)), True
        else:
            return
        self.listings += "secret" in (kind, old and old.kind)

    def _add_inode(self, path: str, status: os.stat_result) -> None:
        if self.inodes.add(path, status):
            self._listed = set()  # its other names may be anywhere
            self._walk_again = {*self._unwalked, *self._listed_once}

    def _refresh(self) -> None:
        """Work out the places anew, look into the secret folders, and queue all that is known for another look."""
        if len(self._found) > _QUICK_CHANGES:
            may_take_long()
        rules, began = self.rules, time.time_ns()
        homes = users_homes(rules)
        self._add_folders((), (*homes, rules.project, real_path(known.HOST_KEYS_FOLDER)))
        old, self.places = self.places, self.places.renewed(rules, self._targets, self._look_into_secret_folders())
        places = self.places.paths
        denied = list(map(in_real_folder, rules.denied_writes.paths))
        self._above_places = {folder for place in (*places, *denied, *homes) for folder in folders_above(place)}
        for folder in (*self._above_places, rules.own_folder):
            if folder not in self.watch and not within(folder, "/proc") and os.path.isdir(folder):
                self.watch.add(folder, writes=folder == rules.own_folder)
        existing = filter(os.path.lexists, (*places, *denied, "/proc/keys"))
        self._queue = dict.fromkeys((*existing, *self._found), False) | self._queue
        self.listings += old.paths != places
        self._refreshed_ns, self._refresh_at = began, time.monotonic() + _REFRESH_SECONDS

    def _look_into_secret_folders(self) -> set[str]:
        """Learn the first files of each secret folder, whose hard links are secrets too. Returns its links' targets."""
        targets = set()
        for folder in [path for path, found in self._found.items() if found.kind == "secret"]:
            for entry in first_files_in(folder):
                if entry.path in self.rules.public_settings:
                    continue
                if not entry.is_symlink():
                    with suppress(OSError):
                        self._add_inode(entry.path, entry.stat(follow_symlinks=False))
                elif target := inner_link_target(entry.path, self.rules):
                    targets.add(target)
        return targets


def _bears_on(tree: str | None, asked: Sequence[str]) -> bool:
    """Whether a search of the `asked` folders must wait for a tree. All wait for the folders that lie in no tree."""
    return not tree or any(within(tree, each) or within(each, tree) for each in asked)
