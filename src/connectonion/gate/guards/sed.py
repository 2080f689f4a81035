"""sed. Its script can write files, read them and start programs, so it is read in full and then written out again.

Versions of sed split a script differently: BSD's labels run past a `;`, and they disagree on where `[...]` ends.
The script is read as GNU sed would read it, and rewritten in a form that all read alike. That has one command a line,
and a delimiter of its own for each expression with a bracket in it.
"""

import re
import string
from collections.abc import Iterator

from connectonion.gate.guards.program import Program
from connectonion.gate.guards.request import GuardRequest, Unsafe, unsafe
from connectonion.gate.guards.syntax import Arguments, Syntax, separated
from connectonion.shell.parse import Scanner

_MAX_SCRIPT = 128_000  # the kernel's limit on one argument is 128 KiB
_REFUSED = {
    "w": "writes a file",
    "W": "writes a file",
    "r": "reads a file that cannot be checked for secrets",
    "R": "reads a file that cannot be checked for secrets",
    "e": "starts another program",
}
_DELIMITERS = frozenset(string.punctuation) - set("\\[]")
_SPECIAL = frozenset("$&()*+.?^{|}")  # in a regex or a replacement, with a backslash before them or without
_SPARE_DELIMITERS = "%,@:~=!_\x01\x02\x03\x04\x05\x06"

_BETWEEN_COMMANDS = re.compile(r"(?:[ \t\n\r;]|#[^\n]*+)*+")
_BLANKS = re.compile(r"[ \t]*")
_LINE_NUMBER = re.compile(r"[0-9]+(?:~[0-9]+)?|[+~][0-9]+|\$")
_ADDRESS_FLAGS = re.compile(r"(?:[ \t]*[IM])*+")
_COMMA = re.compile(r"[ \t]*,[ \t]*")
_NEGATION = re.compile(r"[ \t]*!")
_NUMBER = re.compile(r"[ \t]*[0-9]+")
_LABEL = re.compile(r"[ \t]*[\w.-]+", re.ASCII)
_SUBSTITUTE_FLAGS = re.compile(r"[gpiImM0-9 \t]*")
_END_OF_COMMAND = re.compile(r"[ \t]*(?=[\n;#}]|\r\n|\Z)")
_BEFORE_TEXT = re.compile(r"[ \t]*(?:\\\n|\\(?=[^\\\n])|(?=[^\\\n]))")
_TEXT = re.compile(r"(?:[^\\\n]|\\.)++(?![^\n])", re.DOTALL)
# It has no group: on Python 3.11, one inside a possessive repeat can raise SystemError.
_BRACKET = re.compile(r"\[\^?+\]?+(?:\[:[^\]\n]*?:\]|\[\.[^\]\n]*?\.\]|\[=[^\]\n]*?=\]|\[(?![:.=])|[^\[\]\n])*+\]")
_PIECE = re.compile(r"\\.|[^\\\n]", re.DOTALL)


