"""Read a program's argv against a table of permitted options, and write it out again in a safe spelling.

A table is written like a man page's list of options, with spaces between options and `|` between spellings:

    -r|--reverse          a flag
    -k|--key=POS          takes a value: attached, or the next word
    --color[=WHEN]        takes a value only if it is attached
    --arg=NAME,VALUE      takes the next two words
    --[no-]index          two flags
    -f|--file=FILE        a value called FILE is a file that the program reads

An option is known by its last spelling. One that is not in the table is refused.

Versions of a program disagree on an argv: BSD's `head README -n .env` prints `.env`. So the caller's words do not run
as they came. The options come first, each in one word with its value, then `--`, then the operands.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from connectonion.gate.guards.request import Unsafe, unsafe

_LETTER = re.compile(r"[0-9]+|.", re.DOTALL)  # the digits of `grep -n12` are one option
_SPEC = re.compile(r"(?P<names>.+?)(?:\[=(?P<optional>\w+)\]|=(?P<required>[\w,]+))?")


class Option(NamedTuple):
    """One row of a table. `values` names the words that it takes, and `refusal` says why it is not permitted."""

    name: str
    values: tuple[str, ...] = ()
    optional: bool = False
    refusal: str | None = None


class OptionUse(NamedTuple):
    """One use of an option in a command."""

    option: Option
    spelling: str  # in full, even if it was abbreviated
    values: tuple[str, ...] = ()

    def words(self) -> list[str]:
        """The option with its value attached, so that no program can take the value for an option or a file."""
        if len(self.values) != 1:
            return [self.spelling, *self.values]
        if self.spelling.startswith("--"):
            return [f"{self.spelling}={self.values[0]}"]
        return [self.spelling + self.values[0]] if self.values[0] else [self.spelling, ""]


@dataclass
class Arguments:
    """The words after a program's name, sorted into options and operands."""

    typed: Sequence[str]
    options: list[OptionUse] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    separator: int | None = None  # how many operands came before `--`
    in_order: list[OptionUse | str] = field(default_factory=list)  # options, operands and `--`

    def has(self, *names: str) -> bool:
        return any(use.option.name in names for use in self.options)

    def values(self, *names: str) -> list[str]:
        return [use.values[-1] for use in self.options if use.option.name in names and use.values]

    def files(self) -> list[str]:
        """The values that the table calls FILE. Some programs read `-f=NAME` as `-f NAME`, so that counts too."""
        pairs = (pair for use in self.options for pair in zip(use.option.values, use.values, strict=False))
        names = [value for kind, value in pairs if kind == "FILE"]
        return names + [name.lstrip("=") for name in names if name.startswith("=")]

    def option_words(self, *without: str) -> list[str]:
        return [word for use in self.options if use.option.name not in without for word in use.words()]

    def portable(self, *without: str) -> list[str]:
        """The arguments, less some options, as GNU, BSD and BusyBox programs all read them."""
        return separated(self.option_words(*without), self.operands)

    def words(self, *without: str) -> list[str]:
        """The arguments, less some options, in the caller's order: for git, to which the place of `--` matters."""
        kept = (item for item in self.in_order if isinstance(item, str) or item.option.name not in without)
        return [word for item in kept for word in ([item] if isinstance(item, str) else item.words())]


def separated(options: Sequence[str], operands: Sequence[str]) -> list[str]:
    """Options, `--` and operands. A needless `--` is left out, since BusyBox's `realpath` takes it for a file."""
    if operands and (options or any(operand.startswith(("-", "+")) for operand in operands)):
        return [*options, "--", *operands]
    return [*options, *operands]


