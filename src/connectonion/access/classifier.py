"""Whether a file is a secret itself, however it is reached. `secrets.py` adds what git could give away."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self

from connectonion.access import known
from connectonion.access.finder import Found, SearchError, SecretFinder
from connectonion.access.globs import PathList
from connectonion.access.mounts import current_mounts
from connectonion.access.paths import Resolved, UnknowableError, lstat, outermost, resolve, within
from connectonion.access.rules import ReadFile, SecretRules, SecretSettings
from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable

_SAME_FOR_EVERY_PROCESS = ("/proc/self/mounts", "/proc/self/net")  # where /proc/mounts and /proc/net lead
_NO_SETTINGS = SecretSettings()


class SecretError(ConnectOnionError):
    """The reason for a refusal, fit for a caller."""


def secret_error(path: str) -> SecretError:
    return SecretError(f"`{printable(path)}` is a secret, or leads to one, and secrets stay on the host")


class Classifier:
    """The secret files of one project and one home folder.

    `trees` are the real folders that are searched to any depth when a path in them is asked about: by default the
    project. Elsewhere a path is judged by the rules, and by what has been found so far.
    """

    def __init__(
        self, project: str, home: str, settings: SecretSettings = _NO_SETTINGS, trees: Sequence[str] | None = None
    ) -> None:
        self.project, self.home, self.settings = project, home, settings
        self.trees = (self._real_project,) if trees is None else tuple(trees)
        self._always = tuple(tree for tree in self.trees if tree == self._real_project)
        self._finder: SecretFinder | None = None
        self._lists: dict[tuple[str, ...], PathList] = {}
        self._lock = threading.Lock()

    @cached_property
    def _real_project(self) -> str:
        return os.path.realpath(self.project)

    @cached_property
    def _real_home(self) -> str:
        return os.path.realpath(self.home)

    def under(self, settings: SecretSettings, trees: Sequence[str]) -> Self:
        """The same project's secrets under other settings. What has been found is kept if the rules are the same."""
        if settings != self.settings:
            return type(self)(self.project, self.home, settings, trees)
        self.trees = tuple(trees)
        return self

    @property
    def finder(self) -> SecretFinder:
        """The finder, with the rules for the present mounts. It may not have looked at the files yet."""
        mounts, finder = current_mounts(), self._finder
        if finder is None:
            with self._lock:
                finder = self._finder = self._finder or SecretFinder(self._rules())
        if finder.rules.mounts is not mounts:
            finder.use(self._rules())
        return finder

    def _rules(self) -> SecretRules:
        return SecretRules(self._real_project, self._real_home, self.settings, current_mounts())

    def search(self, trees: Iterable[str] = (), listed: Sequence[str] = ()) -> Mapping[str, Found]:
        """All that has been found, once these trees and the entries of `listed` are up to date. Raises SecretError."""
        return self._updated(trees, listed, settle=True).found

    def _updated(
        self,
        trees: Iterable[str],
        listed: Sequence[str] = (),
        linked: os.stat_result | None = None,
        *,
        settle: bool = False,
    ) -> SecretFinder:
        finder = self.finder
        try:
            finder.update((*self._always, *trees), listed, linked=linked, settle=settle)
        except SearchError as error:
            raise SecretError(str(error)) from None
        return finder

    def _finder_for(self, path: str, linked: os.stat_result | None = None) -> SecretFinder:
        trees = () if self.trees == self._always else [tree for tree in self.trees if within(path, tree)]
        return self._updated(trees, linked=linked)

    def covers(self, path: str, cwd: str = "/") -> bool:
        """Whether a command in `cwd` would get a secret by reading the path."""
        try:
            self.require_public(path, cwd)
        except SecretError:
            return True
        return False

    def is_secret_file(self, path: str) -> bool:
        """As `covers` for an absolute path, but git's own files count as public, as they are to git itself."""
        try:
            return Classifier.hides(self, resolve(path, "/"))
        except UnknowableError:
            return True

    def would_cover(self, path: str, read: ReadFile) -> bool:
        """Whether a file would be a secret at this real path, such as one from git's history or one being uploaded.

        `read` gives its first `KEY_BYTES` bytes. It is called only for a name that may be a private key's.
        """
        return self._finder_for(path).is_secret(path, read)

    def require_public(self, path: str, cwd: str) -> Resolved:
        """Where the path leads. Raises SecretError if that is a secret."""
        try:
            resolved = resolve(path, cwd)
        except UnknowableError:
            raise secret_error(path) from None
        if self.hides(resolved):
            raise secret_error(path)
        return resolved

    def hides(self, resolved: Resolved) -> bool:
        """Whether a path that has been resolved, here or in a view, leads to a secret."""
        path, links, status = resolved
        if status and (stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode)):
            return path not in known.HARMLESS_DEVICES and not resolved.is_own
        linked = status if status and status.st_nlink > 1 and stat.S_ISREG(status.st_mode) else None
        finder = self._finder_for(path, linked)
        if finder.is_secret(path) or (linked and finder.inodes.is_hard_link(path, linked)):
            return True
        # A link counts as what it leads to. A secret one makes that a secret, unless a rule says that it is public.
        secret_links = [link for link in links if finder.is_secret(link)]
        if not secret_links or not finder.rules.public_settings.isdisjoint(links):
            return False
        return finder.rules.judge(path) is None or any(map(finder.rules.listed.covers, secret_links))

    def found_in(self, folder: str) -> Mapping[str, Found]:
        """All that has been found, once a real folder has been searched. Outside the trees, this walks it."""
        finder = self._updated((tree for tree in self.trees if within(folder, tree)), settle=True)
        if not finder.has_searched(folder):
            finder = finder.for_one_walk()
            try:
                finder.update([folder])
            except SearchError as error:
                raise SecretError(str(error)) from None
        return finder.found

    def files_below(self, folder: str, found: Mapping[str, Found] | None = None) -> set[str]:
        """The outermost secrets that exist in a real, public folder, without git's own files. Raises SecretError."""
        found = self.found_in(folder) if found is None else found
        hidden = (path for path, item in found.items() if item.kind in ("secret", "link", "unsearched"))
        return outermost({path for path in (*hidden, "/proc") if within(path, folder)})

    def suspects_in(self, folder: str) -> Callable[[os.DirEntry[str]], bool]:
        """For a walk: a quick test of the entries of a real, public folder. Only those that pass need `covers`."""
        return self.finder.suspect_entries(self.suspect_names_in(folder))

    def suspect_names_in(self, folder: str) -> Callable[[str], object]:
        """The same test for names alone. A link, a device or a file with several hard links needs `covers` anyway."""
        return self._finder_for(folder).suspect_names_in(folder.rstrip("/"))

    def path_list(self, items: tuple[str, ...]) -> PathList:
        """A list in the form of `secrets:`, ready to match this project's paths."""
        if items not in self._lists:
            self._lists[items] = PathList(items, self._real_project, self._real_home, current_mounts())
        return self._lists[items]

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


def _through_proc(full: str, resolved: Resolved) -> bool:
    return "/proc/" in full or any(link.startswith(("/proc/", "/dev/")) for link in resolved.links)
