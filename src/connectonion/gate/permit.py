"""The gate's answers. The runner takes nothing but a permit, so no caller can forget the check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from connectonion.access.scope import Scope
from connectonion.access.secrets import Secrets
from connectonion.browser_grammar.parser import BrowserCommand
from connectonion.core.calls import Call
from connectonion.shell.tree import Command, Line

LaunchKind = Literal["program", "cd", "echo", "pwd", "co"]
# How the kernel confines a command.
Confinement = Literal[
    "none",
    "no_write",  # Landlock stops writes, the network and signals
    "landlock",  # the same, and it hides the secrets
    "view",  # the same, in bubblewrap's view of the whole machine with the secrets masked
    "sandbox",  # the caller's own view
]


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a call, or one command of it, does not run."""

    message: str
    kind: Literal["blocked", "limit", "failed"] = "blocked"
    approvable: bool = False  # a human's yes could let it through


class Redirect(NamedTuple):
    """Where one descriptor of a command points."""

    fd: int
    target: int | str | None  # a copy of that descriptor, a file to read, or /dev/null


class Launch(NamedTuple):
    """One checked command, exactly as it is to start."""

    entries: tuple[str, ...]  # the patterns that matched
    argv: tuple[str, ...]  # empty for a command with only redirects, or whose words expanded to nothing
    kind: LaunchKind  # all but "program" run inside the host
    program: str | None  # None: not on PATH
    env: Mapping[str, str]
    confinement: Confinement
    scope: Scope  # in a sandbox, its `read` is never None
    guarded: bool = True  # False for an owner's entry or an approval, which may change files
    allows_terminal: bool = False
    redirects: tuple[Redirect, ...] = ()  # the host opens their files itself, and refuses a secret
    browser: BrowserCommand | None = None  # `co browser ...` as it was checked, before its stdin was read
    notice: str = ""  # a line for its stderr once it has ended, such as which secrets it left out
    success_code: int = 0  # the exit code in place of 0
    prefers_stdin: bool = False  # with a pipe or file on stdin it searches no folder, so omit the notice
    masking: tuple[object, ...] = ()  # if its output must be masked, the arguments of `main` in helper/masked.py


class ToolPermit(NamedTuple):
    """Permission to make one call of a tool."""

    call: Call
    entry: str  # the patterns that matched, for the audit log
    scope: Scope

    @property
    def secrets(self) -> Secrets:
        return self.scope.secrets


class LinePermit(NamedTuple):
    """Permission to run a command line, one command at a time."""

    call: Call
    entry: str
    scope: Scope
    line: Line
    cwd: str
    # Expands and checks a command again in a folder, since earlier ones may have changed files or failed to `cd`.
    launch: Callable[[Command, str], Launch | Refusal]
    # Checks a `co ...` command that was not in the line, such as a browser step read from stdin.
    check_own: Callable[[Sequence[str]], Refusal | None]
    launches: tuple[Launch, ...]  # in order. Those of the first pipeline are exact; the rest are what it expects.

    @property
    def allows_terminal(self) -> bool:
        """Whether the line may run under a terminal.

        That turns a pager into a shell, so each command needs a `bash`, sandboxed or `tty: true` entry.
        """
        return all(launch.allows_terminal or launch.kind == "cd" for launch in self.launches)

    @property
    def secrets(self) -> Secrets:
        return self.scope.secrets
