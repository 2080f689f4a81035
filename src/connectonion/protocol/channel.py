"""A channel: one call on a connection, from its request to its result, at the client's end and at the host's.

Only a channel knows about windows, chunk size, end of file and cancelling. Each direction has a window of its own:
the sender may have that many bytes unacknowledged, and then waits for credit. So one slow call delays no other.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from connectonion.core.errors import USAGE, CallError, ConnectError, ErrorKind, ProtocolError
from connectonion.core.result import CANCELLED, Chunk, ExecResult, Outcome
from connectonion.protocol.frames import CHUNK_BYTES, IMAGE, NOTE, STDERR, STDIN, STDOUT, Data
from connectonion.protocol.messages import (
    FORWARD,
    Cancel,
    Credit,
    Position,
    Request,
    Resize,
    Result,
    Taken,
    TerminalSize,
    ToClientChannel,
)

if TYPE_CHECKING:
    from connectonion.protocol.stdin import OutgoingStdin

STDIN_WINDOW = 2 << 20
FORWARD_WINDOW = 256 << 10  # a forwarded connection's stdin starts with less, since a caller may have many more of them
# The host enforces the deadline and ends the processes first, so its result is worth this much more waiting.
RESULT_SECONDS = 2.5

_SMALL_PIECE = 4096
_OVERSHOOT = 4 << 20  # a host finishes its chunk and empties its pipes, whatever the window says
_SUSPENDED_SECONDS = 0.2
_UNKNOWN = "The outcome is unknown: the host may have run the call, so it was not sent again"

Event = Chunk | ExecResult


class HostChannel:
    """The host's end of a call. It takes stdin and credit from the caller, and sends output and the result."""

    def __init__(self, request: Request, send: Callable[[ToClientChannel], None]) -> None:
        self.request = request
        self.is_finished = False
        self.terminal_size = request.terminal_size or (0, 0)
        self.is_interactive = request.kind == FORWARD or bool(request.term)  # so its output is sent without delay
        self._send = send
        self._credit = request.window or math.inf
        self._stdin: deque[bytes] = deque()
        self._stdin_window = FORWARD_WINDOW if request.kind == FORWARD else STDIN_WINDOW
        self.has_stdin_ended = False
        self._stdin_unacknowledged = self._stdin_consumed = 0
        self.taken = 0  # as last reported

    @property
    def unread_bytes(self) -> int:
        return self._stdin_unacknowledged - self._stdin_consumed

    @property
    def has_stdin(self) -> bool:
        """Whether `read` has a piece, or the end, to give."""
        return bool(self._stdin) or self.has_stdin_ended

    @property
    def has_credit(self) -> bool:
        return self._credit > 0

    def receive(self, message: Data | Credit | Resize) -> None:
        """Raises CallError if the caller sends more stdin than it may."""
        if isinstance(message, Credit):
            self._credit += message.size
        elif isinstance(message, Resize):
            self.terminal_size = message.terminal_size
        elif self.request.stdin and message.stream == STDIN:
            self._stdin_unacknowledged += len(message.data)
            if self._stdin_unacknowledged > self._stdin_window or self.has_stdin_ended:
                raise CallError("limit", "limit: stdin was sent past its window or its end")
            if self._stdin and len(self._stdin[-1]) + len(message.data) <= _SMALL_PIECE:
                self._stdin[-1] += message.data  # held one by one, tiny pieces would take many times the window
            elif message.data:
                self._stdin.append(message.data)
            self.has_stdin_ended = not message.data

    def read(self) -> bytes | None:
        """The next piece of stdin: empty at its end, and None if it has not come yet."""
        if not self._stdin:
            return b"" if self.has_stdin_ended else None
        data = self._stdin.popleft()
        self._stdin_consumed += len(data)
        if self._stdin_consumed >= self._stdin_window // 4 and not self.is_finished:
            self._send(Credit(self.request.exec_id, self._stdin_consumed))
            self._stdin_unacknowledged -= self._stdin_consumed
            self._stdin_consumed = 0
        return data

    def widen_stdin(self, more: int) -> None:
        self._stdin_window += more
        self._send(Credit(self.request.exec_id, more))

    def end_output(self) -> None:
        """Say that a forwarded connection has no more to send, though it may still receive."""
        self._send(Data(STDOUT, self.request.exec_id, b""))

    def report_taken(self, size: int) -> None:
        """Tell a caller who only offered its stdin how much the command has read."""
        if self.request.offered and size > self.taken and not self.is_finished:
            self.taken = size
            self._send(Taken(self.request.exec_id, size))

    def write(self, stream: int, data: bytes) -> None:
        """Send output. It never waits, so whoever has much to write looks at `has_credit` in between."""
        self._credit -= len(data)
        for start in range(0, len(data), CHUNK_BYTES):
            self._send(Data(stream, self.request.exec_id, data[start : start + CHUNK_BYTES]))

    def seek(
        self, offset: int, *, is_end: bool = False, stdin: int | None = None, terminal: float | None = None
    ) -> None:
        """Say where in a job's output the next write starts."""
        self._send(Position(self.request.exec_id, offset, is_end, stdin, terminal))

    def finish(self, outcome: Outcome) -> None:
        self.is_finished = True
        self._send(Result(self.request.exec_id, outcome, self.request.tool))


