"""What a guard is given, and what it answers."""

import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from connectonion.core.errors import ConnectOnionError
from connectonion.core.text import printable
from connectonion.gate.secrets import Secrets, secret_error
from connectonion.gate.secrets.resolve import UnknowableError, resolve, within

_LIST_BYTES = 1 << 20
_LIST_NAMES = 5_000


class Unsafe(ConnectOnionError):
    """Names an option or operand, and what it would do."""


def unsafe(word: str, reason: str) -> Unsafe:
    return Unsafe(f"`{printable(word)}` {reason}")


@dataclass(frozen=True, slots=True)
class Guarded:
    """What to run in place of the caller's words."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)  # added to the minimal environment
    sandboxed: bool = True


@dataclass(frozen=True, slots=True)
class Request:
    argv: tuple[str, ...]
    cwd: str
    secrets: Secrets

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
