"""Look at the disk for what a name cannot tell: where secrets that are links lead, and which files they are."""

import itertools
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator

from connectonion.gate.secrets import known
from connectonion.gate.secrets.resolve import lstat, within
from connectonion.gate.secrets.rules import Rules, entries, fold, prefixes

_LIFETIME = 5.0
_CLOCK_TICK_NS = 20_000_000  # two changes this close together can share a modification time
_PROJECT_ENTRIES = 2_000
_ENTRIES_IN_A_SECRET = 200
_NOT_THE_PROJECTS_OWN = frozenset({".git", "node_modules", ".venv", "venv", "__pycache__", "site-packages"})


class SecretIndex:
    """One bounded look at the project, the home folder and the known places."""

    def __init__(self, rules: Rules, project: str, home: str) -> None:
        self._rules = rules
        self._roots = (project, home)
        self._stamps = self._read_stamps()
        self._began = time.time_ns()
        settled = all(abs(self._began - stamp) > _CLOCK_TICK_NS for stamp in self._stamps)
        self._expires = time.monotonic() + (_LIFETIME if settled else 0)
        self.places: set[str] = set()  # real paths, existing or not
        self.files: dict[tuple[int, int], str] = {}  # by device and inode
        self.host_yaml = os.path.realpath(f"{project}/.co") + "/host.yaml"
        self._add_known_places(home)
        self._add_project(project)
        self._folded = frozenset(map(fold, self.places))
        self._by_folder: dict[str, set[str]] = {}
        for folder, name in map(os.path.split, self._folded):
            self._by_folder.setdefault(folder, set()).add(name)

    def is_current(self) -> bool:
        return time.monotonic() < self._expires and self._read_stamps() == self._stamps

    def predates(self, status: os.stat_result) -> bool:
        """Whether a file may have gained a name since this look."""
        return self._began - _CLOCK_TICK_NS < status.st_ctime_ns <= time.time_ns()

    def holds(self, path: str) -> bool:
        return not self._folded.isdisjoint(prefixes(fold(path)))

    def names_in(self, folder: str) -> set[str]:
        return self._by_folder.get(fold(folder), set())

    def _read_stamps(self) -> list[int]:
        return [status.st_mtime_ns if (status := lstat(root)) else 0 for root in self._roots]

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
        names = {entry.name for entry in entries(folder)}
        for name in names:
            if self._rules.is_secret_name(folder, name):
                self._add(f"{folder}/{name}")
        return names

    def _add_project(self, project: str) -> None:
        def is_secret(entry: os.DirEntry[str]) -> bool:
            named = self._rules.is_secret_name(entry.path.rpartition("/")[0], entry.name)
            return named or any(glob.covers(entry.path) for glob in self._rules.globs)

        def enter(entry: os.DirEntry[str]) -> bool:
            return entry.name not in _NOT_THE_PROJECTS_OWN and not is_secret(entry)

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
        target = os.path.realpath(link)
        # A history linked to /dev/null, or a link back to the project, hides nothing.
        if (os.path.isfile(target) or os.path.isdir(target)) and not any(within(root, target) for root in self._roots):
            self._add(target)


def _in_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_installed_software(link: str) -> bool:
    """Cloud tools keep links to an interpreter beside their tokens."""
    return os.path.realpath(link).startswith("/usr/") or (os.path.isfile(link) and os.access(link, os.X_OK))


def _breadth_first(root: str, enter: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
    folders = deque([root])
    while folders:
        for entry in entries(folders.popleft()):
            yield entry
            if entry.is_dir(follow_symlinks=False) and enter(entry):
                folders.append(entry.path)