class _Script(Scanner):
    """Reads a script one command at a time, and raises Unsafe at the first that is not read-only or not understood."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._unused = [char for char in _SPARE_DELIMITERS if char not in text]
        self._spare = iter(self._unused)  # those that the current command has not taken yet

    def commands(self) -> Iterator[str]:
        if self._text.startswith("#n"):  # the same as -n
            yield "#n"
        self._take(_BETWEEN_COMMANDS)
        while self._position < len(self._text):
            self._spare = iter(self._unused)
            yield self._addresses() + self._command()
            self._take(_BETWEEN_COMMANDS)

    def _need(self, pattern: re.Pattern[str], what: str) -> str:
        found = self._take(pattern)
        if found is None:
            raise self._not_understood(what)
        return found

    def _next(self) -> str:
        self._position += 1
        return self._text[self._position - 1 : self._position]

    def _not_understood(self, what: str) -> Unsafe:
        place = min(self._position + 1, len(self._text))
        return Unsafe(f"the sed script cannot be checked: {what} should come at character {place}")

    def _addresses(self) -> str:
        addresses = self._address()
        if addresses and self._take(_COMMA):
            addresses += "," + (self._address() or self._need(_LINE_NUMBER, "a second address"))
        if self._take(_NEGATION):
            addresses += "!"
        self._take(_BLANKS)
        return addresses

    def _address(self) -> str:
        if not self._text.startswith(("/", "\\"), self._position):
            return self._take(_LINE_NUMBER) or ""
        if self._text[self._position] == "\\":
            self._position += 1
        regex = self._delimited(regex=True, parts=1)
        flags = "".join(self._need(_ADDRESS_FLAGS, "a flag").split())
        return (regex if regex[0] == "/" else f"\\{regex}") + flags

    def _command(self) -> str:
        letter = self._next()
        if letter in _REFUSED:
            raise unsafe(letter, f"in a sed script {_REFUSED[letter]}")
        if letter == "{":
            return letter
        if letter in ("a", "i", "c"):
            self._need(_BEFORE_TEXT, "the text to add")
            return f"{letter}\\\n{self._need(_TEXT, 'the text to add')}"
        if letter == "s":
            rest = self._delimited(regex=True, parts=2) + "".join(self._need(_SUBSTITUTE_FLAGS, "a flag").split())
            if (flag := self._text[self._position : self._position + 1]) in ("w", "e"):
                raise unsafe(flag, f"after a substitution {_REFUSED[flag]}")
        elif letter == "y":
            rest = self._delimited(regex=False, parts=2)
        elif letter in (":", "b", "t", "T"):
            rest = self._take(_LABEL) or ""
            rest = rest.strip() if letter == ":" or not rest else f" {rest.strip()}"
        elif letter in ("l", "q", "Q"):
            rest = self._take(_NUMBER) or ""
        elif letter and letter in "}=dDFgGhHnNpPxz":
            rest = ""
        else:
            self._position -= 1
            raise self._not_understood("a command")
        self._need(_END_OF_COMMAND, "the end of the command")
        return letter + rest

    def _delimited(self, *, regex: bool, parts: int) -> str:
        """`/A/` or `/A/B/`, with any delimiter. If A is a `regex`, a bracket in it may hold the delimiter."""
        delimiter = self._next()
        if delimiter not in _DELIMITERS:
            self._position -= 1
            raise self._not_understood("a delimiter such as / or |")
        pieces = [self._pieces(delimiter, regex=regex and part == 0) for part in range(parts)]
        if any(piece[0] == "[" for part in pieces for piece in part):
            escaped = f"\\{delimiter}"
            if delimiter in _SPECIAL and any(escaped in part for part in pieces):
                raise unsafe(escaped, "means different things to different versions of sed; use another delimiter")
            pieces = [[delimiter if piece == escaped else piece for piece in part] for part in pieces]
            delimiter = next(self._spare, "")
            if not delimiter:
                raise Unsafe("the sed script cannot be checked: it holds every character that could be a delimiter")
        return delimiter + "".join("".join(part) + delimiter for part in pieces)

    def _pieces(self, delimiter: str, *, regex: bool) -> list[str]:
        """The characters, escapes and brackets up to the delimiter, which is passed over."""
        pieces = []
        while not self._text.startswith(delimiter, self._position):
            if regex and self._text.startswith("[", self._position):
                pieces.append(self._need(_BRACKET, "a bracket that is closed"))
            elif regex and self._text.startswith("\\\n", self._position):
                raise self._not_understood("\\n, in place of a line break,")
            else:
                pieces.append(self._need(_PIECE, f"a closing {delimiter}"))
        self._position += 1
        return pieces


def read_script(text: str) -> str:
    """The same script, in a form that every version of sed reads alike. Raises Unsafe."""
    if len(text) > _MAX_SCRIPT or "\0" in text:
        raise Unsafe(f"the sed script cannot be checked: it is over {_MAX_SCRIPT:,} characters, or is not text")
    return "\n".join(_Script(text).commands())


def _sed(request: GuardRequest, arguments: Arguments) -> list[str] | None:
    scripts = [
        request.checkable_contents(use.values[0]).removesuffix("\n") if use.option.name == "--file" else use.values[0]
        for use in arguments.options
        if use.option.name in ("--expression", "--file")
    ]
    files = arguments.operands
    for name in arguments.values("--file"):
        if not request.resolve(name).status:
            raise unsafe(name, "does not exist")
    if not scripts:
        if not files:
            return None
        scripts, files = files[:1], files[1:]
    request.reads(*files)
    options = arguments.option_words("--expression", "--file")
    if request.flavour == "gnu":
        options.insert(0, "--sandbox")  # sed's own refusal of the same commands, as a second check
    return separated([*options, "-e", read_script("\n".join(scripts))], files)


PROGRAMS = {
    "sed": Program(
        Syntax(
            """-n|--silent|--quiet -e|--expression=SCRIPT -f|--file=FILE -E|-r|--regexp-extended -s|--separate --debug
            -l|--line-length=N -u|--unbuffered -z|--zero-terminated|--null-data -b|--binary --posix --sandbox""",
            {"-i|-I|--in-place": "writes the file; leave it out to print the result"},
        ),
        _sed,
        allows=[
            "sed -n '1,2p;$p' README.md",
            "sed README.md -ne /TODO/,+1p --expr=1=",
            "sed -E 's/(a+)|[/]/<\\1>/2g; y/ab/ba/' data/words.txt",
            "sed 's|[^/]*$|w marker|;s/a\\/[b]/e/' SHA256SUMS",
            "sed -n '/def/{n;s/^ *//p}' src/app.py",
            "sed ':a;N;$!ba;s/\\n/ /g' notes.txt",
            "sed '1a w marker; e ls' notes.txt",
            "sed -e '$i\\' -e '  r .env' -e '0~2!d # w marker' notes.txt",
            "sed -s -n '\\,a,I!F;2q5' -- -o.txt notes.txt",
            "sed 's/[[:alpha:][]/x/' notes.txt",
            "sed '' notes.txt",
            "sed '#note\n1p' notes.txt",
        ],
        refuses=[
            "sed p .env",
            "sed -e p env-link",
            "sed .env -ne p",
            "sed -f .env notes.txt",
            "sed -f - notes.txt",
            "sed -f missing notes.txt",
            "sed -ni p notes.txt",
            "sed p notes.txt --in-pl=.bak",
            "sed 'w marker' notes.txt",
            "sed '1!{$ W marker\n}' notes.txt",
            "sed 's/a/b/gw marker' notes.txt",
            "sed 's/[/]/b/ w marker' notes.txt",
            "sed 's/.*/ls/e' notes.txt",
            "sed '1e ls' notes.txt",
            "sed 'r .env' notes.txt",
            "sed '/a/R.env' notes.txt",
            "sed ':a w marker' notes.txt",
            "sed 'bx;w marker' notes.txt",
            "sed -e 'a text' -e 'w marker' notes.txt",
            "sed 'y/[/]/;w marker' notes.txt",
            "sed 's/a/b' notes.txt",
        ],
    )
}
