"""`Dispatcher.execute`, which every call passes, whether a caller or the host's LLM starts it."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from connectonion.audit.network import NetworkLog
from connectonion.audit.writer import AuditLog, LogLimit
from connectonion.core.calls import Call, Caller, Defer, at_once
from connectonion.core.errors import CallError, UserError
from connectonion.core.output import Input, Output
from connectonion.core.result import CANCELLED, SHELL_TOOL, Outcome
from connectonion.dispatch.files import CopyKind
from connectonion.dispatch.gate_executor import GateExecutor
from connectonion.dispatch.kinds import AsJob, Execution, Kind, LineKind, ListingKind, TerminalKind, ToolKind
from connectonion.dispatch.limits import CallLimiter
from connectonion.dispatch.sftp import Services, SftpKind
from connectonion.drafts import kept
from connectonion.gate.live import Gate
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.protocol.files import COPY
from connectonion.protocol.frames import too_large
from connectonion.protocol.messages import LISTING, TERMINAL
from connectonion.protocol.sftp import SFTP
from connectonion.runner.line import RunOwnCli
from connectonion.runner.spawners import Spawners
from connectonion.runner.terminal import Terminal
from connectonion.tools.tool import Tool

if TYPE_CHECKING:
    from connectonion.drafts.host import Drafts

# Asks a human about a call that is not listed. Returns who approved it, or None; may raise CallError to say why not.
Approve = Callable[[Call, Refusal], Awaitable[str | None]]

BROKEN_SETTINGS = "the host's host.yaml is broken"
_HOST_FAILED = Outcome("failed", "the host failed; its log says why")


class Dispatcher:
    """Takes a call through limits, check, approval, audit log and run. Use it with `async with`: it owns processes."""

    def __init__(
        self, project: str, gate: Gate, tools: Mapping[str, Tool], own_cli: RunOwnCli, *, scratch: str = "tmp"
    ) -> None:
        self.gate = gate
        self.audit = AuditLog(project)
        self._scratch = os.path.join(project, ".co", scratch)
        self._project = project
        self.network_log = NetworkLog(self.audit)
        self.spawners = Spawners(
            self._scratch, self.network_log, lambda *whose: self.drafts.ready(*whose), partial(kept.home, project)
        )
        self._limiter = CallLimiter()
        self._checks = GateExecutor()
        self._tool_kind = ToolKind(tools, self.spawners.views)
        self.kinds: dict[str, Kind[Any]] = {
            "line": LineKind(self.spawners, own_cli, self._checks),
            TERMINAL: TerminalKind(self.spawners, own_cli, self._checks),
            "tool": self._tool_kind,
            LISTING: ListingKind(self._tool_kind, self.problem),
            COPY: CopyKind(self.spawners.views),
            SFTP: SftpKind(Services(self.spawners.views, self.audit, self.policy, self.execute)),
        }
        self.results: Counter[str] = Counter()  # of the calls that have ended, for `/metrics`
        self.run_ms = 0
        self._policy = gate.policy()
        self.audit.settings = self._policy.settings

    async def __aenter__(self) -> "Dispatcher":
        await self.spawners.start(self._policy)
        with suppress(OSError):  # now, since a disk that has filled by the first command takes no new folder
            os.mkdir(self._scratch, 0o700)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.spawners.close()
        if "drafts" in vars(self):
            self.drafts.close()
        self.audit.close()
        self._checks.close()

    @cached_property
    def drafts(self) -> "Drafts":
        """Loaded on first use, which spares a megabyte on a host whose callers have no drafts."""
        from connectonion.drafts.host import Drafts

        return Drafts(self._project)

    @property
    def tools(self) -> Mapping[str, Tool]:
        """Every tool that the host has, permitted or not."""
        return self._tool_kind.tools

    @property
    def last_policy(self) -> Policy:
        """The last good policy, for settings that need a value while host.yaml is broken. Never for a decision."""
        return self._policy

    def refresh(self) -> Policy:
        """`last_policy`, after a look at the files."""
        with suppress(CallError):
            self.policy()
        return self._policy

    def policy(self) -> Policy:
        """The policy as the files have it now. Raises CallError while they are broken."""
        try:
            self._policy = self.gate.policy()
        except UserError as error:
            raise CallError(
                "blocked", f"blocked: {BROKEN_SETTINGS}, so nothing runs until it is mended: {error}"
            ) from None
        self.audit.settings = self._policy.settings
        return self._policy

    def problem(self) -> str | None:
        """Why calls are being refused whatever they ask for, in words that are fit for anyone to read."""
        try:
            self.policy()
        except CallError:
            return self.audit.problem() or BROKEN_SETTINGS
        return self.audit.problem() or (None if self.spawners.can_start_commands() else "cannot start commands")

    async def end_withdrawn_lines(self) -> None:
        """For as long as the host runs, end the commands and terminals that an edit no longer allows."""
        kinds = (kind for kind in self.kinds.values() if isinstance(kind, LineKind))
        await asyncio.gather(*(kind.running.watch(self.refresh) for kind in kinds))

    def prepare_for(self, caller: Caller) -> None:
        """Start making the draft of a caller who has just joined, so that its first call need not wait as long."""
        policy = self.refresh()
        if (scope := policy.scope(caller)).draft and policy.support.bubblewrap:
            self.drafts.prepare(caller, scope.for_sandbox(), policy.settings)

    def log_refusal(self, call: Call, reason: str) -> None:
        with suppress(UserError):  # refused either way
            self.audit.decision(call, allowed=False, reason=reason)

    async def execute(
        self,
        call: Call,
        output: Output,
        *,
        stdin: Input | None = None,
        terminal: Terminal | None = None,
        timeout: float | None = None,
        approve: Approve | None = None,
        request_bytes: int = 0,
        as_job: AsJob | None = None,
        defer: Defer = at_once,
    ) -> Outcome:
        """Run a call if its kind's check allows it. Every failure is an outcome. Cancelling ends its processes.

        A named job passes itself as `as_job`. It takes no slot, since `jobs_per_caller` counts it. `defer` is
        given what need not delay the answer: closing the pipes, and logging the outcome.
        """
        kind = self.kinds.get(call.kind or ("line" if call.tool == SHELL_TOOL else "tool"))
        if kind is None:
            return Outcome("failed", f"this host has no calls of the kind {str(call.kind)[:80]!r}. Upgrade it.")
        execution = Execution(call, output, stdin, self._policy, terminal, as_job, defer)
        outcome, deadline = _HOST_FAILED, None
        try:
            limits = self._update_policy(kind, execution).settings.limits
            if request_bytes > limits.request_bytes:
                raise CallError("limit", too_large(request_bytes, limits.request_bytes))
            seconds = timeout or limits.call_seconds
            async with asyncio.timeout(timeout if kind.is_forward else seconds) as deadline:
                if kind.is_counted and not as_job and not kind.is_forward:
                    waited = await self._limiter.take(call.caller.address, limits, request_bytes, stdin)
                    execution.has_slot = True
                    if waited:
                        self._update_policy(kind, execution)
                permit = await self._authorize(kind, execution, approve)
                if as_job:
                    await as_job.accept(permit)
                if not kind.is_forward and execution.policy.scope(call.caller).draft:
                    with self.drafts.working(call.caller.sandbox_owner):
                        outcome = await kind.run(permit, execution)
                else:
                    outcome = await kind.run(permit, execution)
        except CallError as error:
            outcome = Outcome(error.kind, str(error))
        except OSError as error:
            if isinstance(error, TimeoutError) and deadline and deadline.expired():
                outcome = Outcome("timeout", _timeout_message(seconds, timeout is None, execution))
            else:
                outcome = Outcome("failed", f"the host could not run it: {error}")
        except asyncio.CancelledError as cancelled:  # a job that is stopped passes its outcome as the message
            outcome = next((why for why in cancelled.args if isinstance(why, Outcome)), CANCELLED)
            raise
        finally:
            if kind.is_counted:
                outcome = self._finish(execution, outcome)
        return outcome

    def _update_policy(self, kind: Kind[Any], execution: Execution) -> Policy:
        execution.policy = self.policy() if kind.needs_policy else self.refresh()
        return execution.policy

    async def _authorize(self, kind: Kind[Any], execution: Execution, approve: Approve | None) -> object:
        """The call's permit, once it is in the audit log. Raises CallError for a refusal."""
        verdict, approver = await kind.check(execution, approved=False), None
        if isinstance(verdict, Refusal) and verdict.approvable and approve:
            approver = await approve(execution.call, verdict)
            if approver:
                self._update_policy(kind, execution)
                verdict = await kind.check(execution, approved=True)
        if isinstance(verdict, Refusal):
            raise CallError(verdict.kind, verdict.message)
        if kind.is_counted:
            call, reason = execution.call, f"approved by {approver}" if approver else None
            try:
                execution.audit_id = self.audit.decision(call, allowed=True, entry=verdict.entry, reason=reason)
            except LogLimit as error:
                raise CallError("limit", f"limit: {error}") from None
            except UserError as error:
                raise CallError("blocked", f"blocked: {error}") from None
        return verdict

    def _finish(self, execution: Execution, outcome: Outcome) -> Outcome:
        """Give the slot back, and log how the call ended or why it was refused."""
        call, thread = execution.call, execution.thread
        kind, error, code, duration, ended_by = outcome
        if execution.started is not None:
            duration = round((time.monotonic() - execution.started) * 1000)
        self.results[kind or "ok"] += 1
        self.run_ms += duration or 0
        if execution.has_slot and thread and not thread.done():  # a thread cannot be stopped, so it keeps its slot
            thread.add_done_callback(lambda _: self._limiter.give_back(call.caller.address))
        elif execution.has_slot:
            self._limiter.give_back(call.caller.address)
        if execution.audit_id is not None:
            log = partial(self.audit.outcome, execution.audit_id, exit_code=code, error_kind=kind, ended_by=ended_by)
            execution.defer(partial(log, duration_ms=duration or 0))
        else:
            with suppress(UserError):  # it is refused either way
                self.audit.decision(call, allowed=False, reason=error)
        return Outcome(kind, error, code, duration, ended_by)


def _timeout_message(seconds: float, by_limit: bool, execution: Execution) -> str:
    message = f"exec timed out after {seconds:g}s" + (" (the host's call_seconds limit)" if by_limit else "")
    if execution.started is None:
        return f"{message}, before it started"
    if execution.thread and not execution.thread.done():
        return f"{message}. A blocking Python tool cannot be stopped, so it may still be running"
    return message
