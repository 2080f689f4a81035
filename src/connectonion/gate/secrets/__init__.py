"""Which files are secrets, however they are reached. Their names and sizes are not secret; their contents are."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from functools import cached_property

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable
from connectonion.gate.secrets import known
from connectonion.gate.secrets.resolve import Resolved, UnknowableError, lstat, resolve, within
from connectonion.gate.secrets.rules import NAMES_IN_HOME, Rules, fold
from connectonion.gate.secrets.survey import SecretIndex

__all__ = ["SecretError", "Secrets"]

_SAME_FOR_EVERY_PROCESS = ("/proc/self/mounts", "/proc/self/net")  # where /proc/mounts and /proc/net lead


class SecretError(ConnectOnionError):
    """The reason for a refusal, fit for a caller."""


def secret_error(path: str) -> SecretError:
    return SecretError(f"`{printable(path)}` is a secret, or leads to one, and secrets stay on the host")


class Secrets:
    """The secrets of one project and one home folder. `extra` is the owner's `secrets:` list."""

    def __init__(self, project: str, home: str, extra: Sequence[str] = ()) -> None:
        self.project = project
        self.home = home
        self._extra = tuple(extra)
        self._real_project = os.path.realpath(project)
        self._real_home = os.path.realpath(home)
        self._last_survey: SecretIndex | None = None

    @cached_property
    def rules(self) -> Rules:
        return Rules(self._real_project, self._real_home, self._extra)

    def _survey(self, hard_link: os.stat_result | None = None) -> SecretIndex:
        """A survey never changes once made, so threads that race here only repeat work."""
        survey = self._last_survey
        if survey is None or not survey.is_current() or (hard_link and survey.predates(hard_link)):
            survey = self._last_survey = SecretIndex(self.rules, self._real_project, self._real_home)
        return survey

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
        survey = self._survey(hard_link)
        if hard_link and (hard_link.st_dev, hard_link.st_ino) in survey.files:
            return True
        if path == survey.host_yaml:
            return False
        own_yaml = survey.host_yaml in links  # it may be a link to a file kept elsewhere
        return any(self.rules.match(step) or survey.holds(step) for step in ((path,) if own_yaml else (path, *links)))

    def open(self, path: str, cwd: str) -> int:
        """A read-only descriptor, for the host to read or to hand on. Raises SecretError or OSError."""
        if "\0" in path or not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        resolved = self.require_public(path, cwd)
        if resolved.is_own and not any(within(resolved.path, shared) for shared in _SAME_FOR_EVERY_PROCESS):
            raise SecretError(f"`{printable(path)}` would be the host's own, which stays on the host")
        # The path as given, so that errors are the system's; the real one where the host would read it otherwise.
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
        """A link may have been swapped between the check and the opening."""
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
        return sorted(self._survey().places)

    def known_below(self, folder: str) -> set[str]:
        """The secrets in a real folder that are known without a walk, and that `rules.names` does not describe."""
        places = {place for place in self._survey().places if within(place, folder)}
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
        return any((status := lstat(path)) and status.st_nlink > 1 for path in self._survey().files.values())

    def suspects_in(self, folder: str) -> Callable[[str], bool]:
        """A quick test for names in a real, public folder: a plain file or folder that fails it is no secret."""
        if "/proc/" in f"{folder}/":
            return lambda _: True
        rules = self.rules
        names = NAMES_IN_HOME | self._survey().names_in(folder)
        globs = [(glob, glob.states_at(folder)) for glob in rules.globs]

        def is_suspect(name: str) -> bool:
            if fold(name) in names or rules.is_secret_name(folder, name):
                return True
            return bool(globs) and any(glob.done(glob.step(states, name)) for glob, states in globs)

        return is_suspect

    def inodes(self) -> frozenset[int]:
        """Of the known secret files, so that a walk can spot a hard link without a system call."""
        return frozenset(inode for _, inode in self._survey().files)


def _through_proc(full: str, resolved: Resolved) -> bool:
    return "/proc/" in full or any(link.startswith(("/proc/", "/dev/")) for link in resolved.links)
