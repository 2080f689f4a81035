"""Parse a command line into a tree, in one pass. The grammar holds only the supported subset, and refuses the rest.

No library would do: tree-sitter-bash and bashlex both misread some lines silently, and neither removes quotes.
"""

import os
import re
from functools import lru_cache
from itertools import groupby

from connectonion.core.text import printable
from connectonion.shell.quote import decode_quoted
from connectonion.shell.tree import (
    Command,
    Condition,
    Line,
    Part,
    Redirection,
    Step,
    Text,
    TooBig,
    Unsupported,
    Variable,
    Word,
)

_NAME = "[A-Za-z_][A-Za-z0-9_]*+"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*+)?")
_BLANK_LINES = re.compile(r"(?:[ \t\n]|\\\n|#[^\n]*+)*+")
_SEPARATOR = re.compile(r"&&|\|[|&]?|[;\n]|&(?!>)|[()]|\Z")
_REDIRECTOR = re.compile(r"&>>?|<<<|<[<>&(]?|>[>|&(]?")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./^-]++(?![^ \t\n|&;])")  # most words, and nothing more to do for them
_PLAIN_FIRST_WORD = re.compile(_PLAIN_WORD.pattern.replace("=", ""))  # with a `=`, it may be a variable
_ASSIGNMENT = re.compile(rf"({_NAME})(\+?=|\[)")
_PREFIX_NAME = re.compile("LANG|LC_[A-Z_]+|TZ|NO_COLOR")
_DESCRIPTOR = re.compile(rf"[0-9]+|\{{{_NAME}(\[.*)?\}}")
_STDERR_TO_STDOUT = Redirection(2, 1)


def parse(text: str, max_commands: int = 256) -> Line:
    """The tree of a line. Raises Unsupported or TooBig."""
    return (_parse_short if len(text) <= 256 else _parse)(text, max_commands)


def _parse(text: str, max_commands: int) -> Line:
    check_text(text)
    return _Parser(text, max_commands).line()


# Scripts send the same lines again and again. A tree is frozen, and holds nothing that depends on the host.
_parse_short = lru_cache(maxsize=128)(_parse)


