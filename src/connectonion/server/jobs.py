"""Jobs: all the work that runs on a host. The host owns them, and a session only attaches to one.

A plain call is a job that is stopped when its caller detaches. A named job, a terminal and a turn of the model
run on: see `resuming.py`.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Awaitable, Hashable
from typing import Any

from connectonion.core.calls import Caller
from connectonion.core.errors import CallError, UserError
from connectonion.core.result import CANCELLED, Outcome
from connectonion.trust.admission import Trust

_log = logging.getLogger("connectonion")
_KEPT_FINISHED = 32  # for callers who were cut off just before the end
_STOP_SECONDS = 5  # for a stopped job to end its processes
_REPORT_SECONDS = 0.2


class Job(ABC):
    """One piece of work for a caller."""

    gets_grace = True  # a stopping host lets it run for `drain_seconds` more

    def __init__(self, caller: Caller, key: Hashable = None) -> None:
        self.caller = caller
        self.key = key  # by which it can be found again; None if it cannot
        self.stopped_as: Outcome | None = None
        self.is_finished = False
        self._working: asyncio.Task[Any] | None = None

    @abstractmethod
    def work(self) -> Awaitable[Outcome]:
        """Do the job. Being cancelled must end whatever it started."""

    @abstractmethod
    def finish(self, outcome: Outcome) -> None:
        """Tell its caller how it ended."""

    async def persist(self, outcome: Outcome) -> None:  # noqa: B027  # most jobs store nothing
        """Store whatever must be stored before its caller is told. Nothing interrupts this."""

    def stop(self, outcome: Outcome) -> None:
        """End the work with this outcome. Work that stops itself must also raise CancelledError."""
        if self.stopped_as is None:
            self.stopped_as = outcome
            if self._working and self._working is not asyncio.current_task():
                self._working.cancel(outcome)

    def recheck_access(self, trust: Trust) -> None:
        """Reload the caller's role. Stop if it is no longer let in, is no longer an admin, or has a new named role."""
        earlier, caller = self.caller, trust.readmit(self.caller)
        if caller is None:
            self.stop(access_ended(earlier, trust))
            return
        self.caller = caller
        if caller.role != earlier.role and (caller.has_named_role or earlier.role == "admin"):
            self.stop(
                Outcome("auth", f"the call was ended, because your role is now {caller.role}", ended_by="revoked")
            )

    async def run(self) -> Outcome:
        """`work`, with every way out turned into an outcome."""
        self._working = asyncio.current_task()
        try:
            return self.stopped_as or await self.work()
        except asyncio.CancelledError:
            return self.stopped_as or CANCELLED
        except CallError as error:
            return Outcome(error.kind, str(error))
        except UserError as error:
            return Outcome("failed", str(error))
        except Exception as error:
            _log.exception("a job failed inside the host")
            return Outcome("failed", f"the host failed ({type(error).__name__}); its log says why")
        finally:
            self._working = None


def access_ended(caller: Caller, trust: Trust) -> Outcome:
    """The outcome of work whose caller is no longer let in."""
    has_expired = trust.refusal_code(caller.address) == "ACCESS_EXPIRED"
    return Outcome("auth", trust.refusal(caller.address), ended_by="expired" if has_expired else "revoked")


class JobTable:
    """The jobs that run on a host, and the last few that finished and can be found by a key."""

    def __init__(self) -> None:
        self.running: dict[Job, asyncio.Task[None]] = {}
        self.is_stopping = False
        self._by_key: dict[Hashable, Job] = {}
        self._finished: OrderedDict[Hashable, Job] = OrderedDict()

    def start(self, job: Job) -> None:
        if self.is_stopping:
            job.stop(Outcome("transport", "the host is stopping, so nothing was started"))
        if job.key is not None:
            self._by_key[job.key] = job
            self._finished.pop(job.key, None)
        self.running[job] = asyncio.create_task(self._run(job))

    def find(self, key: Hashable) -> Job | None:
        return self._by_key.get(key) or self._finished.get(key)

    def recheck_access(self, trust: Trust) -> None:
        """Stop the jobs of callers who have lost their access."""
        for job in list(self.running):
            job.recheck_access(trust)

    async def drain(self, grace: float, hurry: asyncio.Event) -> None:
        """Start nothing more, wait up to `grace` seconds or until `hurry` is set, and then stop what still runs."""
        self.is_stopping = True
        stopped = Outcome("transport", "the host stopped, and ended it before it finished", ended_by="host_stopped")
        for job in self.running:
            if not job.gets_grace:
                job.stop(stopped)
        if tasks := list(self.running.values()):
            waits = [asyncio.create_task(asyncio.wait(tasks)), asyncio.create_task(hurry.wait())]
            await asyncio.wait(waits, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
            # Named jobs are stopped before plain calls, so that the calls attached to them can still report their end.
            if keyed := {job: task for job, task in self.running.items() if job.key is not None}:
                for job in keyed:
                    job.stop(stopped)
                await asyncio.wait(keyed.values(), timeout=_STOP_SECONDS)
                await asyncio.wait(tasks, timeout=_REPORT_SECONDS)
            for job in self.running:
                job.stop(stopped)
            await asyncio.wait(tasks, timeout=_STOP_SECONDS)

    async def _run(self, job: Job) -> None:
        outcome = await job.run()
        await job.persist(outcome)
        job.is_finished = True
        del self.running[job]
        if self._by_key.get(job.key) is job:  # unless a new job has taken its key meanwhile
            self._finished[job.key] = self._by_key.pop(job.key)
            if len(self._finished) > _KEPT_FINISHED:
                self._finished.popitem(last=False)
        job.finish(outcome)
