"""What the gate hands the runner. The runner takes nothing else, so no caller can forget the check."""

from collections.abc import Sequence
from dataclasses import dataclass

from connectonion.core.calls import Call
from connectonion.gate import refusals
from connectonion.gate.judge import CommandChecker
from connectonion.gate.scope import Scope
from connectonion.gate.secrets import Secrets
from connectonion.gate.verdict import Confinement, Launch, Redirect, Refusal
from connectonion.shell.expand import Budget
from connectonion.shell.tree import Command, Line, TooBig

__all__ = ["Confinement", "Launch", "LinePermit", "Permit", "Redirect", "Refusal", "ToolPermit"]


@dataclass(frozen=True, slots=True)
class ToolPermit:
    call: Call
    entry: str  # the pattern that matched, for the audit log
    secrets: Secrets
    scope: Scope


@dataclass(frozen=True, slots=True)
class LinePermit:
    call: Call
    entry: str  # the patterns that matched, joined
    line: Line
    cwd: str
    secrets: Secrets
    judge: CommandChecker
    real_shell: bool = False
    sandboxed_shell: bool = False

    def launch(self, command: Command, cwd: str) -> Launch | Refusal:
        """Expand and check again, since earlier commands may have changed files or failed to `cd`."""
        environment = self.judge.policy.environment
        if self.real_shell:
            argv = ("bash", "-c", self.call.args["command"])
            program = environment.find_program("bash", cwd)
            scope = self.judge.policy.scope(self.call.caller)
            if self.sandboxed_shell:
                return Launch(argv, "program", program, environment.minimal, "sandbox", scope.for_sandbox(), ())
            return Launch(argv, "program", program, environment.for_owner, "none", scope, ())
        try:
            verdict = self.judge.command(command, cwd, Budget())
        except TooBig as limit:
            return refusals.over_limit(str(limit))
        return verdict if isinstance(verdict, Refusal) else self.judge.launch(verdict, cwd)

    def check_own(self, argv: Sequence[str]) -> Refusal | None:
        """One `co ...` command, such as a browser step read from stdin."""
        return self.judge.late_step(tuple(argv))


Permit = ToolPermit | LinePermit
