"""What a guard is asked and what it answers, with the checks on files and folders that all guards share."""

import os
import stat
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Literal, NamedTuple

from connectonion.access.paths import Resolved, UnknowableError, resolve, within
from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError, Secrets, secret_error
from connectonion.core.errors import ConnectOnionError
from connectonion.core.quick_work import may_take_long
from connectonion.core.text import printable

Flavour = Literal["gnu", "bsd", "busybox"]

_BASE_SYSTEM = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_LIST_BYTES = 1 << 20
_LIST_NAMES = 5_000


class Unsafe(ConnectOnionError):
    """A use that is not read-only. The message names the option or operand, and what it would do."""


class OutOfScope(ConnectOnionError):
    """A path outside the caller's `read` scope. The message names both."""


def unsafe(word: str, reason: str) -> Unsafe:
    return Unsafe(f"`{printable(word)}` {reason}")


@cache
def flavour_of(executable: str | None) -> Flavour:
    """Whose version a program is. One that is mistaken for GNU's fails on the GNU options that a guard adds."""
    if executable is None:
        return "gnu"
    real = os.path.realpath(executable)
    busybox = os.path.join(os.path.dirname(real), "busybox")
    if os.path.exists(busybox) and os.path.samefile(real, busybox):
        return "busybox"
    return "bsd" if sys.platform != "linux" and os.path.dirname(real) in _BASE_SYSTEM else "gnu"


class Guarded(NamedTuple):
    """What to run in place of the caller's words."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = {}  # added to the minimal environment
    is_test_runner: bool = False  # it runs the project's own code, so no guard can make it read-only
    shows_contents: bool = True  # False if it prints no file's contents, and so may see the machine as it is
    notice: str = ""  # a line for its stderr once it has ended, such as which secrets it left out
    success_code: int = 0  # the exit code in place of 0, for a program whose 0 would vouch for files that it left out
    needs_full_rights: bool = False  # it reads the kernel's log or others' descriptors, which confinement hides
    prefers_stdin: bool = False  # with a pipe or file on stdin it searches no folder, so omit the notice
    masking: tuple[object, ...] = ()  # if its output must be masked, the arguments of `main` in helper/masked.py


class GuardRequest(NamedTuple):
    """A command to be guarded, and where it would run."""

    argv: tuple[str, ...]
    cwd: str
    scope: Scope
    executable: str | None

    @property
    def secrets(self) -> Secrets:
        return self.scope.secrets

    @property
    def flavour(self) -> Flavour:
        return flavour_of(self.executable)

    def path(self, name: str) -> str:
        """The host's path for what the command calls `name`. They differ if it goes through /proc/self."""
        folder, last = os.path.split(name)
        return os.path.join(self._target(folder), last)

    def resolve(self, name: str) -> Resolved:
        """Where a name leads, if the caller may read what is there. Raises SecretError or OutOfScope."""
        resolved = self.secrets.require_public(name, self.cwd)
        self.require_in_scope(name, resolved.path)
        return resolved

    def hides(self, name: str) -> bool:
        """Whether a search must pass over a name, as a secret or as outside the scope."""
        try:
            self.resolve(name)
        except (SecretError, OutOfScope):
            return True
        return False

    def require_in_scope(self, name: str, real: str) -> None:
        if reason := self.scope.why_unreadable(real):
            raise OutOfScope(f"`{printable(self.cwd if name == '.' else name)}` {reason}")

    def describes(self, *names: str, follow: bool = True) -> None:
        """Check files whose sizes or times the program shows, or folders that it lists. They may be secrets."""
        if not self.scope.lists_everything:
            for name in names:
                self.require_in_scope(name, self._target(name) if follow else os.path.normpath(self.path(name)))

    def lists_below(self, *names: str, follow: str | None = None) -> None:
        """Check folders that the program lists to any depth. `follow` is its option for following links, if given."""
        if self.scope.lists_everything:
            return
        if follow:
            raise OutOfScope(f"`{follow}` follows links, which could lead outside what this caller may read")
        for name in names:
            self.require_in_scope(name, real := self._target(name))
            if os.path.isdir(real) and not self.scope.reads_all_of(real):
                raise OutOfScope(f"`{printable(name)}` is a system folder, which this caller may list but not walk")

    def _target(self, name: str) -> str:
        try:
            return resolve(name, self.cwd).path
        except UnknowableError:
            raise secret_error(name) from None

    def reads(self, *names: str) -> None:
        """Check files whose contents the program reads. `-` is its stdin."""
        for name in names:
            if name != "-":
                self.resolve(name)

    def reads_listed(self, names: Iterable[str]) -> None:
        """As `reads`, for names that came out of a file, of which there could be any number."""
        distinct = set(names) - {""}
        if len(distinct) > _LIST_NAMES:
            raise Unsafe(f"the list names over {_LIST_NAMES:,} files, too many to check for secrets")
        self.reads(*distinct)

    def inside_project(self, name: str) -> str:
        """The real path of something that a test runner may run."""
        real = self.resolve(name).path
        if not within(real, os.path.realpath(self.secrets.project)):
            raise unsafe(self.cwd if name == "." else name, "lies outside the project, and only its own tests may run")
        return real

    def checkable_contents(self, name: str) -> str:
        """The text of a file that holds a script, or names other files. A stream is refused."""
        text = self.contents(name)
        if text is None:
            raise unsafe(name, "is a stream, so what it holds cannot be checked first; name a file")
        return text

    def contents(self, name: str) -> str | None:
        """The text of a file that names other files. None for a stream, which cannot be read twice."""
        if name == "-":
            return None
        resolved = self.resolve(name)
        if resolved.is_own or resolved.path.startswith("/proc/"):
            return None
        if resolved.status is None or resolved.is_folder or resolved.path == os.devnull:
            return ""  # the program will say so itself
        if not stat.S_ISREG(resolved.status.st_mode):
            return None
        may_take_long()
        try:
            with open(self.secrets.open(name, self.cwd), "rb") as file:
                data = file.read(_LIST_BYTES + 1)
        except OSError:
            return ""
        if len(data) > _LIST_BYTES:
            raise unsafe(name, "is over 1 MiB, too long to check for secrets")
        return os.fsdecode(data)
