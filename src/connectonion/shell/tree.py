"""A parsed command line. The gate checks this tree and the runner walks the same one."""

from dataclasses import dataclass
from typing import Literal

from connectonion.core.errors import ConnectOnionError

Condition = Literal[";", "&&", "||"]


class Unsupported(ConnectOnionError):
    """Text outside the subset. The message names the construct and what to use instead."""


class Malformed(Unsupported):
    """Text that no shell would run either."""


class TooBig(ConnectOnionError):
    """A line that would take too long to check. The message names the limit."""


@dataclass(frozen=True, slots=True)
class Text:
    """Literal text in a word."""

    value: str
    quoted: bool


@dataclass(frozen=True, slots=True)
class Variable:
    """A `$NAME` in a word."""

    name: str
    quoted: bool


Part = Text | Variable
# A plain string is a word with nothing left to expand. `~` is held as a quoted $HOME, which is what it means.
Word = str | tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class Redirection:
    """A redirect of one descriptor, such as `2>&1` or `< FILE`."""

    fd: int
    target: int | Word | None  # another descriptor, a file to read, or /dev/null


@dataclass(frozen=True, slots=True)
class Command:
    """One program with its words, its `NAME=value` prefixes and its redirects."""

    words: tuple[Word, ...]
    prefixes: tuple[tuple[str, Word], ...] = ()
    redirections: tuple[Redirection, ...] = ()


@dataclass(frozen=True, slots=True)
class Step:
    """A pipeline, and the operator that decides whether it runs."""

    condition: Condition
    pipeline: tuple[Command, ...]


@dataclass(frozen=True, slots=True)
class Line:
    """A whole command line."""

    steps: tuple[Step, ...]