def check_text(text: str) -> None:
    """Refuse text that cannot be handed to a program at all."""
    if "\0" in text:
        raise _malformed("a NUL character cannot be part of a command")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise _malformed(f"{text[error.start]!a} is not a character that a program can be given") from None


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
        parts, self._position = _read_word(self._text, self._position)
        return parts

    def _command(self) -> tuple[Command, str]:
        """One command, and the separator that ends it."""
        words: list[Word] = []
        prefixes: list[tuple[str, Word]] = []
        redirections: list[Redirection] = []
        while (separator := self._take(_SEPARATOR)) is None:
            if plain := self._take(_PLAIN_WORD if words else _PLAIN_FIRST_WORD):
                if not words:
                    _check_first_word(plain)
                words.append(plain)
            elif operator := self._take(_REDIRECTOR):
                redirections += self._redirection("", operator)
            else:
                parts = self._word()
                bare = _bare_text(parts)
                if self._text.startswith(("<", ">"), self._position) and _DESCRIPTOR.fullmatch(bare):
                    redirections += self._redirection(bare, self._take(_REDIRECTOR) or "")
                elif words:
                    words.append(_finish_word(parts))
                elif prefix := _prefix(parts):
                    prefixes.append(prefix)
                else:
                    _check_first_word(bare)
                    words.append(_finish_word(parts))
            self._take(_BLANKS)
        if separator in ("&", "(", ")"):
            raise _construct(separator)
        if prefixes and not words:
            raise _construct("=")
        if not words and not redirections:
            raise _malformed("a command is missing " + (f"before `{separator}`" if separator else "at the end"))
        if separator == "|&":
            redirections.append(_STDERR_TO_STDOUT)
        return Command(tuple(words), tuple(prefixes), tuple(redirections)), separator

    def _redirection(self, number: str, operator: str) -> list[Redirection]:
        if operator in ("<<", "<<<", "<(", ">("):
            raise _construct(operator)
        start = self._position - len(operator)
        self._take(_BLANKS)
        parts = self._word()
        if not parts:
            if self._text.startswith(("<(", ">("), self._position):
                raise _construct(self._text[self._position : self._position + 2])
            raise _malformed(f"a file name is missing after `{operator}`")
        redirections = _redirections(number, operator, _finish_word(parts))
        if not redirections:
            spelling = printable((number + self._text[start : self._position])[:80])
            raise _unsupported(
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
    assignment = _ASSIGNMENT.match(_bare_text(parts[:1]))
    if assignment is None:
        return None
    name, operator = assignment.groups()
    if operator == "[":
        raise _construct("[]=")
    if operator != "=" or not _PREFIX_NAME.fullmatch(name):
        raise _unsupported(
            f"the variable prefix `{name[:40]}{operator}`",
            "Only LANG, LC_*, TZ and NO_COLOR may be set; pass the value as an option, or list it under pass_env",
        )
    return name, _finish_word(parts)


# Words: their quotes, escapes, variables and tildes.

_JOIN = r"(?:\\\n)*+"  # a backslash before a newline vanishes, even in the middle of a name
_BROKEN_NAME = rf"[A-Za-z_](?:{_JOIN}[A-Za-z0-9_])*+"
_BARE = re.compile(r"""[^ \t\n|&;()<>\\'"$`]+""")
_IN_DOUBLE_QUOTES = re.compile(r"""(?:[^\\"$`]|\\[^\\"$`\n])++""")
_DOLLAR = re.compile(rf"\${_JOIN}(?:({_BROKEN_NAME})|\{{({_NAME})\}})?")
_ANSI_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_LIKE_ASSIGNMENT = re.compile(rf"{_NAME}(\[.*\])?\+?=")
_BRACE_MARK = re.compile(r"[{},]|\.\.")
_GLOB_MARK = re.compile(r"[*?[]")
_WORD_ENDS = " \t\n|&;()<>"
_HOME = Variable("HOME", quoted=True)


def _read_word(line: str, position: int) -> tuple[list[Part], int]:
    """The parts of the word that starts there, with neighbouring text joined, and where it ends."""
    parts: list[Part] = []
    while position < len(line) and (char := line[position]) not in _WORD_ENDS:
        if bare := _BARE.match(line, position):
            parts.append(Text(bare[0], quoted=False))
            position = bare.end()
        elif char == "'":
            end = line.find("'", position + 1)
            if end < 0:
                raise _malformed("a single quote (') is never closed")
            parts.append(Text(line[position + 1 : end], quoted=True))
            position = end + 1
        elif char == '"':
            position = _read_double_quotes(line, position + 1, parts)
        else:
            position = _read_special(line, position, parts, quoted=False)
    return (_join_text(parts) if len(parts) > 1 else parts), position


def _finish_word(parts: list[Part]) -> Word:
    """Refuse what only the whole word shows, mark its tildes, and reduce it to a string if it is one."""
    outline = "".join(part.value if isinstance(part, Text) and not part.quoted else "'" for part in parts)
    if "{" in outline and _has_brace_expansion(outline):
        raise _construct("{,}")
    if "$" in outline and any(isinstance(part, Variable) and not part.quoted for part in parts):
        raise _construct("$V$")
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
            raise _malformed('a double quote (") is never closed')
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
        raise _construct("`")
    if position + 1 == len(line):
        raise _malformed("the line ends in a backslash that escapes nothing")
    if line[position + 1] != "\n":
        parts.append(Text(line[position + 1], quoted=True))
    return position + 2


def _variable(name: str, quoted: bool) -> Variable:
    if name in _SHELL_VARIABLES or name.startswith("BASH_"):
        raise _unsupported(f"the shell variable `${name[:40]}`", "Use a command such as id, uname or date")
    return Variable(name, quoted)


def _read_after_dollar(line: str, position: int, parts: list[Part], *, quoted: bool) -> int:
    char = line[position : position + 1] or " "
    if char in "([{?":
        raise _construct("$((" if line.startswith("((", position) else f"${char}")
    if char in "$!#@*-0123456789":
        raise _unsupported(f"the special parameter `${char}`", "Put it in single quotes if it is text")
    if quoted or char not in "'\"":
        parts.append(Text("$", quoted))
        return position
    if char == '"':
        return _read_double_quotes(line, position + 1, parts)
    body = _ANSI_QUOTED.match(line, position)
    if not body:
        raise _malformed("a quote ($') is never closed")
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
    """`{}` and `HEAD@{1}..HEAD@{2}` are text. `{a},b}` is not: bash skips a `}` that comes before any comma."""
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
    """Bash expands a tilde at a word's start and, in a word shaped like an assignment, after the `=` and each `:`."""
    assignment = _LIKE_ASSIGNMENT.match(outline)
    if assignment and assignment[1] and ("=~" in outline or ":~" in outline):
        raise _construct("~user")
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
                raise _construct("~user")
            marked.append(_HOME if is_home else Text(piece, quoted=False))
    return marked


# What lies outside the subset: the name of each construct, and what to use instead.

_TWO_CALLS = "Run the inner command first, and put its output in the next call"
_EACH_CALL = "Make one call for each round, or use a glob"
_CHAIN = "Join the commands with && and || instead"

_CONSTRUCTS = {
    "$(": ("command substitution `$(...)`", _TWO_CALLS),
    "`": ("command substitution with backticks", _TWO_CALLS),
    "$((": ("arithmetic expansion `$((...))`", "Work the number out in the caller"),
    "$[": ("arithmetic expansion `$[...]`", "Work the number out in the caller"),
    "${": ("parameter expansion `${...}` other than a plain ${NAME}", "Write the value out"),
    "$?": ("the exit status `$?`", "Use && or ||, or read the call's exit code"),
    "$V$": ("a lone `$` in a word with an unquoted variable", "Put the word in double quotes"),
    "<(": ("process substitution `<(...)`", "Use a pipe, with - as the file name"),
    ">(": ("process substitution `>(...)`", "Use a pipe"),
    "<<": ("a here-document `<<`", "Pipe the text in with echo, or send it as the call's stdin"),
    "<<<": ("a here-string `<<<`", "Pipe the text in with echo"),
    "&": ("a background job `&`", "Make separate calls, which run side by side; quote a & that is text"),
    "(": ("a subshell or function `(...)`", "Drop the parentheses, or quote them if they are text"),
    ")": ("a subshell or function `(...)`", "Drop the parentheses, or quote them if they are text"),
    "{,}": ("brace expansion `{a,b}`", "Write the words out, or quote the braces if they are text"),
    "~user": ("`~user`", "Write the folder's path, or quote the ~ if it is text"),
    "=": ("a variable assignment on its own", "Put it in front of the command that needs it"),
    "[]=": ("an array assignment", "Quote the word if it is a program's name"),
}

_FIRST_WORDS = {
    word: (name.format(word), instead)
    for words, name, instead in [
        ("for while until select do done in", "a loop (`{}`)", _EACH_CALL),
        ("if then elif else fi case esac [[ ]]", "a conditional (`{}`)", _CHAIN),
        ("{ }", "a group in braces (`{}`)", "Drop the braces"),
        ("!", "a leading `{}`", "Swap && and ||"),
        ("time", "the keyword `{}`", "Read duration_ms in the result"),
        ("function coproc", "the keyword `{}`", "Write the commands out"),
        ("export set unset declare local alias shopt", "the shell builtin `{}`", "Calls keep no shell state"),
        ("source . eval exec command builtin", "the shell builtin `{}`", "Name the program itself"),
        ("exit return trap wait", "the shell builtin `{}`", "A line's exit code is that of its last command"),
        ("pushd popd", "the shell builtin `{}`", "Use cd"),
    ]
    for word in words.split()
}

# Bash gives these a value of its own. Taking them for unset variables would silently change a line's meaning.
_SHELL_VARIABLES = frozenset(
    {"_", "BASH", "BASHOPTS", "BASHPID", "DIRSTACK", "EPOCHREALTIME", "EPOCHSECONDS", "GROUPS", "HISTCMD"}
    | {"HOSTTYPE", "IFS", "LINENO", "MACHTYPE", "OLDPWD", "OPTERR", "OPTIND", "OSTYPE", "PIPESTATUS"}
    | {"PPID", "PS4", "RANDOM", "SECONDS", "SHELLOPTS", "SHLVL", "SRANDOM"}
)


def _unsupported(name: str, instead: str) -> Unsupported:
    return Unsupported(f"{name} is not supported, as no shell reads the line. {instead}.")


def _construct(spelling: str) -> Unsupported:
    return _unsupported(*_CONSTRUCTS[spelling])


def _malformed(problem: str) -> Unsupported:
    return Unsupported(f"syntax error: {problem}.")


def _check_first_word(word: str) -> None:
    if word in _FIRST_WORDS:
        raise _unsupported(*_FIRST_WORDS[word])
