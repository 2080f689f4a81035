"""Check a whole line before any of it runs, in every folder that `cd` could have left it in."""

import os

from connectonion.gate import refusals
from connectonion.gate.judge import Allowed, CommandChecker
from connectonion.gate.verdict import Refusal
from connectonion.shell.builtins import change_dir
from connectonion.shell.expand import Budget
from connectonion.shell.tree import Command, Line, Step, TooBig

_MOST_FOLDERS = 16
_COMMAND_COST = 50
_State = tuple[str, bool]  # a working folder, and whether the last step succeeded


class Walk:
    def __init__(self, judge: CommandChecker) -> None:
        self._judge = judge
        self._budget = Budget()
        self._entries: dict[str, None] = {}
        self._refused: list[Refusal] = []
        self._files_may_change = False

    def line(self, line: Line, cwd: str) -> str | Refusal:
        """The entries that matched. Raises TooBig."""
        states = [(cwd, True)]
        for step in line.steps or [Step(";", (Command(()),))]:
            states = self._step(step, states)
        if not self._refused:
            return ", ".join(self._entries)
        blocked = [refusal for refusal in self._refused if refusal.kind == "blocked"]
        final = [refusal for refusal in self._refused if refusal.kind != "blocked"]
        return final[0] if final and all(refusal.approvable for refusal in blocked) else refusals.combined(blocked)

    def _step(self, step: Step, states: list[_State]) -> list[_State]:
        running = [state for state in states if step.condition in (";", "&&" if state[1] else "||")]
        after = [state for state in states if state not in running]
        # A step that cannot be reached must match all the same.
        folders = dict.fromkeys(cwd for cwd, _ in running or states)
        if len(folders) > _MOST_FOLDERS:
            raise TooBig(f"the line could be in more than {_MOST_FOLDERS} folders by then. Split it into several calls")
        for cwd in folders:
            verdicts = [self._command(command, cwd) for command in step.pipeline]
            if not running:
                continue
            if len(verdicts) == 1 and verdicts[0] and verdicts[0].argv[:1] == ("cd",):
                after += self._after_cd(verdicts[0].argv[1:], cwd)
            else:
                after += (cwd, True), (cwd, False)
        return list(dict.fromkeys(after))

    def _command(self, command: Command, cwd: str) -> Allowed | None:
        self._budget.spend(_COMMAND_COST)
        verdict = self._judge.command(command, cwd, self._budget)
        if isinstance(verdict, Refusal):
            self._refused.append(verdict)
            return None
        self._entries.update(dict.fromkeys(verdict.entries))
        self._files_may_change |= verdict.owners
        return verdict

    def _after_cd(self, args: tuple[str, ...], cwd: str) -> list[_State]:
        self._budget.spend(sum(5 * word.count("/") for word in args))
        try:
            return [(change_dir(args, cwd, self._judge.policy.environment.home), True)]
        except OSError as error:
            if isinstance(error, FileNotFoundError) and self._files_may_change:  # as in `mkdir x && cd x`
                return [(cwd, False), (os.path.normpath(os.path.join(cwd, error.filename)), True)]
            return [(cwd, False)]
