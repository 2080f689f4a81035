"""One guarded program: its options, its operands and its examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from connectonion.gate.guards.base import Guarded, Request
from connectonion.gate.guards.options import Arguments, Syntax

# Checks what a table cannot say. Returns the words to run after the program's name, or None to leave them be.
Rule = Callable[[Request, Arguments], Sequence[str] | None]


@dataclass(frozen=True)
class Program:
    syntax: Syntax | None = None  # None: the rule reads the words itself
    rule: Rule | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    sandboxed: bool = True
    allows: Sequence[str] = ()  # the tests run these in the fixture project, beside the bare program
    refuses: Sequence[str] = ()

    def guard(self, request: Request, name_length: int) -> Guarded:
        """`name_length` is the number of words in the name: 2 for `git log`."""
        name, words = request.argv[:name_length], request.argv[name_length:]
        arguments = self.syntax.read(words) if self.syntax else Arguments(operands=list(words))
        self.check_files(request, arguments.files())
        rewritten = self.rule(request, arguments) if self.rule else None
        return Guarded(request.argv if rewritten is None else (*name, *rewritten), self.env, self.sandboxed)

    def check_files(self, request: Request, names: Sequence[str]) -> None:
        """Those that its options name."""
        request.reads(*names)


def reads_operands(request: Request, arguments: Arguments) -> None:
    request.reads(*arguments.operands)
