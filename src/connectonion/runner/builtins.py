"""Commands that run inside the host: `cd`, `echo`, `pwd` and `co`."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from connectonion.gate.permit import LinePermit


class Printed(NamedTuple):
    code: int = 0
    stdout: bytes = b""
    stderr: bytes = b""
    image: bool = False  # stdout is an image's data URL


ReadStdin = Callable[[], Awaitable[bytes]]
# `co status` and `co browser` need the host's own state, so the host supplies them: (arguments, permit, cwd, stdin).
OwnCli = Callable[[Sequence[str], LinePermit, str, ReadStdin], Awaitable[Printed]]


def complaint(code: int, subject: str, problem: object) -> Printed:
    return Printed(code, stderr=os.fsencode(f"{subject}: {problem}\n"))


def pwd(args: Sequence[str], cwd: str) -> Printed:
    physical = "".join(arg for arg in args if arg.startswith("-")).endswith("P")
    return Printed(stdout=os.fsencode(os.path.realpath(cwd) if physical else cwd) + b"\n")
