"""The kinds of call. Each has a check, which gives a permit or a refusal, and a run, which takes only that permit."""

import asyncio
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from connectonion import __version__
from connectonion.access.secrets import SecretError
from connectonion.browser_grammar.callers import remote_caller
from connectonion.core import calls
from connectonion.core.calls import Call, Caller, Defer, at_once
from connectonion.core.errors import BLOCKED, CallError, UserError
from connectonion.core.output import Input, Output, write_paced
from connectonion.core.result import BLOCKED_PREFIX, IMAGE_URL, SHELL_TOOL, Outcome
from connectonion.dispatch.bounds import bounds_for
from connectonion.dispatch.gate_executor import GateExecutor
from connectonion.dispatch.running_lines import RunningLines
from connectonion.gate.check import check_line, check_tool
from connectonion.gate.listing import describe_access
from connectonion.gate.permit import LinePermit, Refusal, ToolPermit
from connectonion.gate.policy import Policy
from connectonion.gate.rules import WRITING_TOOLS
from connectonion.protocol.frames import IMAGE, STDERR, STDOUT
from connectonion.runner.line import LineRun, RunOwnCli
from connectonion.runner.processes import CutShort, Leftovers
from connectonion.runner.spawners import Spawners
from connectonion.runner.terminal import Terminal
from connectonion.tools.builtin import BUILT_IN
from connectonion.tools.results import ImageUrl, Note
from connectonion.tools.running import ToolRun
from connectonion.tools.tool import Tool
from connectonion.view.pool import Views
from connectonion.view.slow import off_loop_if_slow

_IMAGE_URL = re.compile(IMAGE_URL.encode())
_NO_TERMINAL = Refusal(
    f"{BLOCKED_PREFIX} It may run, but not under a terminal, which can turn a pager or an editor into a shell.\n"
    "Leave out -t, or have the owner give each command in it an entry with: co allow --tty (or --sandbox)"
)


class Permit(Protocol):
    """What a kind's check hands to its run."""

    @property
    def entry(self) -> str:
        """What allowed the call, for the audit log."""


class PlainPermit(NamedTuple):
    """The permit of a kind whose run needs nothing from its check."""

    entry: str


P = TypeVar("P", bound=Permit)


class AsJob(Protocol):
    """What a named job hears of its own call."""

    async def accept(self, permit: object) -> None:
        """The call is allowed, and runs once this returns. Raises CallError to stop it."""

    def keep_leftovers(self, leftovers: Leftovers) -> None: ...


@dataclass(slots=True)
class Execution:
    """One call on its way through the dispatcher: its streams, and how far it has got."""

    call: Call
    output: Output
    stdin: Input | None
    policy: Policy  # as it stood at the latest check
    terminal: Terminal | None = None
    as_job: AsJob | None = None
    defer: Defer = at_once
    has_slot: bool = False
    audit_id: str | None = None
    started: float | None = None  # None until something runs
    thread: asyncio.Future[Any] | None = None  # a blocking tool's, which may outlive the call


class Kind(ABC, Generic[P]):
    """One sort of call. `Dispatcher.execute` adds what they all share: limits, deadline, approval and audit log."""

    is_counted = True  # it takes one of its caller's slots, and is in the audit log
    is_forward = False  # it runs nothing: it has a limit of its own, no slot, no `call_seconds` and no draft
    needs_policy = True  # it is refused while host.yaml is broken

    @abstractmethod
    async def check(self, execution: Execution, *, approved: bool) -> P | Refusal:
        """`approved` is true on a second check, after a human said yes to the first one's refusal."""

    @abstractmethod
    async def run(self, permit: P, execution: Execution) -> Outcome:
        """Do the work, and set `execution.started` when it begins. Being cancelled must end whatever it started."""


class LineKind(Kind[LinePermit]):
    """A command line."""

    def __init__(self, spawners: Spawners, own_cli: RunOwnCli, checks: GateExecutor) -> None:
        self._spawners, self._own_cli, self._checks = spawners, own_cli, checks
        self.running = RunningLines(checks)

    async def check(self, execution: Execution, *, approved: bool) -> LinePermit | Refusal:
        call = execution.call
        verdict = await self._checks.run(call, partial(check_line, call, execution.policy, approved=approved))
        if not isinstance(verdict, Refusal) and any(launch.confinement == "sandbox" for launch in verdict.launches):
            # Build it now, so that if that fails none of the line runs, and no job's name is spent.
            await self._spawners.views.sandbox(call.caller, verdict.scope, execution.policy.settings)
        return verdict

    async def run(self, permit: LinePermit, execution: Execution) -> Outcome:
        execution.started = time.monotonic()
        settings, output = execution.policy.settings, execution.output
        line = LineRun(permit, settings, self._spawners, self._own_cli, self._checks.run, output, execution.terminal)
        self.running.lines[line] = permit, execution.policy
        try:
            code = await line.run(execution.stdin, execution.as_job.keep_leftovers if execution.as_job else None)
        except CutShort as cut:
            return Outcome(cut.kind, str(cut), ended_by=cut.ended_by)
        finally:
            del self.running.lines[line]
            execution.defer(line.close)
        if not code:
            return Outcome(exit_code=0)
        if code == BLOCKED and line.refusal:
            return _refused(line.refusal, code)
        said = line.stderr_tail.decode(errors="replace").strip()
        return Outcome("failed", f"exit code {code}: {said}" if said else f"exit code {code}", code)


