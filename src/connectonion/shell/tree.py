"""A parsed command line. The gate checks this tree and the runner walks the same one."""

from dataclasses import dataclass
from typing import Literal

from connectonion.core.errors import ConnectOnionError

Condition = Literal[";", "&&", "||"]


class Unsupported(ConnectOnionError):
    """Text outside the subset. The message names the construct and what to use instead."""


class TooBig(ConnectOnionError):
    """A line that would take too long to check. The message names the limit."""


@dataclass(frozen=True, slots=True)
class Text:
    value: str
    quoted: bool


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    quoted: bool


Part = Text | Variable
# A plain string is a word with nothing left to expand. `~` is held as a quoted $HOME, which is what it means.
Word = str | tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class Redirection:
    fd: int
    target: int | Word | None  # another descriptor, a file to read, or /dev/null


@dataclass(frozen=True, slots=True)
class Command:
    words: tuple[Word, ...]
    prefixes: tuple[tuple[str, Word], ...] = ()
    redirections: tuple[Redirection, ...] = ()


@dataclass(frozen=True, slots=True)
class Step:
    condition: Condition  # what joins it to the step before
    pipeline: tuple[Command, ...]


@dataclass(frozen=True, slots=True)
class Line:
    steps: tuple[Step, ...]
