"""`co status`, `co browser`, `co draft` and `co sandbox` for a remote caller. Only the host knows who is calling."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from connectonion.agent import Agent
from connectonion.audit.writer import AuditLog
from connectonion.core.about import VERSION, overview, render_status
from connectonion.core.command import CommandResult, error_result
from connectonion.core.errors import BLOCKED, USAGE
from connectonion.gate.permit import Launch, LinePermit
from connectonion.runner.line import ReadStdin
from connectonion.server.state import HostState

if TYPE_CHECKING:
    from connectonion.browser.remote import DoTask, RunStep

_REASON = "a step of `co browser do`"


class OwnCli:
    """Runs a `co ...` command of a caller's line."""

    def __init__(self, status: Callable[[], Mapping[str, object]], host: Callable[[], HostState], agent: Agent) -> None:
        self._status, self._host, self._agent = status, host, agent

    async def __call__(self, launch: Launch, permit: LinePermit, cwd: str, read_stdin: ReadStdin) -> CommandResult:
        match args := launch.argv[1:]:
            case ["browser", *_]:
                return await self._browser(launch, permit, cwd, read_stdin)
            case ["draft", *words]:
                host = self._host()
                return await host.dispatcher.drafts.command(permit.call.caller, permit.scope, host.settings, words)
            case ["sandbox", "restart"]:
                views = self._host().dispatcher.spawners.views
                views.end_sandbox(permit.call.caller.sandbox_owner.address, "`co sandbox restart` was run")
                return CommandResult(stdout=b"Ended the sandbox's processes and emptied its /tmp.\n")
            case ["sandbox", *_]:
                return error_result(USAGE, "usage", "co sandbox restart")
            case ["status"] | ["status", "--json"]:
                return CommandResult(stdout=render_status(self._status(), as_json=len(args) > 1).encode())
            case ["status", *_]:
                return error_result(USAGE, "usage", "co status [--json]")
            case ["--version" | "-V", *_]:
                return CommandResult(stdout=VERSION.encode())
        return CommandResult(stdout=overview().encode())

    async def _browser(self, launch: Launch, permit: LinePermit, cwd: str, read_stdin: ReadStdin) -> CommandResult:
        from connectonion.agent.browser_task import configured_runner
        from connectonion.browser.remote import run_remote

        host = self._host()
        steps, do_task = TaskSteps(permit, host.dispatcher.audit), configured_runner(self._agent, host.settings)
        return await run_remote(
            launch.argv[2:],
            checked=launch.browser,
            caller=host.dispatcher.last_policy.browser_caller(permit.call.caller),
            cwd=cwd,
            read_stdin=read_stdin,
            authorize=steps.authorize,
            do_task=do_task and steps.logged(do_task),
        )


class TaskSteps:
    """Checks each step that a model takes inside `co browser do`, and logs it as a call of the task's caller."""

    def __init__(self, permit: LinePermit, audit: AuditLog) -> None:
        self._permit, self._audit = permit, audit
        self._allowed: list[str] | None = None  # ids of the running step's decisions; None between steps

    def authorize(self, argv: Sequence[str]) -> str | None:
        """The refusal, if any. Outside a step the line's own record covers it. Raises if it cannot be logged."""
        if refusal := self._permit.check_own(argv):
            return refusal.message
        if self._allowed is not None:
            self._allowed.append(self._decision(argv, allowed=True, reason=_REASON))
        return None

    def logged(self, do_task: "DoTask") -> "DoTask":
        return lambda task, run_step: do_task(task, partial(self._step, run_step))

    async def _step(self, run_step: "RunStep", words: Sequence[str]) -> CommandResult:
        allowed = self._allowed = []
        started, reply = time.monotonic(), None
        try:
            reply = await run_step(words)
        finally:
            self._allowed, code = None, reply.code if reply else None
            kind = None if code == 0 else "blocked" if code == BLOCKED else "failed"
            duration = round((time.monotonic() - started) * 1000)
            for decision in allowed:
                self._audit.outcome(decision, exit_code=code, error_kind=kind, duration_ms=duration)
        if reply.code == BLOCKED or not allowed:
            said = reply.stderr.decode(errors="replace").strip()
            self._decision(["co", "browser", *words], allowed=False, reason=said)
        return reply

    def _decision(self, argv: Sequence[str], *, allowed: bool, reason: str) -> str:
        call = replace(self._permit.call, args={"command": shlex.join(argv)}, via="input")
        return self._audit.decision(call, allowed=allowed, reason=reason)