class TerminalKind(LineKind):
    """A command line under a pseudo-terminal, which only some entries permit."""

    async def check(self, execution: Execution, *, approved: bool) -> LinePermit | Refusal:
        if execution.call.tool != SHELL_TOOL:
            return Refusal("only a command line can run under a terminal", "failed")
        verdict = await super().check(execution, approved=approved)
        return verdict if isinstance(verdict, Refusal) or verdict.allows_terminal else _NO_TERMINAL


class ToolKind(Kind[ToolPermit]):
    """A Python tool: a built-in one, or the owner's own."""

    def __init__(self, own_tools: Mapping[str, Tool], views: Views) -> None:
        self.tools, self._views = {**BUILT_IN, **own_tools}, views

    def listing(self, caller: Caller, policy: Policy) -> list[dict[str, Any]]:
        permitted = (tool for name, tool in self.tools.items() if policy.permits_tool(name, caller))
        return [{**tool.listing(), "built_in": tool.is_built_in} for tool in permitted]

    async def check(self, execution: Execution, *, approved: bool) -> ToolPermit | Refusal:
        call = execution.call
        verdict = await off_loop_if_slow(partial(check_tool, call, execution.policy, approved=approved))
        if isinstance(verdict, Refusal) and call.tool not in self.tools:
            hint = f"\nThis host has no tool named {call.tool[:80]!r}; `co tools` lists them."
            return replace(verdict, message=verdict.message + hint, approvable=False)
        return verdict

    async def run(self, permit: ToolPermit, execution: Execution) -> Outcome:
        call = permit.call
        tool = self.tools.get(call.tool)
        if tool is None:
            available = [listed["name"] for listed in self.listing(call.caller, execution.policy)]
            return Outcome("failed", f"unknown tool {call.tool!r} (available: {available})")

        async def write(data: bytes) -> None:
            # A file's text is never taken for an image; what the owner's own tool returns may be one.
            is_image = isinstance(data, ImageUrl) if tool.is_built_in else _IMAGE_URL.search(data)
            await write_paced(
                execution.output, STDERR if isinstance(data, Note) else IMAGE if is_image else STDOUT, data
            )

        run, bounds = ToolRun(tool, write), None
        if tool.takes_files:
            bounds = await bounds_for(self._views, call.caller, execution.policy, writes=call.tool in WRITING_TOOLS)
        browsing = execution.policy.browser_caller(call.caller)
        tokens = calls.current_call.set(call), remote_caller.set(browsing)
        try:
            work = tool.bind(call.args, bounds)
            execution.started = time.monotonic()
            await run.run(work)
        except (CallError, KeyboardInterrupt):
            raise
        except (Exception, SystemExit) as error:
            return _tool_failure(error)
        finally:
            execution.thread = run.thread
            calls.current_call.reset(tokens[0])
            remote_caller.reset(tokens[1])
        return Outcome()


class ListingKind(Kind[PlainPermit]):
    """What this caller may run, as JSON. Every admitted caller may ask."""

    is_counted = False

    def __init__(self, tools: ToolKind, problem: Callable[[], str | None]) -> None:
        self._tools, self._problem = tools, problem

    async def check(self, execution: Execution, *, approved: bool) -> PlainPermit:
        return PlainPermit("listing")

    async def run(self, permit: PlainPermit, execution: Execution) -> Outcome:
        caller, policy = execution.call.caller, execution.policy
        listing = {
            "tools": self._tools.listing(caller, policy),
            **await off_loop_if_slow(partial(describe_access, policy, caller)),
        }
        listing |= {"version": __version__, "machine": os.uname().nodename}
        listing |= {"time": time.time(), "problem": self._problem()}  # for `co doctor`
        if policy.uses_sandbox and (problem := policy.support.problem):
            listing["sandbox_problem"] = problem
        await write_paced(execution.output, STDOUT, json.dumps(listing).encode())
        return Outcome()


def _refused(reason: str, exit_code: int | None = None) -> Outcome:
    """The outcome of a call that was stopped as it ran, such as by a page that redirects off limits."""
    return Outcome("blocked", f"{BLOCKED_PREFIX} {reason.replace(f'{BLOCKED_PREFIX} ', '')}", exit_code)


def _tool_failure(error: BaseException) -> Outcome:
    if isinstance(error, SecretError) or (isinstance(error, UserError) and error.exit_code == BLOCKED):
        return _refused(str(error))
    return Outcome("failed", str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
