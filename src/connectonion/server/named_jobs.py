"""Named jobs: calls that belong to the host, keep their output on disk, and run exactly once for their name.

A caller reaches them by calls of the kind `job`, whose `tool` is one of `_ACTIONS`. Those are plain calls, so a lost
connection ends only the attaching. The job's own call passes the dispatcher like any other.
"""

import asyncio
import json
import math
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import Any

from connectonion.core.calls import Caller
from connectonion.core.errors import USAGE, CallError, UserError
from connectonion.core.output import Output, write_paced
from connectonion.core.result import SHELL_TOOL, ExecResult, Outcome, exit_status
from connectonion.core.text import utc_time
from connectonion.dispatch.kinds import Execution, Kind, PlainPermit
from connectonion.gate import grants
from connectonion.gate.permit import LinePermit, Refusal
from connectonion.helper.channel import HelperChannel
from connectonion.protocol import messages
from connectonion.protocol.frames import NOTE, STDERR, STDOUT
from connectonion.protocol.messages import TERMINAL, Request
from connectonion.runner.processes import Leftovers, end_leftovers
from connectonion.server.calls import Attachment, execute, inner_request
from connectonion.server.resuming import OutputSender, ResumableCall
from connectonion.server.screen import Screen
from connectonion.server.state import HostState
from connectonion.state.job_store import JobRecord, JobStore, StoredJob
from connectonion.tools.threads import in_thread

_ACTIONS = ("start", "attach", "list", "kill", "remove")
_NAMES_PER_CALLER = 50_000  # finished jobs included; each keeps a record in memory
_SWEEP_SECONDS = 3600
_SETTLE_SECONDS = 0.002  # so that the job's callers are answered first
_SLICE = 200  # how many jobs are gone through before other callers get a turn
_KILLED = Outcome("failed", "the job was killed", 143)  # what a shell reports for SIGTERM


class NameTaken(CallError):
    """A job's name cannot be used for this call, which is a usage error."""

    def __init__(self, name: str, why: str) -> None:
        super().__init__("failed", f"the job {name!r} {why}. Nothing ran: choose another name.")


class NamedJob(ResumableCall):
    """A call whose output goes to disk, or under a terminal to its screen."""

    def __init__(
        self, host: HostState, store: JobStore, stored: StoredJob, request: Request, starter: Execution
    ) -> None:
        super().__init__(host, request, starter, (NamedJob, stored.record.caller, stored.record.id))
        self.stored, self._store = stored, store
        self.taken_name: NameTaken | None = None
        self._starter = starter.output  # hears of a wait for approval

    async def work(self) -> Outcome:
        output: Output = self.screen or self
        options = {"stdin": self.stdin, "terminal": self.screen and self.screen.terminal, "as_job": self}
        return await execute(self.host, self.request, self.caller, output, notes=self._starter, **options)

    async def accept(self, permit: object) -> None:
        """Put the name on disk, now that the gate has allowed the call."""
        record = self.stored.record
        programs = [each for each in permit.launches if each.program] if isinstance(permit, LinePermit) else []
        record.is_sandboxed = bool(programs) and all(each.confinement == "sandbox" for each in programs)
        if self._store.is_repeat(self.stored):
            self.taken_name = NameTaken(record.id, "was already run by another caller, with this command")
            raise self.taken_name
        self.stored.is_allowed = True
        saving = in_thread(self.stored.save)
        try:
            await asyncio.shield(saving)
        except asyncio.CancelledError:
            await asyncio.wait([saving])  # or the record could appear after the name was freed
            raise
        except UserError as error:
            raise CallError("failed", f"the job did not start, as its name could not be stored: {error}") from None
        self.is_accepted = True
        self.wake_followers()

    def keep_leftovers(self, leftovers: Leftovers) -> None:
        self.stored.record.leftovers, self.stored.spawners = leftovers.processes, leftovers.spawners

    @property
    def ready(self) -> bool:
        """As an `Output`, it holds its command up only while old output is being deleted."""
        return self._store.has_room(self.stored)

    async def wait_ready(self) -> None:
        await asyncio.sleep(0)
        while not self._store.make_room(self.stored):
            await asyncio.sleep(0)

    def write(self, stream: int, data: bytes) -> None:
        limits = self.host.settings.limits
        self._store.write(self.stored, stream, data, limits.job_output_bytes, limits.disk_free_bytes)
        self.wake_followers()

    def abandon(self, screen: Screen, why: Outcome) -> None:
        screen.run_ahead(math.inf)

    async def persist(self, outcome: Outcome) -> None:
        record = self.stored.record
        if not self.is_accepted:
            await _delete(self._store, self.stored)
            return
        if outcome is _KILLED:
            (self.screen or self).write(
                STDERR, b"co: the job was killed\r\n" if self.screen else b"co: the job was killed\n"
            )
        if self.screen:
            record.output_bytes = self.screen.size
            if outcome.exit_code:  # its error would quote the screen
                outcome = outcome._replace(error=f"exit code {outcome.exit_code}")
        await self.wait_ready()
        self._store.end(self.stored, outcome)
        self.stored.save_end()

    def finish(self, outcome: Outcome) -> None:
        super().finish(self.stored.record.outcome if self.is_accepted else outcome)
        if self.is_accepted:
            asyncio.get_running_loop().call_later(_SETTLE_SECONDS, in_thread, self.stored.settle)


