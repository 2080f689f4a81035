"""Which files are secrets, however they are reached: by name, through a link, or as another name of the same file."""

import errno
import itertools
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from connectonion.access import known
from connectonion.access.mounts import current_mounts
from connectonion.access.paths import Resolved, UnknowableError, lstat, prefixes, resolve, scan_folder, within
from connectonion.access.rules import NAMES_IN_HOME, SecretRules, fold
from connectonion.access.watch import CLOCK_TICK_NS, Change, FolderWatch
from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable

_SAME_FOR_EVERY_PROCESS = ("/proc/self/mounts", "/proc/self/net")  # where /proc/mounts and /proc/net lead
_INDEX_SECONDS = 5.0
_PROJECT_ENTRIES = 2_000
_ENTRIES_IN_A_SECRET = 200
_UNSCANNED_FOLDERS = frozenset({".git", "node_modules", ".venv", "venv", "__pycache__", "site-packages"})


class SecretError(ConnectOnionError):
    """The reason for a refusal, fit for a caller."""


def secret_error(path: str) -> SecretError:
    return SecretError(f"`{printable(path)}` is a secret, or leads to one, and secrets stay on the host")


class Secrets:
    """The secrets of one project and one home folder. `extra` is the owner's `secrets:` list."""

    def __init__(self, project: str, home: str, extra: Sequence[str] = ()) -> None:
        self.project = project
        self.home = home
        self.extra = tuple(extra)
        self._real_project = os.path.realpath(project)
        self._real_home = os.path.realpath(home)
        self._rules: SecretRules | None = None
        self._last_index: SecretIndex | None = None
        self._lock = threading.Lock()
        self._watch = FolderWatch()

    @property
    def rules(self) -> SecretRules:
        mounts = current_mounts()
        if self._rules is None or self._rules.mounts is not mounts:
            self._rules = SecretRules(self._real_project, self._real_home, self.extra, mounts)
        return self._rules

    def _index(self, hard_link: os.stat_result | None = None) -> "SecretIndex":
        """The index, made again when it is old or a change in the project's root or the home folder outdates it."""
        with self._lock:
            index, rules, changes = self._last_index, self.rules, set(self._watch.changes())
            if (
                index is None
                or not index.is_current(rules)
                or any(map(index.is_outdated_by, changes))
                or (hard_link and index.predates(hard_link))
            ):
                self._last_index = None
                self._watch.add(self._real_project)
                self._watch.add(self._real_home)
                index = self._last_index = SecretIndex(rules, self._real_project, self._real_home)
            return index

    def covers(self, path: str, cwd: str = "/") -> bool:
        """Whether a command in `cwd` would get a secret by reading the path."""
        try:
            self.require_public(path, cwd)
        except SecretError:
            return True
        return False

    def require_public(self, path: str, cwd: str) -> Resolved:
        """Where the path leads. Raises SecretError if that is a secret."""
        try:
            resolved = resolve(path, cwd)
        except UnknowableError:
            raise secret_error(path) from None
        if self._is_secret(resolved):
            raise secret_error(path)
        return resolved

    def _is_secret(self, resolved: Resolved) -> bool:
        path, links, status = resolved
        if status and (stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode)):
            return path not in known.HARMLESS_DEVICES and not resolved.is_own
        hard_link = status if status and status.st_nlink > 1 and stat.S_ISREG(status.st_mode) else None
        index = self._index(hard_link)
        if hard_link and (hard_link.st_dev, hard_link.st_ino) in index.files:
            return True
        if path == index.host_yaml:
            return False
        own_yaml = index.host_yaml in links  # it may be a link to a file kept elsewhere
        return any(self.rules.match(step) or index.holds(step) for step in ((path,) if own_yaml else (path, *links)))

    def open(self, path: str, cwd: str) -> int:
        """A read-only descriptor, for the host to read or to hand on. Raises SecretError or OSError."""
        if "\0" in path or not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        resolved = self.require_public(path, cwd)
        if resolved.is_own and not any(within(resolved.path, shared) for shared in _SAME_FOR_EVERY_PROCESS):
            raise SecretError(f"`{printable(path)}` would be the host's own, which stays on the host")
        # Open the path as it was given, so that errors are the system's own. One through /proc would lead to another
        # file for the host than for the command, so there the resolved path is opened.
        full = os.path.join(cwd, path)
        try:
            fd = os.open(resolved.path if _through_proc(full, resolved) else full, os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        try:
            self._check_opened(fd, path, resolved)
            os.set_blocking(fd, True)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _check_opened(self, fd: int, path: str, expected: Resolved) -> None:
        """Make sure that the open file is the one that was checked, since a link may have been swapped in between."""
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):  # as a command's stdin, it would open a way in through /dev/stdin/NAME
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if expected.status and os.path.samestat(status, expected.status):
            return
        again = self.require_public(expected.path, "/")  # an editor may have saved the file just now
        now = lstat(again.path) if again.is_own else again.status
        if now is None or not os.path.samestat(status, now):
            raise SecretError(f"`{printable(path)}` changed while it was being opened; try again")

    def places(self) -> list[str]:
        """The real paths of the known secrets, existing or not."""
        return sorted(self._index().places)

    def known_below(self, folder: str) -> set[str]:
        """The secrets in a real folder that are known without a walk, and that `rules.names` does not describe."""
        places = {place for place in self._index().places if within(place, folder)}
        for home in self.rules.homes:
            if within(home, folder) or within(folder, home):
                places.update(f"{home}/{path}" for path in known.IN_HOME)
        places.add("/proc")
        return {
            place
            for place in places
            if within(place, folder) and os.path.lexists(place) and not self.rules.is_secret_name(*os.path.split(place))
        }

    def needs_walk(self, folder: str) -> bool:
        """Whether a real folder may hold secrets that neither `rules.names` nor `known_below` gives away."""
        if within(folder, "/proc") or any(
            within(g.folder, folder) or within(folder, g.folder) for g in self.rules.globs
        ):
            return True
        return any((status := lstat(path)) and status.st_nlink > 1 for path in self._index().files.values())

    def suspects_in(self, folder: str) -> Callable[[str], bool]:
        """A quick test for names in a real, public folder: a plain file or folder that fails it is no secret."""
        if "/proc/" in f"{folder}/":
            return lambda _: True
        rules = self.rules
        names = NAMES_IN_HOME | self._index().names_in(folder)
        globs = [(glob, glob.states_at(folder)) for glob in rules.globs]

        def is_suspect(name: str) -> bool:
            if fold(name) in names or rules.is_secret_name(folder, name):
                return True
            return bool(globs) and any(glob.done(glob.step(states, name)) for glob, states in globs)

        return is_suspect

    def inodes(self) -> frozenset[int]:
        """The inodes of the known secret files, by which a walk spots a hard link without a system call."""
        return frozenset(inode for _, inode in self._index().files)


