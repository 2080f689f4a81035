"""`Dispatcher.execute`, which every tool call passes, whether a caller or the host's LLM starts it."""

import asyncio
import inspect
import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from connectonion.audit import AuditLog
from connectonion.core import calls
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import BLOCKED, CallError, UserError
from connectonion.core.output import Input, Outcome, Output, write_paced
from connectonion.core.result import BLOCKED_PREFIX, IMAGE_URL
from connectonion.dispatch.checks import Checks
from connectonion.dispatch.slots import Slots
from connectonion.gate.check import check
from connectonion.gate.permit import LinePermit, Permit, Refusal, ToolPermit
from connectonion.gate.policy import Gate, Policy
from connectonion.gate.secrets import SecretError
from connectonion.protocol.frames import IMAGE, STDOUT, too_large
from connectonion.runner.builtins import OwnCli
from connectonion.runner.line import LineRun
from connectonion.runner.spawners import Spawners
from connectonion.tools import builtin
from connectonion.tools.files import FileTools
from connectonion.tools.registry import Tool, collect, render
from connectonion.tools.threads import Job, Threads

# Asks a human about a call that is not listed. Returns who approved it, or None; may raise CallError to say why not.
Approve = Callable[[Call, Refusal], Awaitable[str | None]]

_IMAGE_URL = re.compile(IMAGE_URL.encode())


@dataclass(slots=True)
class _Progress:
    """How far a call got, which decides what must be undone and logged on the way out."""

    has_slot: bool = False
    audit_id: str | None = None
    started: float | None = None
    job: Job | None = None


