"""Named jobs: calls that belong to the host, keep their output on disk, and run exactly once for their name.

A caller reaches them by calls of the kind `job`, whose `tool` is `start`, `attach`, `list` or `kill`. Those are plain
calls, so a lost connection ends only the attaching. The job's own call passes the dispatcher like any other.
"""

import asyncio
import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from connectonion.core.calls import Caller
from connectonion.core.errors import USAGE, CallError, ProtocolError, UserError
from connectonion.core.output import write_paced
from connectonion.core.result import SHELL_TOOL, ExecResult, Outcome, exit_status
from connectonion.core.text import utc_time
from connectonion.dispatch.kinds import Execution, Kind, PlainPermit
from connectonion.gate import grants
from connectonion.gate.permit import Refusal
from connectonion.protocol import messages
from connectonion.protocol.frames import NOTE, STDERR, STDOUT, positive
from connectonion.protocol.messages import Request
from connectonion.server.calls import Attachment, execute
from connectonion.server.jobs import Job
from connectonion.server.state import HostState
from connectonion.state.job_store import JobRecord, JobStore, OutputReader, StoredJob
from connectonion.tools.threads import in_thread

_NAMES_PER_CALLER = 50_000  # finished jobs included; each keeps a record in memory
_SWEEP_SECONDS = 3600
_KILLED = Outcome("failed", "the job was killed", 143)  # what a shell reports for SIGTERM


class NamedJob(Job[asyncio.Event]):
    """A call whose output goes to disk. Each follower is an event, set whenever there is changed."""

    ready = True  # as an `Output`, it never holds its command up

    def __init__(
        self, host: HostState, store: JobStore, stored: StoredJob, request: Request, starter: Execution
    ) -> None:
        super().__init__(starter.call.caller, (NamedJob, stored.record.caller, stored.record.id))
        self.is_accepted = False  # the gate has allowed it, and its name is on disk
        self.refusal: Outcome | None = None
        self._host, self._store, self.stored, self._request = host, store, stored, request
        self._starter = starter.output  # hears of a wait for approval

    async def work(self) -> Outcome:
        return await execute(self._host, self._request, self.caller, self, notes=self._starter, as_job=self._accept)

    async def wait_ready(self) -> None:
        await asyncio.sleep(0)

    def write(self, stream: int, data: bytes) -> None:
        self._store.write(self.stored, stream, data, self._host.settings.limits.job_output_bytes)
        self._wake_followers()

    async def persist(self, outcome: Outcome) -> None:
        record = self.stored.record
        if not self.is_accepted:
            self.refusal = outcome
            self._store.remove(self.stored)
            return
        if outcome is _KILLED:
            self.write(STDERR, b"co: the job was killed\n")
        self.stored.close()
        if outcome.error_kind == "transport":
            record.state, record.ended = "lost", time.time()
        else:
            record.state, record.ended = "done", time.time()
            record.outcome = outcome._replace(error=outcome.error and outcome.error[:2000])
        if os.path.isdir(self.stored.folder):  # a project that was moved away is not made again
            with suppress(UserError, OSError):  # the name stays taken, and after a restart the job counts as lost
                await in_thread(self.stored.save)

    def finish(self, outcome: Outcome) -> None:
        self._wake_followers()

    async def _accept(self) -> None:
        saving = in_thread(self.stored.save)
        try:
            await asyncio.shield(saving)
        except asyncio.CancelledError:
            await asyncio.wait([saving])  # or the record could appear after the name was freed
            raise
        except UserError as error:
            raise CallError("failed", f"the job did not start, as its name could not be stored: {error}") from None
        self.is_accepted = True
        self._wake_followers()

    def _wake_followers(self) -> None:
        for changed in self.followers:
            changed.set()


