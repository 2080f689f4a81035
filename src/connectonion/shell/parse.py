"""Parse a command line into a tree, in one pass. The grammar holds only the supported subset, and refuses the rest.

No library would do: tree-sitter-bash and bashlex both misread some lines silently, and neither removes quotes.
"""

import os
import re
from functools import lru_cache

from connectonion.core.text import printable
from connectonion.shell.tree import (
    Command,
    Condition,
    Line,
    Part,
    Redirection,
    Step,
    Text,
    TooBig,
    Word,
)
from connectonion.shell.unsupported import (
    check_first_word,
    malformed,
    unsupported,
    unsupported_construct,
)
from connectonion.shell.words import ASSIGNMENT, NAME, finish_word, read_word

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*+)?")
_BLANK_LINES = re.compile(r"(?:[ \t\n]|\\\n|#[^\n]*+)*+")
_SEPARATOR = re.compile(r"&&|\|[|&]?|[;\n]|&(?!>)|[()]|\Z")
_REDIRECTOR = re.compile(r"&>>?|<<<|<[<>&(]?|>[>|&(]?")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./^-]++(?![^ \t\n|&;])")  # a word with nothing to unquote or expand, as most are
_PLAIN_FIRST_WORD = re.compile(_PLAIN_WORD.pattern.replace("=", ""))  # with a `=`, it may be a variable
_PREFIX_NAME = re.compile("LANG|LC_[A-Z_]+|TZ|NO_COLOR")
_DESCRIPTOR = re.compile(rf"[0-9]+|\{{{NAME}(\[.*)?\}}")
_STDERR_TO_STDOUT = Redirection(2, 1)


def parse(text: str, max_commands: int = 256) -> Line:
    """The tree of a line. Raises Unsupported or TooBig."""
    return (_parse_short if len(text) <= 256 else _parse)(text, max_commands)


def _parse(text: str, max_commands: int) -> Line:
    check_text(text)
    return _Parser(text, max_commands).line()


# Cache short lines, which scripts send again and again. A tree is frozen, and depends on nothing but the text.
_parse_short = lru_cache(maxsize=128)(_parse)


def check_text(text: str) -> None:
    """Refuse text that cannot be handed to a program at all."""
    if "\0" in text:
        raise malformed("a NUL character cannot be part of a command")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise malformed(f"{text[error.start]!a} is not a character that a program can be given") from None


class Scanner:
    """A position in a text, which a parser moves on by matching regexes."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        match = pattern.match(self._text, self._position)
        if match is None:
            return None
        self._position = match.end()
        return match[0]


class _Parser(Scanner):
    def __init__(self, text: str, max_commands: int) -> None:
        super().__init__(text)
        self._max_commands = max_commands

    def line(self) -> Line:
        steps: list[Step] = []
        pipeline: list[Command] = []
        condition: Condition = ";"
        count = 0
        while True:
            self._take(_BLANK_LINES)
            if self._position == len(self._text) and condition == ";" and not pipeline:
                return Line(tuple(steps))
            count += 1
            if count > self._max_commands:
                raise TooBig(f"the line has more than {self._max_commands} subcommands (limits: subcommands)")
            command, separator = self._command()
            pipeline.append(command)
            if separator not in ("|", "|&"):
                steps.append(Step(condition, tuple(pipeline)))
                pipeline = []
                condition = "&&" if separator == "&&" else "||" if separator == "||" else ";"

    def _word(self) -> list[Part]:
        parts, self._position = read_word(self._text, self._position)
        return parts

    def _command(self) -> tuple[Command, str]:
        """One command, and the separator that ends it."""
        words: list[Word] = []
        prefixes: list[tuple[str, Word]] = []
        redirections: list[Redirection] = []
        while (separator := self._take(_SEPARATOR)) is None:
            if plain := self._take(_PLAIN_WORD if words else _PLAIN_FIRST_WORD):
                if not words:
                    check_first_word(plain)
                words.append(plain)
            elif operator := self._take(_REDIRECTOR):
                redirections += self._redirection("", operator)
            else:
                parts = self._word()
                bare = _bare_text(parts)
                if self._text.startswith(("<", ">"), self._position) and _DESCRIPTOR.fullmatch(bare):
                    redirections += self._redirection(bare, self._take(_REDIRECTOR) or "")
                elif words:
                    words.append(finish_word(parts))
                elif prefix := _prefix(parts):
                    prefixes.append(prefix)
                else:
                    check_first_word(bare)
                    words.append(finish_word(parts))
            self._take(_BLANKS)
        if separator in ("&", "(", ")"):
            raise unsupported_construct(separator)
        if prefixes and not words:
            raise unsupported_construct("=")
        if not words and not redirections:
            raise malformed("a command is missing " + (f"before `{separator}`" if separator else "at the end"))
        if separator == "|&":
            redirections.append(_STDERR_TO_STDOUT)
        return Command(tuple(words), tuple(prefixes), tuple(redirections)), separator

    def _redirection(self, number: str, operator: str) -> list[Redirection]:
        if operator in ("<<", "<<<", "<(", ">("):
            raise unsupported_construct(operator)
        start = self._position - len(operator)
        self._take(_BLANKS)
        parts = self._word()
        if not parts:
            if self._text.startswith(("<(", ">("), self._position):
                raise unsupported_construct(self._text[self._position : self._position + 2])
            raise malformed(f"a file name is missing after `{operator}`")
        redirections = _redirections(number, operator, finish_word(parts))
        if not redirections:
            spelling = printable((number + self._text[start : self._position])[:80])
            raise unsupported(
                f"the redirect `{spelling}`",
                "Output comes back to the caller, who can save it; "
                "`< FILE`, `2>&1`, `>&2` and redirects to /dev/null do work",
            )
        return redirections


def _redirections(number: str, operator: str, target: Word) -> list[Redirection]:
    """What a supported redirect means; nothing for any other."""
    if operator == "<" and number in ("", "0"):
        return [Redirection(0, None if target == "/dev/null" else target)]
    if operator.startswith("<") or number not in ("", "1", "2"):
        return []
    fd = 2 if number == "2" else 1
    if operator == ">&" and target in ("1", "2"):
        return [Redirection(fd, 1 if target == "1" else 2)]
    if target != "/dev/null":
        return []
    if "&" in operator:
        return [Redirection(1, None), _STDERR_TO_STDOUT] if fd == 1 else []
    return [Redirection(fd, None)]


def _bare_text(parts: list[Part]) -> str:
    """The word, if none of it is quoted or expanded: only then can it be a keyword or a descriptor."""
    first = parts[0]
    return first.value if len(parts) == 1 and isinstance(first, Text) and not first.quoted else ""


def _prefix(parts: list[Part]) -> tuple[str, Word] | None:
    """A `NAME=value` before the program. Its value keeps the `NAME=`, which decides where a tilde counts."""
    assignment = ASSIGNMENT.match(_bare_text(parts[:1]))
    if assignment is None:
        return None
    name, operator = assignment.groups()
    if operator == "[":
        raise unsupported_construct("[]=")
    if operator != "=" or not _PREFIX_NAME.fullmatch(name):
        raise unsupported(
            f"the variable prefix `{name[:40]}{operator}`",
            "Only LANG, LC_*, TZ and NO_COLOR may be set; pass the value as an option, or list it under pass_env",
        )
    return name, finish_word(parts)
