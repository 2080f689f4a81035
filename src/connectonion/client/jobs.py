"""Named jobs, from the caller's side. Asking for one again is always safe, so a lost connection is simply retried."""

import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, TypeVar

from connectonion.client.call import CallHandle, Transport, answer_in, checked_timeout, new_request, refuse_running_loop
from connectonion.core.errors import USAGE, ConnectError, ErrorKind, UsageError, UserError
from connectonion.core.result import CANCELLED, Chunk, ExecResult, Outcome, exit_status
from connectonion.protocol.channel import ClientChannel, Event
from connectonion.protocol.messages import JOB, Request, job_name_problem

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

GIVE_UP_SECONDS = 600  # of failing to reach the host; a laptop's sleep does not count
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_ANSWER_SECONDS = 60
_BROKEN_HANDSHAKE = ("WRONG_HOST", "UNAUTHORIZED", "UNSEALED", "CLOCK_SKEW")


class JobCall(CallHandle):
    """A call that attaches to a job, and goes on where it was after a lost connection. Leaving it only detaches.

    With `start`, the job is started first if it is new. With no `offset`, no output is sent, and the call ends as
    soon as the job exists. Without `follow`, it ends after the output that there is now.
    """

    def __init__(
        self,
        transport: Transport,
        job_id: str,
        *,
        start: Request | None = None,
        offset: int | None = 0,
        follow: bool = True,
        timeout: float | None = None,
        caller: str | None = None,
        exists: bool = False,
    ) -> None:
        self.offset = offset  # of the next byte of output
        self.exists = exists  # the host has confirmed it
        self.has_ended = False  # true once the result is the job's own, as opposed to a lost connection's
        self.job_id = checked_name(job_id)
        self._args = {"id": job_id, "follow": follow, "caller": caller}
        self._start, self._timeout = start, checked_timeout(timeout)
        self._was_sent, self._is_leaving = exists, False  # a host that was never reached is not tried again
        self._pause, self._failing_since = _FIRST_PAUSE, 0.0
        self._reopening = threading.RLock()
        super().__init__(transport, self._next_request(self._timeout), streamed=True)

    def start(self, deliver: Callable[[Event], None], loop: "AbstractEventLoop | None") -> None:
        self._deliver, self._started = deliver, time.monotonic()
        super().start(self._receive, loop)

    def cancel(self, outcome: Outcome = CANCELLED) -> None:
        self._is_leaving = True
        super().cancel(outcome)

    def step(self, step: Callable[[], T], *, at_once: bool = True) -> T | None:
        with self._reopening:  # the driver may be about to change
            return super().step(step, at_once=at_once)

    def _next_request(self, timeout: float | None) -> Request:
        args: dict[str, Any] = self._args if self.offset is None else {**self._args, "offset": self.offset}
        if self._start and not self.exists:
            return new_request("start", {**args, "call": self._start.frame()}, timeout, kind=JOB)
        return new_request("attach", args, timeout, kind=JOB)

    def _receive(self, event: Event) -> None:
        if isinstance(event, Chunk):
            self._deliver(event)
            return
        channel, now = self.channel, time.monotonic()
        if channel.offset is not None or not self._failing_since:
            self._pause, self._failing_since = _FIRST_PAUSE, now
        if channel.offset is not None:
            self.exists, self.offset = True, None if self.offset is None else channel.offset
        self._was_sent |= channel.was_sent
        self.has_ended = channel.is_at_end and channel.failure is None
        time_left = self._timeout and self._started + self._timeout - now
        if self.has_ended or self._is_leaving or not self._was_sent or not self._is_worth_retrying(event):
            self._finish(event)
        elif time_left is not None and time_left <= self._pause:
            self._give_up("timeout", f"gave up waiting after {self._timeout:g}s")
        elif now - self._failing_since > GIVE_UP_SECONDS:
            self._give_up("transport", f"the host could not be reached for {GIVE_UP_SECONDS} s ({event.error})")
        else:
            self.channel = ClientChannel(self._next_request(time_left), self._receive, streamed=True)
            timer = threading.Timer(self._pause, self._reopen)
            timer.daemon, self._pause = True, min(_LONGEST_PAUSE, 2 * self._pause)
            timer.start()

    def _is_worth_retrying(self, result: ExecResult) -> bool:
        """Whether attaching again may go better: the link broke, or the host is busy, stopping or out of time."""
        if failure := self.channel.failure:
            if failure.code in _BROKEN_HANDSHAKE:  # the host was reached before, so a bad network is the likely cause
                return self.exists or self._pause > _FIRST_PAUSE
            return failure.kind in ("transport", "limit") and failure.code != "CLOSED"
        return result.error_kind == "transport" or (result.error_kind == "timeout" and self.exists)

    def _reopen(self) -> None:
        with self._reopening:
            if self._is_leaving:
                self.channel.finish(CANCELLED)
                return
            try:
                self._driver = self._transport.open(self.channel)
            except ConnectError as failure:
                self.channel.lose(failure)

    def _finish(self, result: ExecResult) -> None:
        if result.ok and self.offset is None:
            self._deliver(Chunk("stdout", f"{self.job_id}\n".encode()))
        self._deliver(result)

    def _give_up(self, kind: ErrorKind, why: str) -> None:
        error = f"{why}. The job {self.job_id!r} may still be running: attach to it again."
        self._deliver(ExecResult(None, "error", error=error, error_kind=kind))


