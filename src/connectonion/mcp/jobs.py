"""The tools for background jobs: start one, read it, type into it, list them and end one."""

from connectonion.client.call import Transport
from connectonion.client.jobs import JobCall, kill_call, list_call, new_name, rows_in, start_call
from connectonion.core.errors import UsageError
from connectonion.core.result import Chunk, ExecResult
from connectonion.core.text import printable
from connectonion.mcp.terminal import JobTerminal
from connectonion.mcp.transcript import Transcript
from connectonion.protocol.messages import Request

# The default waits: for a program to answer typed keys, and to finish what it is drawing.
_ANSWER_SECONDS, _GLANCE_SECONDS = 3, 0.5
_LISTED_ENDED = _KEPT_ENDED = 20
_RUNNING = "the job is still running"

Ending = tuple[ExecResult, str]  # a result, and a line about the job's state


class Jobs:
    """A host's jobs, and how far the model has read each. Every method puts its output in the transcript."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport, self._timeout = transport, timeout
        # For each job: how much of its output has been read, and the half characters that the model has yet to get.
        self._read: dict[str, tuple[int, list[Chunk]]] = {}
        self._terminals: dict[str, JobTerminal] = {}

    async def start(self, request: Request, transcript: Transcript) -> ExecResult:
        return await transcript.follow(start_call(self._transport, request, None))

    async def start_terminal(self, request: Request, keys: str | None, transcript: Transcript) -> ExecResult:
        terminal = JobTerminal(self._transport, job_id := new_name(), request, has_keys=True)
        if not await terminal.attached():
            return terminal.result or ExecResult()
        self._keep(job_id, terminal)
        if keys:
            terminal.type(keys)
        transcript.add(Chunk("stdout", f"{job_id}\n".encode()))
        return ExecResult()

    async def output(self, job_id: str, wait: float | None, transcript: Transcript) -> Ending:
        if job_id not in self._read and (terminal := await self._terminal(job_id, has_keys=False)):
            await terminal.settle(_GLANCE_SECONDS if wait is None else wait)
            return self._show(job_id, terminal, transcript)
        offset, unfinished = self._read.get(job_id, (0, []))
        for chunk in unfinished:
            transcript.add(chunk)
        call = JobCall(self._transport, job_id, offset=offset, follow=bool(wait), timeout=wait or self._timeout)
        result = await transcript.follow(call)
        unfinished = [] if call.has_ended else transcript.take_unfinished()
        if call.exists:
            self._read[job_id] = call.offset or 0, unfinished
        if call.has_ended:
            return _ended(result)
        if result.ok or (wait and call.exists and result.error_kind == "timeout"):
            return ExecResult(), f"[{_RUNNING}]"
        return result, ""

    async def type(self, job_id: str, text: str, wait: float | None, transcript: Transcript) -> Ending:
        terminal = await self._terminal(job_id, has_keys=True)
        if terminal is None:
            raise UsageError("nothing was typed: this job has no open terminal. Start one with bash(tty=true).")
        if terminal.result:
            self._show(job_id, terminal, transcript)
            why = "the job has ended" if terminal.call.has_ended else terminal.result.error
            raise UsageError(f"nothing was typed: {why}")
        terminal.type(text)
        await terminal.settle(_ANSWER_SECONDS if wait is None else wait)
        return self._show(job_id, terminal, transcript)

    async def kill(self, job_id: str, transcript: Transcript) -> Ending:
        result = await transcript.follow(kill_call(self._transport, job_id))
        return result, "[the job has ended]" if result.ok else ""

    async def listing(self, transcript: Transcript) -> Ending:
        rows = sorted(rows_in(await list_call(self._transport).wait_async()), key=lambda row: str(row.get("started")))
        ended = [row for row in rows if row["state"] != "running"]
        for row in ended[-_LISTED_ENDED:] + [row for row in rows if row["state"] == "running"]:
            state = f"exit code {row['exit_code']}" if row["state"] == "done" else row["state"]
            line = printable(f"{row['id']}  {state}  {row.get('started')}  {row.get('command')}")
            transcript.add(Chunk("stdout", f"{line}\n".encode()))
        if (older := len(ended) - _LISTED_ENDED) > 0:
            return ExecResult(), f"[older jobs that have ended, and are left out: {older}]"
        return ExecResult(), "" if rows else "[no jobs]"

    async def _terminal(self, job_id: str, *, has_keys: bool) -> JobTerminal | None:
        """The attachment to a job's terminal, made now if another server started it. None if it has no terminal."""
        if terminal := self._terminals.get(job_id):
            if terminal.has_keys or terminal.result or not has_keys:
                return terminal
            terminal.detach()
        else:
            question = JobCall(self._transport, job_id, offset=None, timeout=self._timeout)
            if not (answer := await question.wait_async()).ok:
                raise UsageError(str(answer.error).replace("co job list", "job_list"))
            if question.terminal_seconds is None:
                return None
            if job_id in self._terminals:  # a parallel request attached meanwhile
                return await self._terminal(job_id, has_keys=has_keys)
        self._keep(job_id, terminal := JobTerminal(self._transport, job_id, None, has_keys=has_keys))
        await terminal.settle(_ANSWER_SECONDS)
        return terminal

    def _keep(self, job_id: str, terminal: JobTerminal) -> None:
        self._terminals[job_id] = terminal
        for old in [name for name, each in self._terminals.items() if each.result][:-_KEPT_ENDED]:
            del self._terminals[old]

    def _show(self, job_id: str, terminal: JobTerminal, transcript: Transcript) -> Ending:
        for chunk in terminal.look():
            transcript.add(chunk)
        if terminal.result is None:
            return ExecResult(), f"[{_RUNNING}; the cursor is at {terminal.cursor}]"
        if terminal.call.has_ended:
            return _ended(terminal.result)
        self._terminals.pop(job_id, None)  # someone else took it, or the link is gone: the next request attaches again
        return terminal.result, ""


def _ended(result: ExecResult) -> Ending:
    return result, "[the job has ended, with success]" if result.ok else "[the job has ended]"
