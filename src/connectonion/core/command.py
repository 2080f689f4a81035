"""The result of a command that starts no process: a shell builtin, or a `co` verb that a host or a daemon serves."""

import os

from connectonion.core.errors import BLOCKED, UserError


class CommandResult:
    """What it printed, and its exit code. It is no NamedTuple, since importing `typing` would slow `co browser`."""

    def __init__(
        self, code: int = 0, stdout: bytes = b"", stderr: bytes = b"", image: bool = False, refusal: str | None = None
    ) -> None:
        self.code, self.stdout, self.stderr = code, stdout, stderr
        self.image = image  # stdout is an image's data URL
        self.refusal = refusal  # why it was blocked as it ran

    def __repr__(self) -> str:
        return f"CommandResult({self.code}, {self.stdout[:200]!r}, {self.stderr!r})"

    @classmethod
    def of_text(cls, text: str) -> "CommandResult":
        return cls(stdout=f"{text}\n".encode(errors="replace"))

    @classmethod
    def of_error(cls, error: UserError) -> "CommandResult":
        refusal = str(error) if error.exit_code == BLOCKED else None
        return cls(error.exit_code, stderr=f"co: {error}\n".encode(errors="replace"), refusal=refusal)


def error_result(code: int, subject: str, problem: object) -> CommandResult:
    """A failure as a shell reports one, with a file's name in its own bytes."""
    return CommandResult(code, stderr=os.fsencode(f"{subject}: {problem}\n"))