class JobKind(Kind[PlainPermit]):
    """Starting, attaching to, listing and killing named jobs. A caller sees its own, and an admin everyone's."""

    is_counted = False  # the job's own call is logged, and `jobs_per_caller` counts it
    needs_policy = False

    def __init__(self, host: HostState) -> None:
        self._host, self._store = host, JobStore(host.project)
        self._attached: Counter[str] = Counter()

    def load(self) -> None:
        self._store.load()

    async def sweep(self) -> None:
        """Delete the jobs that are past `job_keep_seconds`, now and then, for as long as the host runs."""
        while True:
            for stored in list(self._store.jobs.values()):
                if self._delete_if_old(stored):
                    await asyncio.sleep(0)
            await asyncio.sleep(min(_SWEEP_SECONDS, max(1, self._host.settings.limits.job_keep_seconds)))

    async def check(self, execution: Execution, *, approved: bool) -> PlainPermit | Refusal:
        if (action := execution.call.tool) not in ("start", "attach", "list", "kill"):
            return Refusal(f"this host cannot {action[:80]!r} a job. Upgrade it.", "failed")
        return PlainPermit("job")

    async def run(self, permit: PlainPermit, execution: Execution) -> Outcome:
        action, args, caller = execution.call.tool, execution.call.args, execution.call.caller
        if action == "list":
            rows = [_row(stored.record) for stored in self._visible(caller)]
            await write_paced(execution.output, STDOUT, json.dumps(rows).encode())
            return Outcome()
        if self._attached[caller.address] >= (most := execution.policy.settings.limits.waiting_calls):
            raise CallError("limit", f"limit: you are attached to {most} jobs (waiting_calls)")
        self._attached[caller.address] += 1
        try:
            if action == "kill":
                return await self._kill(self._find(caller, args), caller)
            stored = self._start(execution) if action == "start" else self._find(caller, args)
            return await self._attach(stored, execution) if stored else _name_is_taken(execution)
        finally:
            self._attached -= Counter([caller.address])

    def _start(self, execution: Execution) -> StoredJob | None:
        """The job of this name, started if it is new. None if the name is another call's."""
        caller, args, limits = execution.call.caller, execution.call.args, execution.policy.settings.limits
        name, request = _name(args), _request(args, execution.call.exec_id)
        fingerprint = grants.digest(request.tool, request.args)
        if (stored := self._store.jobs.get((caller.address, name))) and not self._delete_if_old(stored):
            return stored if stored.record.fingerprint == fingerprint else None
        share = "strangers" if caller.is_stranger else caller.address  # one quota for all, as new keys cost nothing
        running = sum(isinstance(job, NamedJob) and job.stored.record.share == share for job in self._host.jobs.running)
        if running >= limits.jobs_per_caller:
            raise CallError("limit", f"limit: you have {running} jobs running (jobs_per_caller). Wait, or kill one.")
        if self._store.names[share] >= _NAMES_PER_CALLER:
            raise CallError("limit", f"limit: you have had {_NAMES_PER_CALLER} jobs within job_keep_seconds")
        command = request.args.get("command") if request.tool == SHELL_TOOL else None
        shown = str(command or f"{request.tool} {json.dumps(request.args)}")[:200]
        stored = self._store.new(JobRecord(caller.address, name, share, fingerprint, shown, time.time()))
        self._host.jobs.start(NamedJob(self._host, self._store, stored, request, execution))
        return stored

    async def _attach(self, stored: StoredJob, execution: Execution) -> Outcome:
        """Send the output from `offset` on, if one is given. With `follow`, go on until the job ends."""
        attachment, args, record = execution.output, execution.call.args, stored.record
        assert isinstance(attachment, Attachment)
        job, changed = self._running(stored), asyncio.Event()
        offset = int(positive(args.get("offset")) or 0)
        reader = OutputReader(stored, offset)
        if job:
            job.followers.add(changed)
        try:
            while job and not job.is_accepted:
                await changed.wait()
                changed.clear()
                if job.refusal:
                    return job.refusal
            attachment.seek(offset)
            while "offset" in args:
                changed.clear()
                has_ended = job is None or job.is_finished
                offset = await _send_output(reader, offset, attachment)
                if has_ended:
                    _skip(attachment, offset, record.output_bytes)
                    attachment.seek(max(offset, record.output_bytes), is_end=True)
                    return record.outcome
                if not args.get("follow"):
                    break
                await changed.wait()
            return Outcome()
        finally:
            if job:
                job.followers.discard(changed)

    async def _kill(self, stored: StoredJob, by: Caller) -> Outcome:
        if job := self._running(stored):
            self._host.dispatcher.audit.event("job_killed", by, id=stored.record.id, of=stored.record.caller)
            job.stop(_KILLED)
            await asyncio.wait([self._host.jobs.running[job]])
        return Outcome()

    def _running(self, stored: StoredJob) -> NamedJob | None:
        job = self._host.jobs.find((NamedJob, stored.record.caller, stored.record.id))
        return job if isinstance(job, NamedJob) and not job.is_finished else None

    def _visible(self, caller: Caller) -> list[StoredJob]:
        jobs = [
            each for each in self._store.jobs.values() if caller.may_administer or each.record.caller == caller.address
        ]
        return [stored for stored in jobs if not self._delete_if_old(stored)]

    def _find(self, caller: Caller, args: Mapping[str, Any]) -> StoredJob:
        """The caller's own job of this name, or else, for an admin, the only one that anybody has."""
        name, whose = _name(args), args.get("caller")
        if not whose and (own := self._store.jobs.get((caller.address, name))) and not self._delete_if_old(own):
            return own
        found = [
            each for each in self._visible(caller) if each.record.id == name and whose in (None, each.record.caller)
        ]
        if len(found) > 1:
            raise CallError(
                "failed", f"{len(found)} callers have a job named {name!r}. Say whose with --caller ADDRESS."
            )
        if not found:
            raise CallError("failed", f"you have no job named {name!r} on this host. See: co job list")
        return found[0]

    def _delete_if_old(self, stored: StoredJob) -> bool:
        """Delete a job that is past `job_keep_seconds`, and say whether it is gone."""
        record = stored.record
        if self._store.jobs.get((record.caller, record.id)) is not stored:
            return True
        is_old = record.ended is not None and time.time() - record.ended > self._host.settings.limits.job_keep_seconds
        if is_old and not self._running(stored):
            self._store.remove(stored)
            return True
        return False