class JobKind(Kind[PlainPermit]):
    """What callers do with named jobs. Each sees its own, and an admin everyone's."""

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
            async for jobs in self._in_slices():
                for stored in jobs:
                    if self._is_old(stored):
                        await _delete(self._store, stored)
            await asyncio.sleep(min(_SWEEP_SECONDS, max(1, self._host.settings.limits.job_keep_seconds)))

    async def check(self, execution: Execution, *, approved: bool) -> PlainPermit | Refusal:
        if (action := execution.call.tool) not in _ACTIONS:
            return Refusal(f"this host cannot {action[:80]!r} a job. Upgrade it.", "failed")
        return PlainPermit("job")

    async def run(self, permit: PlainPermit, execution: Execution) -> Outcome:
        action, args, caller = execution.call.tool, execution.call.args, execution.call.caller
        if self._attached[caller.address] >= (most := execution.policy.settings.limits.waiting_calls):
            raise CallError("limit", f"limit: you are attached to {most} jobs (waiting_calls)")
        self._attached[caller.address] += 1
        try:
            if action == "list":
                return await self._list(caller, execution.output)
            if action == "kill":
                return await self._kill(self._find(caller, args), caller)
            if action == "remove":
                return await self._remove(self._find(caller, args), caller)
            stored = await self._start(execution) if action == "start" else self._find(caller, args)
            return await self._attach(stored, execution)
        except NameTaken as taken:
            execution.output.write(NOTE, f"co: {taken}\n".encode())
            return Outcome("failed", str(taken), USAGE)
        finally:
            self._attached -= Counter([caller.address])

    async def _start(self, execution: Execution) -> StoredJob:
        """The job of this name, started if it is new."""
        assert isinstance(execution.output, Attachment)
        caller, limits = execution.call.caller, execution.policy.settings.limits
        name, request = _name(execution.call.args), inner_request(execution.output.channel.request)
        fingerprint = grants.digest(request.kind or request.tool, request.args)
        if (stored := self._store.jobs.get((caller.address, name))) and self._is_old(stored):
            await _delete(self._store, stored)
        if stored := self._own(caller, name):
            if stored.record.fingerprint != fingerprint:
                raise NameTaken(name, "exists, with another command")
            return stored
        share = "strangers" if caller.is_stranger else caller.address  # one quota for all, as new keys cost nothing
        running = sum(isinstance(job, NamedJob) and job.stored.record.share == share for job in self._host.jobs.running)
        if running >= limits.jobs_per_caller:
            raise CallError("limit", f"limit: you have {running} jobs running (jobs_per_caller). Wait, or kill one.")
        if self._store.names[share] >= _NAMES_PER_CALLER:
            raise CallError("limit", f"limit: you have had {_NAMES_PER_CALLER} jobs within job_keep_seconds")
        command = request.args.get("command") if request.tool == SHELL_TOOL else None
        shown = str(command or f"{request.tool} {json.dumps(request.args)}")[:200]
        record = JobRecord(caller.address, name, share, fingerprint, shown, time.time())
        record.is_terminal = request.kind == TERMINAL
        stored = self._store.new(record)
        self._host.jobs.start(NamedJob(self._host, self._store, stored, request, execution))
        return stored

    async def _attach(self, stored: StoredJob, execution: Execution) -> Outcome:
        attachment, args, record = execution.output, execution.call.args, stored.record
        assert isinstance(attachment, Attachment)
        caller, job = execution.call.caller, self._job_of(stored)
        if record.is_terminal and attachment.channel.request.stdin and record.caller != caller.address:
            self._host.dispatcher.audit.event("job_attached", caller, id=record.id, of=record.caller)
        if record.is_terminal and record.state != "running" and "offset" in args and (args.get("new") or not job):
            attachment.write(NOTE, b"co: this job has ended. `co job remove` frees its name.\n")
        if job:
            outcome = await job.attach(job.screen or stored, attachment, args)
            if job.taken_name:
                raise job.taken_name
            return outcome
        offset = messages.count(args.get("offset"))
        attachment.seek(offset)
        if "offset" not in args:
            return Outcome()
        sender = OutputSender(stored, attachment, offset)
        await sender.send()
        sender.end()
        return record.outcome

    async def _list(self, caller: Caller, output: Output) -> Outcome:
        addresses, opening = self._addresses(caller), "["
        async for jobs in self._in_slices():
            visible = (each for each in jobs if caller.may_administer or each.record.caller in addresses)
            if rows := [json.dumps(_row(each.record)) for each in visible if not self._is_old(each)]:
                await write_paced(output, STDOUT, (opening + ",".join(rows)).encode())
                opening = ","
        output.write(STDOUT, b"[]" if opening == "[" else b"]")
        return Outcome()

    async def _kill(self, stored: StoredJob, by: Caller) -> Outcome:
        record, job = stored.record, self._running(stored)
        if job or record.leftovers:
            self._host.dispatcher.audit.event("job_killed", by, id=record.id, of=record.caller)
        if job:
            job.stop(_KILLED)
            await asyncio.wait([self._host.jobs.running[job]])
        spawners = [each for each in stored.spawners if isinstance(each, HelperChannel)]
        await end_leftovers(Leftovers(record.leftovers, spawners), self._host.dispatcher.spawners)
        return Outcome()

    async def _remove(self, stored: StoredJob, by: Caller) -> Outcome:
        if self._running(stored):
            raise CallError("failed", f"the job {stored.record.id!r} is still running. End it first with: co job kill")
        self._host.dispatcher.audit.event("job_removed", by, id=stored.record.id, of=stored.record.caller)
        await _delete(self._store, stored)
        return Outcome()

    def _job_of(self, stored: StoredJob) -> NamedJob | None:
        """The job, while it runs and for a short time after."""
        job = self._host.jobs.find((NamedJob, stored.record.caller, stored.record.id))
        return job if isinstance(job, NamedJob) and job.stored is stored else None

    def _running(self, stored: StoredJob) -> NamedJob | None:
        job = self._job_of(stored)
        return None if job is None or job.is_finished else job

    def _addresses(self, caller: Caller) -> list[str]:
        """The keys whose jobs are this caller's: its own, and those that it replaced unless they are callers again."""
        former = {address: self._host.trust.admit(address) for address in reversed(caller.former_addresses)}
        return [caller.address, *(address for address, now in former.items() if now is None or now.is_stranger)]

    def _own(self, caller: Caller, name: str) -> StoredJob | None:
        found = (self._store.jobs.get((address, name)) for address in self._addresses(caller))
        return next((stored for stored in found if stored and not self._is_old(stored)), None)

    def _find(self, caller: Caller, args: Mapping[str, Any]) -> StoredJob:
        """The caller's own job of this name, or else, for an admin, the only one that anybody has."""
        name, whose, addresses = _name(args), args.get("caller"), self._addresses(caller)
        if not whose and (own := self._own(caller, name)):
            return own
        visible = [each for each in self._store.named(name) if caller.may_administer or each.record.caller in addresses]
        found = [each for each in visible if whose in (None, each.record.caller) and not self._is_old(each)]
        if len(found) > 1:
            raise CallError(
                "failed", f"{len(found)} callers have a job named {name!r}. Say whose with --caller ADDRESS."
            )
        if not found:
            raise CallError("failed", f"you have no job named {name!r} on this host. See: co job list")
        return found[0]

    def _is_old(self, stored: StoredJob) -> bool:
        """Whether a job is past `job_keep_seconds`, and so counts as deleted."""
        ended, seconds = stored.record.ended, self._host.settings.limits.job_keep_seconds
        return ended is not None and time.time() - ended > seconds and not self._running(stored)

    async def _in_slices(self) -> AsyncIterator[list[StoredJob]]:
        jobs = list(self._store.jobs.values())
        for start in range(0, len(jobs), _SLICE):
            yield jobs[start : start + _SLICE]
            await asyncio.sleep(0)


async def _delete(store: JobStore, stored: StoredJob) -> None:
    if folder := store.remove(stored):
        await in_thread(lambda: shutil.rmtree(folder, ignore_errors=True))


def _name(args: Mapping[str, Any]) -> str:
    name = args.get("id")
    if problem := messages.job_name_problem(name):
        raise CallError("failed", problem)
    return str(name)


def _row(record: JobRecord) -> dict[str, object]:
    kind, _, code, *_ = record.outcome
    exit_code = None if record.state == "running" else exit_status(ExecResult(exit_code=code, error_kind=kind))
    times = {"started": utc_time(record.started), "ended": record.ended and utc_time(record.ended)}
    about = {"caller": record.caller, "command": record.command, "output_bytes": record.output_bytes}
    return {"id": record.id, "state": record.state, "exit_code": exit_code, **times, **about}