class ClientChannel:
    """The caller's end of a call. It delivers each `Chunk` if `streamed`, and last, exactly once, the `ExecResult`."""

    def __init__(
        self,
        request: Request,
        deliver: Callable[[Event], None],
        *,
        streamed: bool,
        stdin: "OutgoingStdin | None" = None,
    ) -> None:
        self.request, self.stdin = request, stdin
        self.is_finished = False
        self.failure: ConnectError | None = None  # set if it finished because the connection ended
        self.offset: int | None = None  # how far into a job's output it has got, once the host has said where it is
        self.is_at_end = False
        self.dropped_bytes = 0  # of a job's output, which the host skipped
        self.terminal_seconds: float | None = None  # as `Position.terminal`
        self.on_finish: list[Callable[[], object]] = []
        self._deliver, self._is_streamed = deliver, streamed
        self._deadline = time.monotonic() + request.timeout if request.timeout else None
        self._was_suspended = False
        self._send: Callable[[Data | Credit | Resize | Cancel], None] | None = None  # None until the request has left
        self._window: int | None = None  # None if the host does not stream, and so cannot be told to stop
        self._unacknowledged = self._consumed = 0
        self._stdin_credit = STDIN_WINDOW
        self.sends_stdin = stdin is not None and not stdin.resumes  # one that resumes waits to hear from where
        self._cancelled_as: Outcome | None = None
        self._stdout: list[bytes] = []
        self._stderr: list[bytes] = []

    # What the connection calls.

    def request_now(self, window: int | None) -> Request:
        """The request as it should leave: with its window, and with the time that connecting has left it."""
        request = self.request
        if self._deadline and (left := self._deadline - time.monotonic()) < (request.timeout or 0) - 0.25:
            request = request._replace(timeout=max(0.001, round(left, 3)))
        return request._replace(window=window and (request.window or window)) if self._is_streamed else request

    def opened(self, send: Callable[[Data | Credit | Resize | Cancel], None], window: int | None) -> None:
        self._send, self._window = send, window and (self.request.window or window)

    def receive(self, message: ToClientChannel) -> None:
        if isinstance(message, Data):
            self._output(message.stream, message.data)
        elif isinstance(message, Credit):
            self._stdin_credit += message.size
            if self.stdin:
                self.stdin.confirm(message.size)
        elif isinstance(message, Taken):
            if self.stdin:
                self.stdin.note_taken(message.size)
        elif isinstance(message, Position):
            if self.offset is None:
                self.terminal_seconds = message.terminal
                if self.stdin and self.request.stdin:
                    self._resume_stdin(self.stdin, message.stdin)
            else:
                self.dropped_bytes += max(0, message.offset - self.offset)
            self.offset, self.is_at_end = message.offset, message.is_end
        elif self._cancelled_as and self._cancelled_as.exit_code:
            self.finish(self._cancelled_as)
        elif message.outcome.error_kind and self._cancelled_as:
            self.finish(
                message.outcome._replace(error_kind=self._cancelled_as.error_kind, error=self._cancelled_as.error)
            )
        else:
            self.finish(message.outcome)

    @property
    def has_stdin_to_send(self) -> bool:
        return self.sends_stdin and bool(self.stdin and (self.stdin.written > self.stdin.sent or self.stdin.has_ended))

    def send_stdin(self) -> None:
        """Send what has been written to stdin. A chunk waits until all of it fits the window, since parts cost more."""
        if not (self._send and self.stdin and self.sends_stdin):
            return
        has_ended = self.stdin.has_ended  # first, since its writer may add a last piece and the end meanwhile
        while 0 < (size := min(self.stdin.unsent_bytes, CHUNK_BYTES)) <= self._stdin_credit:
            self._send(Data(STDIN, self.request.exec_id, self.stdin.take(size)))
            self._stdin_credit -= size
        if has_ended and not self.stdin.unsent_bytes:
            self.sends_stdin = False
            self._send(Data(STDIN, self.request.exec_id, b""))

    def do_without_stdin(self, reason: str) -> None:
        """Go on with an empty stdin, which is right only if nothing is on offer."""
        assert self.stdin
        self.request, self.stdin.refusal = self.request._replace(stdin=False, offered=False), reason
        self.check_stdin()

    def lose(self, failure: ConnectError) -> None:
        """Finish, because the connection has ended."""
        self.failure = failure
        is_in_doubt = self.was_sent and failure.kind == "transport"
        self.fail(failure.kind, f"{failure}. {_UNKNOWN}" if is_in_doubt else str(failure))

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.finish(Outcome(kind, message))

    def finish(self, outcome: Outcome) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        if self.stdin and not self.stdin.resumes:
            self.stdin.close()
        while self.on_finish:
            self.on_finish.pop()()
        kind, error, code, duration, _ = outcome
        stdout, stderr = b"".join(self._stdout), b"".join(self._stderr)
        self._stdout, self._stderr = [], []
        status = "error" if kind else "success"
        deliver = self._deliver
        self._deliver = _ignore  # it may refer back to this channel, which would then outlive its call
        deliver(
            ExecResult(
                None, status, duration or 0, error, exit_code=code, stdout=stdout, stderr=stderr, error_kind=kind
            )
        )

    # What the caller calls.

    @property
    def was_sent(self) -> bool:
        return self._send is not None

    def check_stdin(self) -> None:
        """End the call if data has come for a stdin that it cannot take."""
        if self.stdin and self.stdin.refusal and self.stdin.written:
            self.refuse(unusable_stdin(self.stdin.refusal))

    def refuse(self, problem: str) -> None:
        """End the call as a usage error, whatever its command exits with."""
        if not (self.is_finished or self._cancelled_as):
            self._note(problem)
            self.cancel(Outcome("failed", problem, USAGE))

    def resize(self, size: TerminalSize) -> None:
        self.request = self.request._replace(terminal_size=size)
        if self._send:
            self._send(Resize(self.request.exec_id, size))

    def note_consumed(self, size: int) -> bool:
        """Count output that the caller has taken, and say whether to `give_credit`. One thread must do both."""
        self._consumed += size
        return self._consumed >= (self._window or math.inf) / 4

    def give_credit(self) -> None:
        """Let the host send as much again as the caller has taken."""
        if self._send and not self.is_finished:
            self._send(Credit(self.request.exec_id, self._consumed))
            self._unacknowledged -= self._consumed
            self._consumed = 0

    def cancel(self, outcome: Outcome = CANCELLED) -> None:
        """End the call with this outcome: once the host has ended its processes, or at once if it cannot be told."""
        if self.is_finished:
            return
        self._cancelled_as = self._cancelled_as or outcome
        if self._send and self._window:
            self._send(Cancel(self.request.exec_id))
        else:
            self.finish(outcome)

    def time_left(self) -> float | None:
        """The seconds until `expire` should be called, or None for never."""
        if self._deadline is None or self.is_finished:
            return None
        return max(0.0, self._deadline + (RESULT_SECONDS if self._window else 0) - time.monotonic())

    def expire(self) -> bool:
        """Finish a call whose time is up. True if the host owed a result by now, so the connection may be dead."""
        if self.time_left() != 0 or self._extend_after_suspend():
            return False
        late = f"exec timed out after {self.request.timeout:g}s"
        if self._send is None:
            self.fail("transport", f"{late}: the host could not be reached in that time, and nothing ran")
        elif self._window is None:
            self.fail("timeout", f"{late}. This host cannot be told to stop, so it may still be running")
        else:
            self.cancel()
            self.fail("timeout", f"{late}, and the host has not confirmed that it ended the call")
        return self._window is not None

    def _extend_after_suspend(self) -> bool:
        """Wait a moment more, once, if this process was suspended past the deadline: the result may lie unread."""
        if self._deadline is None or not self._window or self._was_suspended:
            return False
        late = time.monotonic() - self._deadline - RESULT_SECONDS
        if late > _SUSPENDED_SECONDS:
            self._was_suspended = True
            self._deadline += late + RESULT_SECONDS
        return self._was_suspended

    def _resume_stdin(self, stdin: "OutgoingStdin", position: int | None) -> None:
        if position is not None:
            stdin.rewind(position)
            self.sends_stdin = True
        elif not stdin.is_closed:
            if (stdin.written or not stdin.has_ended) and not (stdin.was_accepted or self.request.term):
                self._note("this name had been started before, so this call's own stdin was not used")
            stdin.close()

    def _note(self, message: str) -> None:
        self._output(NOTE, f"co: {message}\n".encode())

    def _output(self, stream: int, data: bytes) -> None:
        if self.offset is not None and stream != NOTE:
            self.offset += len(data)
        if self._is_streamed:
            self._unacknowledged += len(data)
            if self._window and self._unacknowledged > self._window + _OVERSHOOT:
                raise ProtocolError("the host sent output past its window")
            self._deliver(Chunk("stderr" if stream in (STDERR, NOTE) else "stdout", data, stream == IMAGE))
        elif stream != NOTE:
            (self._stderr if stream == STDERR else self._stdout).append(data)


def unusable_stdin(reason: str) -> str:
    return f"data waits on stdin, but {reason}. If the command does not need it, use -n for an empty stdin."


def _ignore(event: Event) -> None:
    pass
