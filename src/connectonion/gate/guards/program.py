"""A guarded program: its table of options, its further checks, and the steps that turn a request into what runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from connectonion.core.text import printable
from connectonion.gate.guards.request import Guarded, GuardRequest
from connectonion.gate.guards.syntax import Arguments, Syntax, not_listed

_NAMES_IN_NOTICE = 5


class Incomplete(NamedTuple):
    """A check's answer when the words to run leave files out. The other fields are those of `Guarded`."""

    words: Sequence[str]
    notice: str
    success_code: int = 0
    prefers_stdin: bool = False


def skip_notice(program: str, paths: Iterable[str], what: str = "secret") -> str:
    """The line that tells a caller which paths a program left out. It is empty if there are none."""
    names = sorted(set(paths))
    if not names:
        return ""
    more = f" and {len(names) - _NAMES_IN_NOTICE:,} more" if len(names) > _NAMES_IN_NOTICE else ""
    listed = ", ".join(printable(name) for name in names[:_NAMES_IN_NOTICE])
    return f"co: {program} skipped {len(names):,} {what}{'s' * (len(names) > 1)}: {listed}{more}"


# Checks what a table cannot say. Returns the words to run after the program's name, or None for the usual respelling.
Check = Callable[[GuardRequest, Arguments], Incomplete | Sequence[str] | None]
# When something holds: always or never, when one of these options is given, or when a function says so.
Condition = bool | Sequence[str] | Callable[[Arguments], bool]


def _holds(condition: Condition, arguments: Arguments) -> bool:
    if isinstance(condition, bool):
        return condition
    return condition(arguments) if callable(condition) else arguments.has(*condition)


@dataclass(frozen=True)
class Program:
    """One guarded program: its options, its further checks, and examples that the tests run."""

    syntax: Syntax | None = None  # None: the check reads the words itself
    check: Check | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    bsd: Syntax | None = None  # for BSD's version, where its letters mean something else
    is_test_runner: bool = False
    shows_contents: Condition = True  # any option that takes a FILE counts as showing them too
    needs_full_rights: Condition = False
    for_guest: Callable[[GuardRequest, Arguments, Guarded], Guarded] | None = None  # masks what a guest may not see
    allows: Sequence[str] = ()  # the tests run these in the fixture project, beside the bare program
    refuses: Sequence[str] = ()

    def guard(self, request: GuardRequest, name_length: int) -> Guarded:
        """What to run for a request. `name_length` is the number of words in the name: 2 for `git log`."""
        name, typed = request.argv[:name_length], request.argv[name_length:]
        syntax = self.bsd if self.bsd and request.flavour == "bsd" else self.syntax
        arguments = syntax.read(typed) if syntax else Arguments(typed, operands=list(typed))
        files = arguments.files() if arguments.options else []
        self.check_files(request, files)
        checked = self.check(request, arguments) if self.check else None
        if checked is None:
            checked = syntax.respell(arguments) if syntax else typed
        words, notice, success_code, prefers_stdin = (
            checked if isinstance(checked, Incomplete) else Incomplete(checked, "")
        )
        guarded = Guarded(
            (*name, *words),
            self.env,
            self.is_test_runner,
            bool(files) or _holds(self.shows_contents, arguments),
            notice,
            success_code,
            _holds(self.needs_full_rights, arguments),
            prefers_stdin,
        )
        return self.for_guest(request, arguments, guarded) if self.for_guest and request.scope.is_guest else guarded

    def check_files(self, request: GuardRequest, names: Sequence[str]) -> None:
        """Check the files that its options name."""
        request.reads(*names)


def reads_operands(request: GuardRequest, arguments: Arguments) -> None:
    request.reads(*arguments.operands)


def takes_no_operand(_: GuardRequest, arguments: Arguments) -> None:
    if arguments.operands:
        raise not_listed(arguments.operands[0])
