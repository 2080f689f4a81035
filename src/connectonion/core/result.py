"""What a call returns."""

import binascii
import re
from typing import Any, Literal, NamedTuple

from connectonion.core import errors
from connectonion.core.errors import ErrorKind

SHELL_TOOL = "bash"  # the tool whose argument is a command line
BLOCKED_PREFIX = "blocked: command not in the permission whitelist."
IMAGE_URL = r"data:image/[a-z]+;base64,[A-Za-z0-9+/=]+"
_FIELDS = ("text", "status", "duration_ms", "error", "exit_code", "stdout", "stderr", "error_kind")
_JSON_FIELDS = ("ok", "status", "text", "error", "error_kind", "exit_code", "duration_ms", "images")
_EXIT_STATUS = {
    None: 0,
    "failed": errors.FAILED,
    "timeout": errors.TIMED_OUT,
    "blocked": errors.BLOCKED,
    "limit": errors.BLOCKED,
}

EndedBy = Literal["revoked", "expired", "withdrawn", "link_lost", "host_stopped", "spawner_lost", "refused_midway"]


class Chunk(NamedTuple):
    """A piece of a streamed call's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    image: bool = False  # part of a result that holds an image's data URL, and not a program's own output


class Outcome(NamedTuple):
    """How a call ended, without its output. With no `error_kind`, it succeeded."""

    error_kind: ErrorKind | None = None
    error: str | None = None
    exit_code: int | None = None
    duration_ms: int | None = None  # None if nothing ran
    # Why the host cut it short, for the audit log alone.
    ended_by: EndedBy | None = None


CANCELLED = Outcome("failed", "cancelled")


class ExecResult:
    """The raw result of one call. Not a dataclass, whose import would slow `co call` by a third."""

    __slots__ = ("_text", "duration_ms", "error", "error_kind", "exit_code", "status", "stderr", "stdout")

    def __init__(
        self,
        text: str | None = None,
        status: str = "success",
        duration_ms: int = 0,
        error: str | None = None,
        *,
        exit_code: int | None = None,
        stdout: bytes | None = None,
        stderr: bytes = b"",
        error_kind: ErrorKind | None = None,
    ) -> None:
        self._text = text
        self.status = status
        self.duration_ms = duration_ms
        self.error = error
        self.exit_code = exit_code
        self.stdout = (text or "").encode(errors="replace") if stdout is None else stdout
        self.stderr = stderr
        self.error_kind = error_kind

    @property
    def text(self) -> str:
        """`stdout` as text. Bytes that are not UTF-8 show as U+FFFD here, and stay exact in `stdout`."""
        if self._text is None:
            self._text = self.stdout.decode(errors="replace")
        return self._text

    @property
    def ok(self) -> bool:
        return self.status == "success"

    @property
    def images(self) -> list[str]:
        return re.findall(IMAGE_URL, self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExecResult) and all(getattr(self, f) == getattr(other, f) for f in _FIELDS)

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 200 else f"{self.text[:200]}... ({len(self.stdout)} bytes)"
        problem = "" if self.ok else f", error_kind={self.error_kind!r}, error={self.error!r}"
        return f"ExecResult(text={text!r}, status={self.status!r}, exit_code={self.exit_code}{problem})"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Notebooks show the first image."""
        bundle = {"text/plain": repr(self)}
        for url in self.images[:1]:
            kind, data = url.removeprefix("data:").split(";base64,")
            bundle[kind] = data
        return bundle


def exit_status(result: ExecResult) -> int:
    """What `co` exits with."""
    if result.exit_code is not None:
        return result.exit_code or (errors.FAILED if result.error_kind else 0)  # as for a job whose output was dropped
    return _EXIT_STATUS.get(result.error_kind, errors.UNREACHABLE)


def as_json(result: ExecResult) -> dict[str, object]:
    """The fields for `--json`. A stream that is not UTF-8 also comes exact, as `stdout_base64` or `stderr_base64`."""
    fields: dict[str, object] = {name: getattr(result, name) for name in _JSON_FIELDS}
    for name, data in (("stdout", result.stdout), ("stderr", result.stderr)):
        fields[name] = text = data.decode(errors="replace")
        if text.encode() != data:
            fields[f"{name}_base64"] = binascii.b2a_base64(data, newline=False).decode()
    return fields
