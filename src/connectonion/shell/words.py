"""Read one word of a command line: its quotes, escapes, variables and tildes."""

import os
import re
from itertools import groupby

from connectonion.shell.quote import decode_quoted
from connectonion.shell.tree import (
    Part,
    Text,
    Variable,
    Word,
)
from connectonion.shell.unsupported import (
    SHELL_VARIABLES,
    malformed,
    unsupported,
    unsupported_construct,
)

NAME = "[A-Za-z_][A-Za-z0-9_]*+"
ASSIGNMENT = re.compile(rf"({NAME})(\+?=|\[)")

_JOIN = r"(?:\\\n)*+"  # a backslash before a newline vanishes, even in the middle of a name
_BROKEN_NAME = rf"[A-Za-z_](?:{_JOIN}[A-Za-z0-9_])*+"
_BARE = re.compile(r"""[^ \t\n|&;()<>\\'"$`]+""")
_IN_DOUBLE_QUOTES = re.compile(r"""(?:[^\\"$`]|\\[^\\"$`\n])++""")
_DOLLAR = re.compile(rf"\${_JOIN}(?:({_BROKEN_NAME})|\{{({NAME})\}})?")
_ANSI_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_LIKE_ASSIGNMENT = re.compile(rf"{NAME}(\[.*\])?\+?=")
_BRACE_MARK = re.compile(r"[{},]|\.\.")
_GLOB_MARK = re.compile(r"[*?[]")
_WORD_ENDS = " \t\n|&;()<>"
_HOME = Variable("HOME", quoted=True)


def read_word(line: str, position: int) -> tuple[list[Part], int]:
    """The parts of the word that starts there, with neighbouring text joined, and where it ends."""
    parts: list[Part] = []
    while position < len(line) and (char := line[position]) not in _WORD_ENDS:
        if bare := _BARE.match(line, position):
            parts.append(Text(bare[0], quoted=False))
            position = bare.end()
        elif char == "'":
            end = line.find("'", position + 1)
            if end < 0:
                raise malformed("a single quote (') is never closed")
            parts.append(Text(line[position + 1 : end], quoted=True))
            position = end + 1
        elif char == '"':
            position = _read_double_quotes(line, position + 1, parts)
        else:
            position = _read_special(line, position, parts, quoted=False)
    return (_join_text(parts) if len(parts) > 1 else parts), position


def finish_word(parts: list[Part]) -> Word:
    """Refuse what only the whole word shows, mark its tildes, and reduce it to a string if it is one."""
    outline = "".join(part.value if isinstance(part, Text) and not part.quoted else "'" for part in parts)
    if "{" in outline and _has_brace_expansion(outline):
        raise unsupported_construct("{,}")
    if "$" in outline and any(isinstance(part, Variable) and not part.quoted for part in parts):
        raise unsupported_construct("$V$")
    if "~" in outline:
        parts = _mark_tildes(parts, outline)
    texts = [part.value for part in parts if isinstance(part, Text)]
    if len(texts) < len(parts) or _GLOB_MARK.search(outline):
        return tuple(parts)
    return canonical("".join(texts))


def canonical(text: str) -> str:
    """One spelling for the same bytes, so that `$'\\xc3\\xa9'` cannot slip past a rule about `é`."""
    return text if text.isascii() else os.fsdecode(os.fsencode(text))


def _read_double_quotes(line: str, position: int, parts: list[Part]) -> int:
    parts.append(Text("", quoted=True))
    while not line.startswith('"', position):
        if position >= len(line):
            raise malformed('a double quote (") is never closed')
        if plain := _IN_DOUBLE_QUOTES.match(line, position):
            parts.append(Text(plain[0], quoted=True))
            position = plain.end()
        else:
            position = _read_special(line, position, parts, quoted=True)
    return position + 1


def _read_special(line: str, position: int, parts: list[Part], *, quoted: bool) -> int:
    if dollar := _DOLLAR.match(line, position):
        if name := dollar[1] or dollar[2]:
            parts.append(_variable(name.replace("\\\n", ""), quoted))
            return dollar.end()
        return _read_after_dollar(line, dollar.end(), parts, quoted=quoted)
    if line[position] == "`":
        raise unsupported_construct("`")
    if position + 1 == len(line):
        raise malformed("the line ends in a backslash that escapes nothing")
    if line[position + 1] != "\n":
        parts.append(Text(line[position + 1], quoted=True))
    return position + 2


def _variable(name: str, quoted: bool) -> Variable:
    if name in SHELL_VARIABLES or name.startswith("BASH_"):
        raise unsupported(f"the shell variable `${name[:40]}`", "Use a command such as id, uname or date")
    return Variable(name, quoted)


def _read_after_dollar(line: str, position: int, parts: list[Part], *, quoted: bool) -> int:
    char = line[position : position + 1] or " "
    if char in "([{?":
        raise unsupported_construct("$((" if line.startswith("((", position) else f"${char}")
    if char in "$!#@*-0123456789":
        raise unsupported(f"the special parameter `${char}`", "Put it in single quotes if it is text")
    if quoted or char not in "'\"":
        parts.append(Text("$", quoted))
        return position
    if char == '"':
        return _read_double_quotes(line, position + 1, parts)
    body = _ANSI_QUOTED.match(line, position)
    if not body:
        raise malformed("a quote ($') is never closed")
    parts.append(Text(os.fsdecode(decode_quoted(os.fsencode(body[1]))), quoted=True))
    return body.end()


def _join_text(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for quoted, run in groupby(parts, lambda part: part.quoted if isinstance(part, Text) else None):
        if quoted is None:
            joined += run
        else:
            joined.append(Text("".join(part.value for part in run if isinstance(part, Text)), quoted))
    return joined


def _has_brace_expansion(outline: str) -> bool:
    """Whether bash would expand braces in a word.

    `{}` and `HEAD@{1}..HEAD@{2}` are text. `{a},b}` is not: bash skips a `}` that comes before any comma.
    """
    separated = [False]  # for the text after the first brace, then for each brace that is still open
    for mark in _BRACE_MARK.findall(outline, outline.index("{")):
        if mark == "{":
            separated.append(False)
        elif mark != "}":
            separated[-1] = True
        elif separated[-1]:
            return True
        elif len(separated) > 1:
            separated.pop()
    return any(separated[2:]) and "}" in outline


def _mark_tildes(parts: list[Part], outline: str) -> list[Part]:
    """Replace with $HOME each `~` that bash expands: at a word's start, or in an assignment after `=` and each `:`."""
    assignment = _LIKE_ASSIGNMENT.match(outline)
    if assignment and assignment[1] and ("=~" in outline or ":~" in outline):
        raise unsupported_construct("~user")
    start = assignment.end() if assignment else 0
    marked: list[Part] = []
    offset = 0
    for part in parts:
        if isinstance(part, Variable) or part.quoted:
            marked.append(part)
            offset += 1
            continue
        for piece in filter(None, re.split("(~)", part.value)):
            is_home = piece == "~" and (offset == start or (assignment and outline[offset - 1] == ":"))
            offset += len(piece)
            if is_home and outline[offset : offset + 1] not in ("/:" if assignment else "/"):
                raise unsupported_construct("~user")
            marked.append(_HOME if is_home else Text(piece, quoted=False))
    return marked