def _through_proc(full: str, resolved: Resolved) -> bool:
    return "/proc/" in full or any(link.startswith(("/proc/", "/dev/")) for link in resolved.links)


class SecretIndex:
    """The secrets that a name does not give away: the targets of secrets that are links, and inodes for hard links.

    It is made from one bounded scan of the project, the home folder and the known places.
    """

    def __init__(self, rules: SecretRules, project: str, home: str) -> None:
        self._rules = rules
        self._roots = (project, home)
        self._began = time.time_ns()
        self.places: set[str] = set()  # real paths, existing or not
        self.files: dict[tuple[int, int], str] = {}  # by device and inode
        self.host_yaml = os.path.realpath(f"{project}/.co") + "/host.yaml"
        self._add_known_places(home)
        self._add_project(project)
        self._add_second_mounts()
        self._folded = frozenset(map(fold, self.places))
        self._expires = time.monotonic() + _INDEX_SECONDS
        self._on_the_way = {name for place in self._folded for name in place.split("/")}
        self._by_folder: dict[str, set[str]] = {}
        for folder, name in map(os.path.split, self._folded):
            self._by_folder.setdefault(folder, set()).add(name)

    def is_current(self, rules: SecretRules) -> bool:
        return rules is self._rules and time.monotonic() < self._expires

    def is_outdated_by(self, change: Change) -> bool:
        """Whether a change calls for a new scan. A plain file that comes and goes, such as a journal, does not."""
        folder, name = change.folder, change.name
        if not name or change.is_folder or self._rules.is_secret_name(folder, name):
            return True
        return fold(name) in self._on_the_way or self._rules.match(f"{folder}/{name}")

    def predates(self, status: os.stat_result) -> bool:
        """Whether a file may have gained a name since the scan."""
        return self._began - CLOCK_TICK_NS < status.st_ctime_ns <= time.time_ns()

    def holds(self, path: str) -> bool:
        return not self._folded.isdisjoint(prefixes(fold(path)))

    def names_in(self, folder: str) -> set[str]:
        return self._by_folder.get(fold(folder), set())

    def _add_second_mounts(self) -> None:
        """Add the other paths of each secret, and each mount that shows a part of one."""
        mounts = self._rules.mounts
        for point in mounts.by_point:
            for alias in mounts.aliases(point):
                if self._rules.match(alias) or not self.places.isdisjoint(prefixes(alias)):
                    self._add(point)
        self.places.update(*map(mounts.aliases, list(self.places)))

    def _add_known_places(self, home: str) -> None:
        for path in self._rules.paths:
            self._add(_in_real_folder(path))
        present = self._add_named(home)
        self.places.update(f"{home}/{name}" for name in (".co", ".ssh", ".gnupg", ".netrc", ".git-credentials"))
        for path in known.IN_HOME:
            if path.partition("/")[0] in present:
                self._add(_in_real_folder(f"{home}/{path}"))
            else:
                self.places.add(f"{home}/{path}")
        self._add_named(os.path.realpath(known.HOST_KEYS_FOLDER))

    def _add_named(self, folder: str) -> set[str]:
        """Add what is secret by name in a folder, and return all of the folder's names."""
        names = {entry.name for entry in scan_folder(folder)}
        for name in names:
            if self._rules.is_secret_name(folder, name):
                self._add(f"{folder}/{name}")
        return names

    def _add_project(self, project: str) -> None:
        def is_secret(entry: os.DirEntry[str]) -> bool:
            named = self._rules.is_secret_name(entry.path.rpartition("/")[0], entry.name)
            return named or any(glob.covers(entry.path) for glob in self._rules.globs)

        def enter(entry: os.DirEntry[str]) -> bool:
            return entry.name not in _UNSCANNED_FOLDERS and not is_secret(entry)

        self._add_named(project)
        if os.path.isfile(f"{project}/.env/pyvenv.cfg"):
            self.places.discard(f"{project}/.env")
        for entry in itertools.islice(_breadth_first(project, enter), _PROJECT_ENTRIES):
            if is_secret(entry) and entry.path not in self.places:
                self._inspect(entry.path)

    def _add(self, path: str) -> None:
        if path not in self.places:
            self.places.add(path)
            self._inspect(path)

    def _inspect(self, path: str) -> None:
        status = lstat(path)
        if status is None:
            return
        if stat.S_ISLNK(status.st_mode):
            self._add_target(path)
        elif stat.S_ISREG(status.st_mode):
            self.files[status.st_dev, status.st_ino] = path
        elif stat.S_ISDIR(status.st_mode) and not os.path.exists(f"{path}/pyvenv.cfg"):
            self._add_contents(path)

    def _add_contents(self, folder: str) -> None:
        for entry in itertools.islice(_breadth_first(folder, lambda _: True), _ENTRIES_IN_A_SECRET):
            if entry.path == self.host_yaml or (status := lstat(entry.path)) is None:
                continue
            if stat.S_ISREG(status.st_mode):
                self.files[status.st_dev, status.st_ino] = entry.path
            elif stat.S_ISLNK(status.st_mode) and not _is_installed_software(entry.path):
                self._add_target(entry.path)

    def _add_target(self, link: str) -> None:
        if target := link_target(link, self._roots):
            self._add(target)


def link_target(link: str, roots: Sequence[str]) -> str | None:
    """The path that becomes secret because a secret links to it. None for a device, or a folder above `roots`."""
    target = os.path.realpath(link)
    if os.path.isdir(target):
        return None if any(within(root, target) for root in roots) else target
    return target if os.path.isfile(target) else None


def _in_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_installed_software(link: str) -> bool:
    """Whether a link inside a secret folder leads to a program, as cloud tools' links to their interpreter do."""
    return os.path.realpath(link).startswith("/usr/") or (os.path.isfile(link) and os.access(link, os.X_OK))


def _breadth_first(root: str, enter: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
    folders = deque([root])
    while folders:
        for entry in scan_folder(folders.popleft()):
            yield entry
            if entry.is_dir(follow_symlinks=False) and enter(entry):
                folders.append(entry.path)
