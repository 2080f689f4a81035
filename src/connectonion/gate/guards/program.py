"""A guarded program, and how its argv is read: as the program will read it, against a table of permitted options.

A table is written like a man page's list of options, with spaces between options and `|` between spellings:

    -r|--reverse          a flag
    -k|--key=POS          takes a value: attached, or the next word
    --color[=WHEN]        takes a value only if it is attached
    --arg=NAME,VALUE      takes the next two words
    --[no-]index          two flags
    -f|--file=FILE        a value called FILE is a file that the program reads

An option is known by its last spelling.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from connectonion.gate.guards.request import Guarded, GuardRequest, Unsafe, unsafe

_SPEC = re.compile(r"(?P<names>.+?)(?:\[=(?P<optional>\w+)\]|=(?P<required>[\w,]+))?")


class Option(NamedTuple):
    """One row of a table. `values` names the words that it takes, and `refusal` says why it is not permitted."""

    name: str
    values: tuple[str, ...] = ()
    optional: bool = False
    refusal: str | None = None


class OptionUse(NamedTuple):
    """One use of an option."""

    option: Option
    spelling: str  # in full, even if it was abbreviated
    values: tuple[str, ...] = ()

    def words(self) -> list[str]:
        """With the value attached, so that the program cannot take it for an option."""
        if len(self.values) != 1:
            return [self.spelling, *self.values]
        if self.spelling.startswith("--"):
            return [f"{self.spelling}={self.values[0]}"]
        return [self.spelling + self.values[0]] if self.values[0] else [self.spelling, ""]


@dataclass
class Arguments:
    """The words after a program's name, sorted into options and operands."""

    options: list[OptionUse] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    separator: int | None = None  # how many operands came before `--`
    in_order: list[OptionUse | str] = field(default_factory=list)  # options, operands and `--`
    incomplete: bool = False  # the last option lacks its value, so the program will only print its usage

    def has(self, *names: str) -> bool:
        return any(given.option.name in names for given in self.options)

    def values(self, *names: str) -> list[str]:
        return [given.values[-1] for given in self.options if given.option.name in names and given.values]

    def files(self) -> list[str]:
        """The values that the table calls FILE."""
        pairs = (pair for given in self.options for pair in zip(given.option.values, given.values, strict=False))
        return [value for kind, value in pairs if kind == "FILE"]

    def words(self, *, without: str = "") -> list[str]:
        """The same arguments, spelt in the one way that cannot be misread."""
        kept = (item for item in self.in_order if isinstance(item, str) or item.option.name != without)
        return [word for item in kept for word in ([item] if isinstance(item, str) else item.words())]


