"""One call in flight, free of I/O: frames in, and out come chunks and at last one `ExecResult`."""

import re
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

from connectonion.core.errors import ERROR_KINDS, ErrorKind
from connectonion.core.result import IMAGE_URL, ExecResult
from connectonion.protocol import frames
from connectonion.protocol.frames import IMAGE, NOTE, STDERR, STDIN_WINDOW, Exec, Frame

# The host enforces the deadline and ends the processes first, so its verdict is worth a short wait.
VERDICT_SECONDS = 2.5
_OVERSLEPT_SECONDS = 0.2
_UPSTREAM_KINDS: dict[str, ErrorKind] = {"blocked": "blocked", "forbidden": "auth", "TimeoutExpired": "timeout"}
_FILE_TOOLS = ("read", "read_file", "glob", "grep", "search", "list_files")


class Chunk(NamedTuple):
    """A piece of a streamed call's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    image: bool = False  # part of a result that holds an image's data URL, and not a program's own output


Event = Chunk | ExecResult


class PendingCall:
    def __init__(self, request: Exec, deliver: Callable[[Event], None], *, streamed: bool) -> None:
        self.request, self.streamed = request, streamed
        self.deadline = time.monotonic() + request.timeout if request.timeout else None
        self.sent = False
        self.finished = False
        self.window = 0  # set once the call has gone to a host that streams
        self.unacknowledged = 0
        self.stdin_credit = STDIN_WINDOW
        self.stdin_ready = threading.Event() if request.stdin else None
        self.override: tuple[ErrorKind, str] | None = None  # why we cancelled it, where the host cannot know
        self._deliver = deliver
        self._has_overslept = False
        self._stdout: list[bytes] = []
        self._stderr: list[bytes] = []

    def patience(self) -> float | None:
        """How much longer to wait before giving up."""
        if self.deadline is None:
            return None
        return max(0.0, self.deadline + (VERDICT_SECONDS if self.window else 0) - time.monotonic())

    def overslept(self) -> bool:
        """If this process was suspended past the deadline, the result may lie unread: wait a moment more, once."""
        if self.deadline is None or not self.window or self._has_overslept:
            return False
        late = time.monotonic() - self.deadline - VERDICT_SECONDS
        if late > _OVERSLEPT_SECONDS:
            self._has_overslept = True
            self.deadline += late + VERDICT_SECONDS
        return self._has_overslept

    def output(self, stream: int, data: bytes) -> None:
        if self.streamed:
            self._deliver(Chunk("stderr" if stream in (STDERR, NOTE) else "stdout", data, stream == IMAGE))
        elif stream != NOTE:
            (self._stderr if stream == STDERR else self._stdout).append(data)

    def grant_stdin(self, size: int) -> None:
        self.stdin_credit += size
        if self.stdin_ready:
            self.stdin_ready.set()

    def conclude(self, frame: Frame) -> None:
        """EXEC_RESULT."""
        error = None if frame.get("status") == "success" else str(frame.get("error") or "the call failed")
        if self.window:
            code, kind = frame.get("exit_code"), frame.get("error_kind")
        else:
            code, kind, error = self._read_plain(frame, error)
        if error is None:
            kind = None
        elif self.override:
            kind, error = self.override
        elif kind is None or kind not in ERROR_KINDS:
            kind = "failed"
        self.finish(
            cast(Any, kind), error, code if isinstance(code, int) else None, frames.positive(frame.get("duration_ms"))
        )

    def finish(
        self, kind: ErrorKind | None, error: str | None, code: int | None = None, duration: float | None = None
    ) -> None:
        self.finished = True
        self.grant_stdin(0)
        stdout, stderr = b"".join(self._stdout), b"".join(self._stderr)
        self._stdout, self._stderr = [], []
        status = "error" if kind else "success"
        self._deliver(
            ExecResult(
                None, status, int(duration or 0), error, exit_code=code, stdout=stdout, stderr=stderr, error_kind=kind
            )
        )

    def _read_plain(self, frame: Frame, error: str | None) -> tuple[int | None, ErrorKind | None, str | None]:
        """An upstream host has only text, and reports a failed command as a success that ends in its exit code."""
        text, tool = str(frame.get("result") or ""), self.request.tool
        is_browser = str(self.request.args.get("command")).lstrip().startswith("co browser")
        may_be_image = is_browser if tool == "bash" else tool not in _FILE_TOOLS
        if text:
            stream = IMAGE if may_be_image and re.search(IMAGE_URL, text) else frames.STDOUT
            self.output(stream, text.encode(errors="replace"))
        if error is not None:
            return None, _UPSTREAM_KINDS.get(error.partition(":")[0]), error
        if tool != "bash":
            return None, None, None
        failed = re.search(r"\nExit code: (-?\d{1,3})\Z", text[-20:])
        if not failed:
            return 0, None, None
        code = int(failed[1]) if int(failed[1]) >= 0 else 128 - int(failed[1])
        return code, "failed", f"exit code {code}"
