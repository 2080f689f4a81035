"""What a guard is asked and what it answers, with the checks on files and folders that all guards share."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable
from connectonion.gate.scope import Scope
from connectonion.gate.secrets import Secrets, secret_error
from connectonion.gate.secrets.resolve import UnknowableError, resolve, within
from connectonion.gate.secrets.rules import entries

_LIST_BYTES = 1 << 20
_LIST_NAMES = 5_000


class Unsafe(ConnectOnionError):
    """A use that is not read-only. The message names the option or operand, and what it would do."""


class OutOfScope(ConnectOnionError):
    """A path outside the caller's `read` scope. The message names both."""


def unsafe(word: str, reason: str) -> Unsafe:
    return Unsafe(f"`{printable(word)}` {reason}")


@dataclass(frozen=True, slots=True)
class Guarded:
    """What to run in place of the caller's words."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # added to the minimal environment
    sandboxed: bool = True  # False for a test runner, which runs the project's own code
    shows_contents: bool = True  # False if it prints no file's contents, and so may see the machine as it is


@dataclass(frozen=True, slots=True)
class GuardRequest:
    """A command to be guarded, and where it would run."""

    argv: tuple[str, ...]
    cwd: str
    scope: Scope
    executable: str | None

    @property
    def secrets(self) -> Secrets:
        return self.scope.secrets

    def path(self, name: str) -> str:
        """Where the host finds what the command calls `name`: through /proc/self, the two see different files."""
        folder, last = os.path.split(name)
        try:
            return os.path.join(resolve(folder, self.cwd).path, last)
        except UnknowableError:
            raise secret_error(name) from None

    def reads(self, *names: str) -> None:
        """The program will read these files; `-` is its stdin."""
        for name in names:
            if name != "-":
                self.secrets.require_public(name, self.cwd)

    def reads_listed(self, names: Iterable[str]) -> None:
        """As `reads`, for names that came out of a file, of which there could be any number."""
        distinct = set(names) - {""}
        if len(distinct) > _LIST_NAMES:
            raise Unsafe(f"the list names over {_LIST_NAMES:,} files, too many to check for secrets")
        self.reads(*distinct)

    def inside_project(self, name: str) -> str:
        """The real path of something that a test runner may run."""
        real = self.secrets.require_public(name, self.cwd).path
        if not within(real, os.path.realpath(self.secrets.project)):
            raise unsafe(self.cwd if name == "." else name, "lies outside the project, and only its own tests may run")
        return real

    def contents(self, name: str) -> str | None:
        """The text of a file that names other files. None for a stream, which cannot be read twice."""
        if name == "-":
            return None
        resolved = self.secrets.require_public(name, self.cwd)
        if resolved.is_own or resolved.path.startswith("/proc/"):
            return None
        if resolved.status is None or resolved.is_folder or resolved.path == os.devnull:
            return ""  # the program will say so itself
        if not stat.S_ISREG(resolved.status.st_mode):
            return None
        try:
            with open(self.secrets.open(name, self.cwd), "rb") as file:
                data = file.read(_LIST_BYTES + 1)
        except OSError:
            return ""
        if len(data) > _LIST_BYTES:
            raise unsafe(name, "is over 1 MiB, too long to check for secrets")
        return os.fsdecode(data)


MAX_ENTRIES = 50_000  # under a fifth of a second of the host's time
_COST_OF_A_CHECK = 10  # in entries


class FolderWalk:
    """Finds the secrets that a program would meet on its way down folders, within one bound for the whole command."""

    def __init__(self, request: GuardRequest) -> None:
        self._request = request
        self._left = MAX_ENTRIES

    def listing(self, root: str, folder: str) -> Iterator[os.DirEntry[str]]:
        for entry in entries(folder):
            self._left -= 1
            if self._left < 0:
                raise unsafe(root, "holds too many files to check for secrets; name a smaller folder")
            yield entry

    def entries(
        self, root: str, *, follow: bool, enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, bool]]:
        """Each path below `root`, relative to it, and whether it is a secret. Secret folders are not entered.

        `follow` says that the program follows links. `enter` is asked about each folder, by its relative path.
        A way back to a folder above counts as a secret: it leads to all of them again, under other paths.
        """
        secrets = self._request.secrets
        inodes = secrets.inodes()
        start = secrets.require_public(root, self._request.cwd).path
        pending: list[tuple[str, str, tuple[str, ...]]] = [(start, "", (start,))]
        while pending:
            folder, prefix, above = pending.pop()
            is_suspect = secrets.suspects_in(folder)
            for entry in self.listing(root, folder):
                relative, is_link = prefix + entry.name, entry.is_symlink()
                if is_link and not follow:
                    continue
                is_folder = entry.is_dir(follow_symlinks=False)
                is_ordinary = is_folder or entry.is_file(follow_symlinks=False)
                secret = False
                if not is_ordinary or entry.inode() in inodes or is_suspect(entry.name):
                    self._left -= _COST_OF_A_CHECK
                    secret = secrets.covers(entry.path, self._request.cwd)
                real = entry.path
                if is_link and not secret:
                    target = secrets.require_public(entry.path, self._request.cwd)
                    real, is_folder = target.path, target.is_folder
                secret = secret or real in above
                yield relative, secret
                if is_folder and not secret and enter(relative):
                    pending.append((real, f"{relative}/", (*above, real)))

    def secrets(self, root: str, *, follow: bool, enter: Callable[[str], bool] = lambda _: True) -> set[str]:
        return {path for path, secret in self.entries(root, follow=follow, enter=enter) if secret}