@dataclass(frozen=True)
class Syntax:
    """The options of one program. The defaults are those of GNU `getopt_long`."""

    permitted: str = ""
    refused: Mapping[str, str] = field(default_factory=dict)  # options -> what they would do
    abbreviations: bool = True
    permutes: bool = True  # options may follow operands
    flag_words: str | None = None  # a regex for words that are a flag as they stand, like `head -5c`
    operand_words: str | None = None  # a regex for words that start with a dash, yet are operands
    detached: bool = False  # a letter's value is always the next word, and the bundle goes on: `tree -Lo 1 out`
    harmless: bool = False  # no version has an option that writes, launches or reads, so unknown ones pass

    @cached_property
    def table(self) -> dict[str, Option]:
        table = dict(_parse(self.permitted, None))
        for specs, reason in self.refused.items():
            table.update(_parse(specs, reason))
        return table

    def read(self, words: Sequence[str]) -> Arguments:
        """Raises Unsafe at the first option that is not permitted."""
        arguments = Arguments()
        rest = iter(words)
        for word in rest:
            if word == "--":
                arguments.separator = len(arguments.operands)
                arguments.in_order.append(word)
                break
            if (
                len(word) < 2
                or word[0] != "-"
                or (self.operand_words and re.fullmatch(self.operand_words, word, re.DOTALL))
            ):
                arguments.operands.append(word)
                arguments.in_order.append(word)
                if not self.permutes:
                    break
                continue
            for given in self._read_options(word, rest):
                arguments.options.append(given)
                arguments.in_order.append(given)
                arguments.incomplete = not given.option.optional and len(given.values) < len(given.option.values)
        remaining = list(rest)
        arguments.operands += remaining
        arguments.in_order += remaining
        return arguments

    def _read_options(self, word: str, rest: Iterator[str]) -> Iterator[OptionUse]:
        if self.flag_words and re.fullmatch(self.flag_words, word):
            yield OptionUse(Option(word), word)
        elif word.startswith("--"):
            typed, equals, value = word.partition("=")
            spelling = self._complete(typed)
            option = self._permit(spelling, typed)
            yield OptionUse(option, spelling, (value,) if equals else _take(option, rest))
        else:
            yield from self._read_bundle(word, rest)

    def _read_bundle(self, word: str, rest: Iterator[str]) -> Iterator[OptionUse]:
        for end, letter in enumerate(word[1:], 2):
            spelling = f"-{letter}"
            option = self._permit(spelling, spelling)
            if option.values and end < len(word) and not self.detached:
                yield OptionUse(option, spelling, (word[end:],))
                return
            yield OptionUse(option, spelling, _take(option, rest))

    def _complete(self, typed: str) -> str:
        if typed in self.table or not self.abbreviations:
            return typed
        matches = [spelling for spelling in self.table if spelling.startswith(typed)]
        refused = [spelling for spelling in matches if self.table[spelling].refusal]
        if refused:
            return refused[0]
        if len({self.table[spelling] for spelling in matches}) > 1:
            if self.harmless:
                return typed
            raise unsafe(typed, f"could be any of {', '.join(matches)}; spell it out")
        return matches[0] if matches else typed

    def _permit(self, spelling: str, typed: str) -> Option:
        option = self.table.get(spelling)
        if option is None:
            if self.harmless:
                return Option(spelling)
            raise not_listed(typed)
        if option.refusal:
            raise unsafe(
                typed, option.refusal if typed == spelling else f"is short for {spelling}, which {option.refusal}"
            )
        return option


def not_listed(option: str) -> Unsafe:
    return unsafe(option, "is not among this program's read-only options")


def _take(option: Option, rest: Iterator[str]) -> tuple[str, ...]:
    return () if option.optional else tuple(word for _, word in zip(option.values, rest, strict=False))


def _parse(specs: str, refusal: str | None) -> Iterator[tuple[str, Option]]:
    for spec in specs.split():
        if "[no-]" in spec:
            yield from _parse(spec.replace("[no-]", ""), refusal)
            yield from _parse("--" + re.split(r"\[?=", spec.partition("--[")[2])[0].replace("]", ""), refusal)
            continue
        match = _SPEC.fullmatch(spec)
        assert match
        spellings = match["names"].split("|")
        values = match["optional"] or match["required"]
        option = Option(spellings[-1], tuple(values.split(",")) if values else (), bool(match["optional"]), refusal)
        yield from ((spelling, option) for spelling in spellings)


# Checks what a table cannot say. Returns the words to run after the program's name, or None to leave them be.
Check = Callable[[GuardRequest, Arguments], Sequence[str] | None]


@dataclass(frozen=True)
class Program:
    """One guarded program: its options, its further checks, and examples that the tests run."""

    syntax: Syntax | None = None  # None: the check reads the words itself
    check: Check | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    sandboxed: bool = True
    allows: Sequence[str] = ()  # the tests run these in the fixture project, beside the bare program
    refuses: Sequence[str] = ()

    def guard(self, request: GuardRequest, name_length: int) -> Guarded:
        """`name_length` is the number of words in the name: 2 for `git log`."""
        name, words = request.argv[:name_length], request.argv[name_length:]
        arguments = self.syntax.read(words) if self.syntax else Arguments(operands=list(words))
        self.check_files(request, arguments.files())
        rewritten = self.check(request, arguments) if self.check else None
        return Guarded(request.argv if rewritten is None else (*name, *rewritten), self.env, self.sandboxed)

    def check_files(self, request: GuardRequest, names: Sequence[str]) -> None:
        """Those that its options name."""
        request.reads(*names)


def reads_operands(request: GuardRequest, arguments: Arguments) -> None:
    request.reads(*arguments.operands)