class Dispatcher:
    """Use as an async context manager: it owns the spawners."""

    def __init__(
        self, project: str, gate: Gate, tools: Mapping[str, Tool], own_cli: OwnCli, *, scratch: str = "tmp"
    ) -> None:
        self.gate = gate
        self.audit = AuditLog(project)
        self.spawners = Spawners(os.path.join(project, ".co", scratch))
        self._own_cli = own_cli
        self._own_tools = {name: tool for name, tool in tools.items() if name != "bash"}
        self._tools: dict[str, Tool] = {}
        self._slots = Slots()
        self._checks = Checks()
        self._threads = Threads()
        self._policy = self._adopt(gate.policy())

    async def __aenter__(self) -> "Dispatcher":
        await self.spawners.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.spawners.close()
        self.audit.close()
        self._checks.close()

    @property
    def tools(self) -> Mapping[str, Tool]:
        """Every tool that the host has, permitted or not."""
        return self._tools

    @property
    def last_policy(self) -> Policy:
        """For settings that must have a value while host.yaml is broken. Never for a decision."""
        return self._policy

    def refresh(self) -> Policy:
        """`last_policy`, after a look at the files."""
        with suppress(CallError):
            self.policy()
        return self._policy

    def policy(self) -> Policy:
        try:
            policy = self.gate.policy()
        except UserError as error:
            raise CallError("blocked", f"{BLOCKED_PREFIX} Nothing runs until the owner mends this: {error}") from None
        if policy is not self._policy:
            self._policy = self._adopt(policy)
        return policy

    def listing(self, caller: Caller) -> dict[str, Any]:
        """What this caller may run."""
        policy = self.policy()
        tools = [tool.listing() for name, tool in self._tools.items() if policy.permits_tool(name, caller)]
        return {"tools": tools, "patterns": policy.patterns(caller)}

    async def execute(
        self,
        call: Call,
        output: Output,
        *,
        stdin: Input | None = None,
        timeout: float | None = None,
        approve: Approve | None = None,
        request_bytes: int = 0,
    ) -> Outcome:
        """Every failure is an outcome. Cancelling it ends the call's processes first."""
        progress = _Progress()
        outcome = Outcome("failed", "cancelled")
        try:
            policy = self.policy()
            limits = policy.settings.limits
            if request_bytes > limits.request_bytes:
                raise CallError("limit", too_large(request_bytes, limits.request_bytes))
            async with asyncio.timeout(seconds := timeout or limits.call_seconds):
                waited = await self._slots.take(call.caller.address, limits, request_bytes)
                progress.has_slot = True
                permit, approver = await self._decide(call, self.policy() if waited else policy, approve)
                outcome = await self._run(permit, approver, output, stdin, progress)
        except TimeoutError:
            outcome = Outcome("timeout", _timeout_message(seconds, timeout is None, progress))
        except CallError as error:
            outcome = Outcome(error.kind, str(error))
        except OSError as error:
            outcome = Outcome("failed", f"the host could not run it: {error}")
        finally:
            outcome = self._finish(call, outcome, progress)
        return outcome

    async def _run(
        self, permit: Permit, approver: str | None, output: Output, stdin: Input | None, progress: _Progress
    ) -> Outcome:
        try:
            reason = approver and f"approved by {approver}"
            progress.audit_id = self.audit.decision(permit.call, allowed=True, entry=permit.entry, reason=reason)
        except UserError as error:
            raise CallError("blocked", f"{BLOCKED_PREFIX} Nothing runs unlogged: {error}") from None
        if isinstance(permit, ToolPermit):
            return await self._run_tool(permit, output, progress)
        return await self._run_line(permit, output, stdin, progress)

    async def _decide(self, call: Call, policy: Policy, approve: Approve | None) -> tuple[Permit, str | None]:
        verdict, approver = await self._checks.run(call, partial(check, call, policy)), None
        if isinstance(verdict, Refusal) and not (call.tool == "bash" or call.tool in self._tools):
            hint = f"\nThis host has no tool named {call.tool[:80]!r}; `co tools` lists them."
            raise CallError(verdict.kind, verdict.message + hint)
        if isinstance(verdict, Refusal) and verdict.approvable and approve:
            approver = await approve(call, verdict)
            if approver:
                verdict = await self._checks.run(call, partial(check, call, self.policy(), approved=True))
        if isinstance(verdict, Refusal):
            raise CallError(verdict.kind, verdict.message)
        return verdict, approver

    async def _run_line(self, permit: LinePermit, output: Output, stdin: Input | None, progress: _Progress) -> Outcome:
        progress.started = time.monotonic()
        line = LineRun(permit, self._policy.settings, self.spawners, self._own_cli, self._checks.run, output)
        code = await line.run(stdin)
        if not code:
            return Outcome(exit_code=0)
        if code == BLOCKED and line.refusal:
            return _refused(line.refusal, code)
        said = line.stderr_tail.decode(errors="replace").strip()
        return Outcome("failed", f"exit code {code}: {said}" if said else f"exit code {code}", code)

    async def _run_tool(self, permit: ToolPermit, output: Output, progress: _Progress) -> Outcome:
        call = permit.call
        tool = self._tools.get(call.tool)
        if tool is None:
            available = [listed["name"] for listed in self.listing(call.caller)["tools"]]
            return Outcome("failed", f"unknown tool {call.tool!r} (available: {available})")
        if problem := tool.problem_with(call.args):
            return Outcome("failed", problem)
        progress.started = time.monotonic()
        tokens = calls.current_call.set(call), calls.browser_sites.set(self._policy.settings.browser_sites)
        try:
            data = render(await self._invoke(tool, call.args, progress))
        except (CallError, KeyboardInterrupt):
            raise
        except (Exception, SystemExit) as error:
            return _tool_failure(error)
        finally:
            calls.current_call.reset(tokens[0])
            calls.browser_sites.reset(tokens[1])
        # What a file holds is never taken for an image; what the owner's own tool returns may be one.
        is_image = call.tool in self._own_tools and _IMAGE_URL.search(data)
        await write_paced(output, IMAGE if is_image else STDOUT, data)
        return Outcome()

    async def _invoke(self, tool: Tool, args: Mapping[str, object], progress: _Progress) -> object:
        if tool.is_async:
            return await tool(args)
        progress.job = self._threads.start(tool, args)
        value, error = await progress.job.ended
        if error:
            plain = isinstance(error, Exception | SystemExit) and not isinstance(error, StopIteration)
            raise error if plain else RuntimeError(repr(error))
        return await value if inspect.isawaitable(value) else value

    def _finish(self, call: Call, outcome: Outcome, progress: _Progress) -> Outcome:
        if progress.started is not None:
            outcome = outcome._replace(duration_ms=round((time.monotonic() - progress.started) * 1000))
        if progress.job and progress.job.is_running:  # a thread cannot be stopped, so it keeps its slot
            progress.job.on_late_return = partial(self._slots.give_back, call.caller.address)
        elif progress.has_slot:
            self._slots.give_back(call.caller.address)
        if progress.audit_id is not None:
            kind, _, code, duration = outcome
            self.audit.outcome(progress.audit_id, exit_code=code, error_kind=kind, duration_ms=duration or 0)
        else:
            with suppress(UserError):  # refused either way
                self.audit.decision(call, allowed=False, reason=outcome.error)
        return outcome

    def _adopt(self, policy: Policy) -> Policy:
        """The file tools hold the secret rules, which an edit may have changed."""
        self._tools = collect([builtin.bash, builtin.ask_user, FileTools(policy.secrets)]) | self._own_tools
        return policy


def _refused(reason: str, exit_code: int | None = None) -> Outcome:
    """For what was stopped as it ran, such as a page that redirects off limits."""
    return Outcome("blocked", f"{BLOCKED_PREFIX} {reason.replace(f'{BLOCKED_PREFIX} ', '')}", exit_code)


def _tool_failure(error: BaseException) -> Outcome:
    if isinstance(error, SecretError) or (isinstance(error, UserError) and error.exit_code == BLOCKED):
        return _refused(str(error))
    return Outcome("failed", str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")


def _timeout_message(seconds: float, by_limit: bool, progress: _Progress) -> str:
    message = f"exec timed out after {seconds:g}s" + (" (the host's call_seconds limit)" if by_limit else "")
    if progress.started is None:
        return f"{message}, before it started"
    if progress.job and progress.job.is_running:
        return f"{message}. A blocking Python tool cannot be stopped, so it may still be running"
    return message
