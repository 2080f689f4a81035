"""Named jobs, from the caller's side. Asking for one again is always safe, so a lost connection is simply retried."""

import os
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any

from connectonion.client.call import CallHandle, Transport, answer_in, new_request, refuse_running_loop
from connectonion.client.resuming import ResumingCall
from connectonion.core.errors import USAGE, UsageError, UserError
from connectonion.core.result import Chunk, ExecResult, exit_status
from connectonion.protocol.channel import Event
from connectonion.protocol.messages import JOB, Request, job_name_problem

if TYPE_CHECKING:
    from connectonion.client.stdin import Stdin

_ANSWER_SECONDS = 60


class JobCall(ResumingCall):
    """A call that attaches to a job, and starts it first if `starts` and it is new. Leaving it only detaches.

    Without `follow`, it ends after the output that there is now. `options` are those of `ResumingCall`.
    """

    def __init__(
        self,
        transport: Transport,
        job_id: str,
        *,
        call: Request | None = None,
        starts: bool = False,
        follow: bool = True,
        caller: str | None = None,
        **options: Any,
    ) -> None:
        self.job_id = checked_name(job_id)
        args = {"id": job_id, "follow": follow, "caller": caller}
        super().__init__(transport, JOB, args, call, starts=starts, **options)

    def _finish(self, result: ExecResult) -> None:
        if result.ok and self.offset is None and self._start:
            self._deliver(Chunk("stdout", f"{self.job_id}\n".encode()))
        if self.has_ended and self.dropped_bytes and result.error_kind in (None, "failed"):
            dropped = f"limit: {self.dropped_bytes} bytes of the job's output were dropped (job_output_bytes)"
            result.exit_code, result.error = exit_status(result), "; ".join(filter(None, (dropped, result.error)))
            result.status, result.error_kind = "error", "limit"
        super()._finish(result)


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

    def remove(self) -> ExecResult:
        """Delete a finished job with its output, which frees its name."""
        refuse_running_loop("remove")
        return action_call(self._transport, "remove", self.id, self._caller).wait()

    async def remove_async(self) -> ExecResult:
        """As `remove`."""
        return await action_call(self._transport, "remove", self.id, self._caller).wait_async()

    def __repr__(self) -> str:
        return f"RemoteJob({self.id!r}, state={self.state!r})"

    def _note(self, call: JobCall, event: Event) -> Event:
        if isinstance(event, ExecResult) and call.has_ended:
            self.state = "lost" if event.error_kind == "transport" else "done"
            self.exit_code = exit_status(event) if event.exit_code is None else event.exit_code
        return event


def start_call(
    transport: Transport, request: Request, name: str | None, *, attach: bool = False, stdin: "Stdin | None" = None
) -> JobCall:
    """The call that starts a job. One without a name gets a random one, so that retrying is just as safe."""
    if request.stdin and not attach:
        raise UsageError("a job that is not attached to has no stdin. Copy the input first, or use `co call --job`.")
    name = new_name() if name is None else name
    return JobCall(transport, name, call=request, starts=True, offset=0 if attach else None, stdin=stdin)


def started(transport: Transport, call: JobCall, result: ExecResult) -> RemoteJob:
    """The job that a `start_call` gave. Raises UsageError if its name is another command's."""
    if result.exit_code == USAGE:
        raise UsageError(str(result.error))
    return started_or_refused(transport, call, result)


def started_or_refused(transport: Transport, call: JobCall, result: ExecResult) -> RemoteJob:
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
    return action_call(transport, "kill", job_id, caller)


def action_call(transport: Transport, action: str, job_id: str, caller: str | None) -> CallHandle:
    args = {"id": checked_name(job_id), "caller": caller}
    return CallHandle(transport, new_request(action, args, _ANSWER_SECONDS, kind=JOB))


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
