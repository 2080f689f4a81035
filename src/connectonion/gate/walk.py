"""Follow a line's steps without running them, to learn in which folders each command could start."""

import os
from collections.abc import Callable

from connectonion.gate import refusals
from connectonion.gate.permit import Launch, Refusal
from connectonion.shell.builtins import change_dir
from connectonion.shell.expand import Budget
from connectonion.shell.tree import Command, Line, Step, TooBig

_MOST_FOLDERS = 16
_COMMAND_COST = 50
_State = tuple[str, bool]  # a working folder, and whether the last step succeeded


class LineWalk:
    """Checks every command of a line, in every folder that an earlier `cd` could have left it in."""

    def __init__(self, check_command: Callable[[Command, str, Budget], Launch | Refusal], home: str) -> None:
        self._check_command, self._home = check_command, home
        self._budget = Budget()
        self._launches: list[Launch] = []
        self._refused: list[Refusal] = []

    def line(self, line: Line, cwd: str) -> tuple[Launch, ...] | Refusal:
        """Each command as it would start, or one refusal for all that are refused. Raises TooBig."""
        steps, states = line.steps or [Step(";", (Command(()),))], [(cwd, True)]
        if len(steps) == 1:  # the usual line, which has no later step that a `cd` could move
            for command in steps[0].pipeline:
                self._command(command, cwd)
        else:
            for step in steps:
                states = self._step(step, states)
        if not self._refused:
            return tuple(self._launches)
        blocked = [refusal for refusal in self._refused if refusal.kind == "blocked"]
        final = [refusal for refusal in self._refused if refusal.kind != "blocked"]
        return final[0] if final and all(refusal.approvable for refusal in blocked) else refusals.combined(blocked)

    def _step(self, step: Step, states: list[_State]) -> list[_State]:
        running = [state for state in states if step.condition in (";", "&&" if state[1] else "||")]
        after = [state for state in states if state not in running]
        # A step that cannot be reached is checked too, so that no unlisted command is ever part of a line that runs.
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

    def _command(self, command: Command, cwd: str) -> Launch | None:
        self._budget.spend(_COMMAND_COST)
        verdict = self._check_command(command, cwd, self._budget)
        if isinstance(verdict, Refusal):
            self._refused.append(verdict)
            return None
        self._launches.append(verdict)
        return verdict

    def _after_cd(self, args: tuple[str, ...], cwd: str) -> list[_State]:
        self._budget.spend(sum(5 * word.count("/") for word in args))
        try:
            return [(change_dir(args, cwd, self._home), True)]
        except OSError as error:
            files_may_change = not all(launch.guarded for launch in self._launches)
            if isinstance(error, FileNotFoundError) and files_may_change:  # as in `mkdir x && cd x`
                return [(cwd, False), (os.path.normpath(os.path.join(cwd, error.filename)), True)]
            return [(cwd, False)]