@dataclass(frozen=True)
class Syntax:
    """The options of one program. The defaults are those of GNU `getopt_long`."""

    permitted: str = ""
    refused: Mapping[str, str] = field(default_factory=dict)  # options -> what they would do
    abbreviations: bool = True
    permutes: bool = True  # options may follow operands
    flag_words: str | None = None  # a regex for words that are a flag as they stand, like `head -5c`
    operand_words: str | None = None  # a regex for words that start with a dash, yet are operands
    aliases: Mapping[str, str] = field(default_factory=dict)  # a regex for an old spelling -> today's
    next_word: Mapping[str, str] = field(default_factory=dict)  # an optional value may be the next word, if it matches
    detached: bool = False  # a letter's value is always the next word, and the bundle goes on: `tree -Lo 1 out`
    # How the words that run are spelt. Only a program with a single implementation may keep the caller's order.
    spelling: Literal["portable", "in order", "as typed"] = "portable"

    @cached_property
    def table(self) -> dict[str, Option]:
        table = dict(_parse(f"--help --version {self.permitted}", None))
        for specs, reason in self.refused.items():
            table.update(_parse(specs, reason))
        return table

    def read(self, words: Sequence[str]) -> Arguments:
        """Sort words into options and operands. Raises Unsafe at the first option that is not permitted."""
        arguments = Arguments(words)
        rest = deque(words)
        while rest:
            word = self._modern(rest.popleft())
            if word == "--":
                arguments.separator = len(arguments.operands)
                arguments.in_order.append(word)
                break
            if _fits(self.flag_words, word):
                uses = [OptionUse(Option(word), word)]
            elif len(word) > 1 and word[0] == "-" and not _fits(self.operand_words, word):
                uses = [self._read_long(word, rest)] if word[1] == "-" else list(self._read_bundle(word, rest))
            else:
                arguments.operands.append(word)
                arguments.in_order.append(word)
                if self.permutes:
                    continue
                break
            arguments.options += uses
            arguments.in_order += uses
        arguments.operands += rest
        arguments.in_order += rest
        return arguments

    def respell(self, arguments: Arguments) -> Sequence[str]:
        if self.spelling == "portable":
            return arguments.portable()
        return arguments.words() if self.spelling == "in order" else arguments.typed

    def _modern(self, word: str) -> str:
        for old, new in self.aliases.items():
            if match := re.fullmatch(old, word, re.DOTALL):
                return match.expand(new)
        return word

    def _read_long(self, word: str, rest: deque[str]) -> OptionUse:
        typed, equals, value = word.partition("=")
        spelling = self._complete(typed)
        option = self._permit(spelling, typed)
        if equals and not option.values and self.spelling == "portable":
            raise unsafe(typed, "takes no value")
        return OptionUse(option, spelling, (value,) if equals else self._take(option, typed, rest))

    def _read_bundle(self, word: str, rest: deque[str]) -> Iterator[OptionUse]:
        for letter in _LETTER.finditer(word, 1):
            spelling, end = f"-{letter[0]}", letter.end()
            for char in letter[0]:  # one letter, or each digit of a number
                option = self._permit(f"-{char}", f"-{char}")
            if option.values and end < len(word) and not self.detached:
                yield OptionUse(option, spelling, (word[end:],))
                return
            yield OptionUse(option, spelling, self._take(option, spelling, rest))

    def _take(self, option: Option, typed: str, rest: deque[str]) -> tuple[str, ...]:
        """Take an option's values from the words that follow it."""
        if option.optional:
            return (rest.popleft(),) if rest and _fits(self.next_word.get(option.name), rest[0]) else ()
        if len(rest) < len(option.values):
            raise unsafe(typed, "lacks its value")
        return tuple(rest.popleft() for _ in option.values)

    def _complete(self, typed: str) -> str:
        """The long option that an abbreviation stands for. If one candidate is refused, that one is returned."""
        if typed in self.table or not self.abbreviations:
            return typed
        matches = [spelling for spelling in self.table if spelling.startswith(typed)]
        refused = [spelling for spelling in matches if self.table[spelling].refusal]
        if refused:
            return refused[0]
        if len({self.table[spelling] for spelling in matches}) > 1:
            raise unsafe(typed, f"could be any of {', '.join(matches)}; spell it out")
        return matches[0] if matches else typed

    def _permit(self, spelling: str, typed: str) -> Option:
        option = self.table.get(spelling)
        if option is None:
            raise not_listed(typed)
        if option.refusal:
            raise unsafe(
                typed, option.refusal if typed == spelling else f"is short for {spelling}, which {option.refusal}"
            )
        return option


def not_listed(option: str) -> Unsafe:
    return unsafe(option, "is not among this program's read-only options")


def _fits(regex: str | None, word: str) -> bool:
    return regex is not None and re.fullmatch(regex, word, re.DOTALL) is not None


def _parse(specs: str, refusal: str | None) -> Iterator[tuple[str, Option]]:
    """Each spelling in a table's text, with its option."""
    for spec in specs.split():
        if "[no-]" in spec:
            yield from _parse(spec.replace("[no-]", ""), refusal)
            name = re.split(r"\[?=", spec.partition("[no-]")[2])[0]  # the negative form takes no value
            yield from _parse(f"--no-{name}", refusal)
            continue
        match = _SPEC.fullmatch(spec)
        assert match
        spellings = match["names"].split("|")
        values = match["optional"] or match["required"]
        option = Option(spellings[-1], tuple(values.split(",")) if values else (), bool(match["optional"]), refusal)
        yield from ((spelling, option) for spelling in spellings)
