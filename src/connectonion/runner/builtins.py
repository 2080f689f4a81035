"""Commands that run inside the host: `cd`, `echo`, `pwd` and `co`."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from connectonion.gate.permit import Launch, LinePermit


class CommandResult(NamedTuple):
    """What a command that ran inside the host printed, and its exit code."""

    code: int = 0
    stdout: bytes = b""
    stderr: bytes = b""
    image: bool = False  # stdout is an image's data URL
    refusal: str | None = None  # why it was blocked as it ran


ReadStdin = Callable[[], Awaitable[bytes]]
# `co status` and `co browser` need the host's own state, so the host supplies them: (command, permit, cwd, stdin).
RunOwnCli = Callable[[Launch, LinePermit, str, ReadStdin], Awaitable[CommandResult]]


def complaint(code: int, subject: str, problem: object) -> CommandResult:
    return CommandResult(code, stderr=os.fsencode(f"{subject}: {problem}\n"))


def pwd(args: Sequence[str], cwd: str) -> CommandResult:
    physical = "".join(arg for arg in args if arg.startswith("-")).endswith("P")
    return CommandResult(stdout=os.fsencode(os.path.realpath(cwd) if physical else cwd) + b"\n")
