"""The steps that a model takes inside `co browser do`, each in the audit log as a call of the task's caller."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from connectonion.audit import AuditLog
from connectonion.browser.protocol import Reply
from connectonion.browser.remote import DoTask, RunStep
from connectonion.core.errors import BLOCKED
from connectonion.gate.permit import LinePermit

_REASON = "a step of `co browser do`"


class TaskSteps:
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

    def logged(self, do_task: DoTask) -> DoTask:
        return lambda task, run_step: do_task(task, partial(self._step, run_step))

    async def _step(self, run_step: RunStep, words: Sequence[str]) -> Reply:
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