async def _send_output(reader: OutputReader, offset: int, attachment: Attachment) -> int:
    """Send what is stored from `offset` on, at the caller's pace, and return the offset after it."""
    for start, stream, data in reader.pieces():
        _skip(attachment, offset, start)
        await write_paced(attachment, stream, data)
        offset = start + len(data)
        await asyncio.sleep(0)  # a long replay must not hold up other callers
    return offset


def _skip(attachment: Attachment, offset: int, to: int) -> None:
    """Tell the caller of a gap in the output, if there is one."""
    if to > offset:
        note = f"co: {to - offset} bytes of this job's output were dropped (job_output_bytes, or a full disk)\n"
        attachment.write(NOTE, note.encode())
        attachment.seek(to)


def _name(args: Mapping[str, Any]) -> str:
    name = args.get("id")
    if problem := messages.job_name_problem(name):
        raise CallError("failed", problem)
    return str(name)


def _request(args: Mapping[str, Any], exec_id: str) -> Request:
    """The job's own call, which travels in `start` as the fields of an EXEC."""
    fields = args.get("call")
    try:
        frame = {**(fields if isinstance(fields, dict) else {}), "type": "EXEC", "exec_id": exec_id, "stdin": False}
        return messages.read_request(frame, 0)
    except ProtocolError as error:
        raise CallError("failed", str(error)) from None


def _name_is_taken(execution: Execution) -> Outcome:
    problem = f"the job {execution.call.args['id']!r} exists, with another command. Nothing ran: choose another name."
    execution.output.write(NOTE, f"co: {problem}\n".encode())
    return Outcome("failed", problem, USAGE)


def _row(record: JobRecord) -> dict[str, object]:
    kind, _, code, *_ = record.outcome
    exit_code = None if record.state == "running" else exit_status(ExecResult(exit_code=code, error_kind=kind))
    times = {"started": utc_time(record.started), "ended": record.ended and utc_time(record.ended)}
    about = {"caller": record.caller, "command": record.command, "output_bytes": record.output_bytes}
    return {"id": record.id, "state": record.state, "exit_code": exit_code, **times, **about}
