"""The keys of `permissions:`: a tool's name, or a command's words with an optional `*` for the rest.

In a deny entry a `*` may also stand inside a word or between words, and matches any text.
"""

import os
import re
import shlex
from typing import NamedTuple

from connectonion.core.errors import ConnectOnionError
from connectonion.core.result import SHELL_TOOL

ANY_TEXT = "\0"  # stands for a deny entry's `*` in a word, as no argument can hold this character

_WRAPPED = re.compile(r"([\w.-]+)\s*\((.*)\)", re.DOTALL)
_TOOL = re.compile(r"[\w.-]+")
_TOOL_GLOB = re.compile(r"[\w.-]*\*[\w.*-]*")
_PIECE = re.compile(r"""(\s+)|'([^']*)'|"((?:[^"\\]|\\.)*+)"|\\(.)|([^\s'"\\]+)|.""", re.DOTALL)
_PREFIX = re.compile(r"[A-Za-z_]\w*=")
_CURLY_QUOTES = ("\u201c", "\u2018")
_SHELL_SYNTAX = re.compile(r"[|&;<>()`]|\$[\w{]")


class NeverMatches(ConnectOnionError, ValueError):
    """A pattern that no call could match. The message has the reason and the fix."""


class Pattern(NamedTuple):
    """What an entry matches. Equal patterns mean the same, however they were spelt."""

    tool: str
    words: tuple[str, ...] = ()
    more: bool = False  # ends in `*`
    whole_line: bool = False  # a deny entry with shell syntax, which is compared with a line's text

    @property
    def is_command(self) -> bool:
        return bool(self.words or self.more)

    @property
    def command(self) -> str:
        """The words as they stand inside `Bash(...)`, quoted so that they read back as this pattern."""
        if self.whole_line:
            return " ".join(self.words).replace(ANY_TEXT, "*")
        text = " ".join(map(_quoted, self.words))
        if text.endswith(":*") and not self.more:
            text += "''"  # without the quotes, it would read as the `:*` that stands for more words
        if _PREFIX.match(text):
            text = f"''{text}"  # without the quotes, a program named `a=b` would read as a variable
        return f"{text} *".lstrip() if self.more else text

    def __str__(self) -> str:
        return f"Bash({self.command})" if self.is_command else self.tool


SHELL = Pattern(SHELL_TOOL)


def parse_pattern(text: str, *, deny: bool = False) -> Pattern:
    """Accepts `Bash(git log *)` in any case, `Bash(git log:*)`, a bare `git log *`, or a tool's name."""
    text = text.strip()
    if _TOOL.fullmatch(text) or (deny and _TOOL_GLOB.fullmatch(text)):
        return SHELL if text.lower() == SHELL_TOOL else Pattern(text)
    if text.startswith(_CURLY_QUOTES):
        raise NeverMatches('it is in curly quotes, which are only text. Type straight ones: "')
    wrapped = _WRAPPED.fullmatch(text)
    if wrapped and wrapped[1].lower() != SHELL_TOOL:
        raise NeverMatches(f"only Bash takes words in parentheses. For a tool, write `{wrapped[1]}` with `when:`")
    if not wrapped and re.match(r"(?i)bash\s*\(", text):
        raise NeverMatches("its parenthesis is never closed. End it with `)`")
    if _TOOL_GLOB.fullmatch(text):
        raise NeverMatches("a tool's name takes no wildcard. List each tool, or write a command as `Bash(NAME *)`")
    command = wrapped[2] if wrapped else text
    try:
        return parse_command(command, deny=deny)
    except NeverMatches:
        # A deny entry with shell syntax matches anywhere in a line's text, so it needs no `*` at its end.
        command = re.sub(r"[:*\s]+\Z", "", command)
        if not (deny and wrapped and command):
            raise
    return Pattern(SHELL_TOOL, line_words(command.replace("*", ANY_TEXT)), whole_line=True)


def parse_command(text: str, *, deny: bool = False) -> Pattern:
    """The pattern for a command's words, without `Bash(...)` around them. Raises NeverMatches."""
    text, more = re.subn(r"(?:^|(?<!\\)\s|:)\*\Z", "", text.strip())
    if not more and not text:
        raise NeverMatches("it names no command. Write one, as in `Bash(git status)`")
    words = _split(text, deny)
    while words[-1:] == (ANY_TEXT,):
        words, more = words[:-1], True
    if _PREFIX.match(text):
        raise NeverMatches("a variable prefix is not among a command's words. Start with the program's name")
    return Pattern(SHELL_TOOL, words, bool(more))


def ends_in_colon(text: str) -> bool:
    """Whether a pattern is spelt as `npm run deploy:*`, which in a deny entry also matches `npm run deploy:prod`."""
    return re.search(r"\S:\*\s*\)?\s*\Z", text) is not None


def line_words(text: str) -> tuple[str, ...]:
    """A line's text, cut at blanks and around operators, for `whole_line` patterns."""
    return tuple(re.findall(r"[|&;<>]+|[^\s|&;<>]+", text))


def double_quoted(text: str) -> str:
    return '"' + re.sub(r'(["\\$`])', r"\\\1", text) + '"'


def _quoted(word: str) -> str:
    if ANY_TEXT in word:
        return "*".join(_quoted(part) if part else "" for part in word.split(ANY_TEXT))
    return double_quoted(word) if "'" in word else shlex.quote(word)


def _split(text: str, deny: bool) -> tuple[str, ...]:
    """A pattern's words, unquoted as a shell would. In a deny entry, an unquoted `*` becomes ANY_TEXT."""
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(text):
        blank, single, double, escaped, bare = piece.groups()
        if blank:
            words.append([])
        elif bare:
            _check_bare(bare.replace("*", "") if deny else bare)
            if not words[-1] and bare.partition("/")[0] == "~":
                bare = os.path.expanduser(bare)
            words[-1].append(bare.replace("*", ANY_TEXT) if deny else bare)
        elif double is not None:
            words[-1].append(re.sub(r'\\(["\\$`])', r"\1", double))
        elif single is not None or escaped:
            words[-1].append(escaped or single)
        else:
            raise NeverMatches("a quote is never closed. Close it, or put a backslash before it")
    return tuple(_as_argument("".join(word)) for word in words if word)


def _as_argument(word: str) -> str:
    """The word as the gate would see it in a command, so that no spelling of its bytes slips past a deny entry."""
    try:
        return os.fsdecode(os.fsencode(word))
    except UnicodeEncodeError:  # the locale lacks a character, which a caller can still send as its UTF-8 bytes
        return os.fsdecode(word.encode(errors="surrogatepass"))


def _check_bare(text: str) -> None:
    if syntax := _SHELL_SYNTAX.search(text):
        if syntax[0][0] == "$":
            raise NeverMatches("commands are matched after variables expand. Write the value, or quote the `$`")
        raise NeverMatches(
            f"each command of a line is matched alone, without `{syntax[0]}`. "
            "Give each its own entry, or quote the character if it is text"
        )
    if "*" in text:
        raise NeverMatches("`*` stands only as the last word, after a space. Move it there, or quote it if it is text")