class RemoteJob:
    """A job on a host, from `remote.start`, `remote.job` or `remote.jobs`.

    `state` (`running`, `done` or `lost`) and `exit_code` are as last heard. `state` is None before that.
    After `start` it is `running`, even for a name that had already run, or `refused`; `wait` then gives the reason.
    """

    def __init__(self, transport: Transport, job_id: str, caller: str | None = None) -> None:
        self.id = checked_name(job_id)
        self.state: str | None = None
        self.exit_code: int | None = None
        self._transport, self._caller = transport, caller
        self._refusal: ExecResult | None = None

    def wait(self, timeout: float | None = None) -> ExecResult:
        """The job's result, with all its output. Past `timeout` it is an error result, and the job runs on."""
        refuse_running_loop("wait")
        return _gathered(self.stream(timeout))

    async def wait_async(self, timeout: float | None = None) -> ExecResult:
        """As `wait`."""
        return _gathered([event async for event in self.stream_async(timeout)])

    def stream(self, timeout: float | None = None) -> Generator[Chunk | ExecResult, None, None]:
        """Each `Chunk` of output so far, then live, and last the result. Closing the generator only detaches."""
        refuse_running_loop("stream")
        if self._refusal:
            yield self._refusal
            return
        call = JobCall(self._transport, self.id, timeout=timeout, caller=self._caller, exists=self.state is not None)
        with closing(call.events()) as events:
            for event in events:
                yield self._note(call, event)

    async def stream_async(self, timeout: float | None = None) -> AsyncGenerator[Chunk | ExecResult, None]:
        """As `stream`."""
        if self._refusal:
            yield self._refusal
            return
        call = JobCall(self._transport, self.id, timeout=timeout, caller=self._caller, exists=self.state is not None)
        async with aclosing(call.events_async()) as events:
            async for event in events:
                yield self._note(call, event)

    def kill(self) -> ExecResult:
        """End the job's processes. The result is that of the killing, which succeeds for a finished job too."""
        refuse_running_loop("kill")
        return kill_call(self._transport, self.id, self._caller).wait()

    async def kill_async(self) -> ExecResult:
        """As `kill`."""
        return await kill_call(self._transport, self.id, self._caller).wait_async()

    def __repr__(self) -> str:
        return f"RemoteJob({self.id!r}, state={self.state!r})"

    def _note(self, call: JobCall, event: Event) -> Event:
        if isinstance(event, ExecResult) and call.has_ended:
            self.state, self.exit_code = "lost" if event.error_kind == "transport" else "done", exit_status(event)
        return event


def start_call(transport: Transport, request: Request, name: str | None, *, attach: bool = False) -> JobCall:
    """The call that starts a job. One without a name gets a random one, so that retrying is just as safe."""
    if request.stdin:
        raise UsageError("a job has no stdin, since it outlives its caller. Copy the input first, with `co cp`.")
    return JobCall(transport, new_name() if name is None else name, start=request, offset=0 if attach else None)


def started(transport: Transport, call: JobCall, result: ExecResult) -> RemoteJob:
    """The job that a `start_call` gave. Raises UsageError if its name is another command's."""
    if result.exit_code == USAGE:
        raise UsageError(str(result.error))
    job = RemoteJob(transport, call.job_id)
    job.state, job._refusal = ("running", None) if result.ok else ("refused", result)
    return job


def list_call(transport: Transport) -> CallHandle:
    return CallHandle(transport, new_request("list", {}, _ANSWER_SECONDS, kind=JOB))


def rows_in(result: ExecResult) -> list[dict[str, Any]]:
    """The jobs that a `list_call` gave. Raises UserError."""
    rows = answer_in(result)
    if not isinstance(rows, list) or not all(map(_is_row, rows)):
        raise UserError("the host's list of jobs is malformed")
    return rows


def _is_row(row: object) -> bool:
    match row:
        case {"id": str(name), "caller": str(), "state": str(), "exit_code": int() | None}:
            return job_name_problem(name) is None
    return False


def listed(transport: Transport, result: ExecResult) -> list[RemoteJob]:
    rows = rows_in(result)
    jobs = [RemoteJob(transport, row["id"], row["caller"]) for row in rows]
    for job, row in zip(jobs, rows, strict=True):
        job.state, job.exit_code = row["state"], row["exit_code"]
    return jobs


def kill_call(transport: Transport, job_id: str, caller: str | None = None) -> CallHandle:
    args = {"id": checked_name(job_id), "caller": caller}
    return CallHandle(transport, new_request("kill", args, _ANSWER_SECONDS, kind=JOB))


def new_name() -> str:
    return os.urandom(8).hex()


def checked_name(name: str) -> str:
    if problem := job_name_problem(name):
        raise UsageError(problem)
    return name


def _gathered(events: Iterable[Event]) -> ExecResult:
    *chunks, result = events
    assert isinstance(result, ExecResult)
    output = [chunk for chunk in chunks if isinstance(chunk, Chunk)]
    result.stdout = b"".join(chunk.data for chunk in output if chunk.stream == "stdout")
    result.stderr = b"".join(chunk.data for chunk in output if chunk.stream == "stderr")
    return result
