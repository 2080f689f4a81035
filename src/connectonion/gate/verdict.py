"""What the gate says about one command: how to start it, or why not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from connectonion.gate.scope import Scope

LaunchKind = Literal["program", "cd", "echo", "pwd", "co"]
# What the kernel holds a command to: nothing, the read-only wall behind the shipped entries, or the caller's sandbox.
Confinement = Literal["none", "wall", "sandbox"]


@dataclass(frozen=True, slots=True)
class Refusal:
    message: str
    kind: Literal["blocked", "limit", "failed"] = "blocked"
    approvable: bool = False  # a human's yes could let it through


@dataclass(frozen=True, slots=True)
class Redirect:
    fd: int
    target: int | str | None  # a copy of that descriptor, a file to read, or /dev/null


@dataclass(frozen=True, slots=True)
class Launch:
    argv: tuple[str, ...]  # empty for a command with only redirects, or whose words expanded to nothing
    kind: LaunchKind  # all but "program" run inside the host
    program: str | None  # None: not on PATH
    env: Mapping[str, str]
    confinement: Confinement
    scope: Scope  # in a sandbox, its `read` is never None
    redirects: tuple[Redirect, ...]  # the host itself opens a file among them, so always through `Secrets.open`
