"""Turn words into arguments as bash does by default: variables, word splitting, then globs."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar

from connectonion.core.errors import ConnectOnionError
from connectonion.shell.parse import canonical
from connectonion.shell.tree import Part, Text, TooBig, Word

_BLANKS = re.compile("[ \t\n]+")
_WILDCARD = re.compile(r"[*?[]")
_SPECIAL = re.compile(r"[][\\*?!^:.=-]")
_COMPONENT = re.compile(r"([^/]+)(/*)")
_FOLDER_COST = 40
_MATCH_COST = 12  # each match is checked against the secrets afterwards
_Field = list[tuple[str, bool]]  # pieces of text, and whether each is quoted


# One unit is about a microsecond: looking at one name in a folder.
_UNITS = 350_000


# True while a check runs on the host's event loop, where every other caller waits for it.
on_event_loop = ContextVar("on_event_loop", default=False)


class NeedsThread(ConnectOnionError):
    """A check on the event loop has come to work that may take long, and must start again on a thread."""


class OnlyQuickWork:
    """A block that is left, with no error, once something in it calls `may_take_long`. Every call enters a few."""

    def __enter__(self) -> None:
        self._token = on_event_loop.set(True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        on_event_loop.reset(self._token)
        return kind is NeedsThread


def may_take_long() -> None:
    """Call this before work that grows with what is on the disk, such as listing a folder."""
    if on_event_loop.get():
        raise NeedsThread


class Budget:
    """A bound on the work of checking one line, so that no glob can stall the host."""

    def __init__(self) -> None:
        self._left = _UNITS

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise TooBig(
                "the line expands to too much work (the limit on globs and variables). "
                "Narrow the pattern, or let the program walk the folders, as `grep -r` and `ls -R` do"
            )


class Expander:
    """Expands the words of a command in one working folder. Raises TooBig once the budget is spent.

    `may_list` is asked about the real path of each folder that a glob would look into. A folder that it turns down
    holds no match, as one that bash may not read.
    """

    def __init__(
        self, env: Mapping[str, str], cwd: str, budget: Budget, may_list: Callable[[str], bool] | None = None
    ) -> None:
        self._may_list = may_list
        self._env = env
        self._cwd = cwd
        self.budget = budget
        self.has_looked = False  # True once it has read a variable or a folder, which its results may then reveal

    def arguments(self, words: Iterable[Word]) -> tuple[str, ...]:
        arguments: list[str] = []
        for word in words:
            if isinstance(word, str):
                arguments.append(word)
            else:
                for field in self._split(word):
                    arguments += self._glob(field)
        self.budget.spend(2 * len(arguments))
        return tuple(arguments)

    def text(self, word: Word) -> str:
        """As on the right of an assignment, where nothing is split or globbed."""
        return word if isinstance(word, str) else canonical("".join(map(self._value, word)))

    def _value(self, part: Part) -> str:
        if isinstance(part, Text):
            return part.value
        self.has_looked = True
        value = self._cwd if part.name == "PWD" else self._env.get(part.name, "")
        self.budget.spend(2 + len(value) // 8)
        return value

    def _split(self, parts: tuple[Part, ...]) -> list[_Field]:
        fields: list[_Field] = [[]]
        for part in parts:
            value = self._value(part)
            for index, piece in enumerate([value] if part.quoted else _BLANKS.split(value)):
                if index:
                    fields.append([])
                if piece or part.quoted:
                    fields[-1].append((piece, part.quoted))
        return [field for field in fields if field]

    def _glob(self, field: _Field) -> list[str]:
        if any(not quoted and _WILDCARD.search(text) for text, quoted in field):
            self.has_looked = True
            pattern = "".join(_escape(text) if quoted else text for text, quoted in field)
            if matches := self._paths(pattern):
                return matches
        return [canonical("".join(text for text, _ in field))]

    def _paths(self, pattern: str) -> list[str]:
        """The sorted matches, or none if there are none or the pattern holds no wildcard."""
        env, budget = self._env, self.budget
        # Outside a UTF-8 locale `?` is one byte, so each byte has to be one character here.
        encoding = "utf-8" if "utf8" in _locale(env, "LC_CTYPE").lower().replace("-", "") else "ascii"
        pattern = os.fsencode(pattern).decode(encoding, "surrogateescape")
        base = os.fsencode(self._cwd)
        paths = [b"/" * (len(pattern) - len(pattern.lstrip("/")))]
        expanded = verified = False
        for component, slashes in _COMPONENT.findall(pattern):
            wildcard = _Wildcard(component, budget)
            expanded = expanded or wildcard.literal is None
            tail = b"/" * (min(len(slashes), 1) if expanded else len(slashes))
            if wildcard.literal is None:
                paths = [
                    path + name + tail
                    for path in paths
                    for name in self._names(os.path.join(base, path), wildcard, encoding, folders_only=bool(tail))
                ]
            else:
                budget.spend(sum(1 + len(path) // 1024 for path in paths))
                paths = [path + wildcard.literal.encode(encoding, "surrogateescape") + tail for path in paths]
            verified = wildcard.literal is None
        if not expanded:
            return []
        found = [path for path in paths if verified or self._exists(os.path.join(base, path))]
        return _collated([os.fsdecode(path) for path in sorted(found)], _locale(env, "LC_COLLATE"))

    def _names(self, folder: bytes, wildcard: "_Wildcard", encoding: str, folders_only: bool) -> Iterator[bytes]:
        budget = self.budget
        may_take_long()
        budget.spend(_FOLDER_COST)
        if not self._is_listable(folder):
            return
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    budget.spend(2)
                    if wildcard.matches(entry.name.decode(encoding, "surrogateescape")):
                        budget.spend(_MATCH_COST)
                        if not folders_only or os.path.isdir(entry):
                            yield entry.name
        except OSError:
            return  # bash passes over what it cannot list

    def _exists(self, path: bytes) -> bool:
        return os.path.lexists(path) and self._is_listable(os.path.dirname(path))

    def _is_listable(self, folder: bytes) -> bool:
        return self._may_list is None or self._may_list(os.path.realpath(os.fsdecode(folder)))


def _escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def _locale(env: Mapping[str, str], category: str) -> str:
    return env.get("LC_ALL") or env.get(category) or env.get("LANG") or "C"


def _collated(paths: list[str], name: str) -> list[str]:
    if len(paths) < 2 or name.partition(".")[0] in ("C", "POSIX"):
        return paths
    import locale

    try:
        locale.setlocale(locale.LC_COLLATE, name)  # the host's own locale: a line's prefix cannot reach this
        return sorted(paths, key=locale.strxfrm)
    except (locale.Error, OSError, ValueError):
        return paths  # bash, too, falls back on byte order


_Test = Callable[[str], bool]
_Run = list[str | _Test]  # what lies between two stars: one item for each character

_CLASSES: dict[str, _Test] = {
    "alnum": str.isalnum,
    "alpha": str.isalpha,
    "ascii": str.isascii,
    "blank": lambda char: char in " \t",
    "cntrl": lambda char: char < " " or "\x7f" <= char <= "\x9f",
    "digit": lambda char: "0" <= char <= "9",
    "graph": lambda char: char.isprintable() and char != " ",
    "lower": str.islower,
    "print": str.isprintable,
    "punct": lambda char: char.isprintable() and char != " " and not char.isalnum(),
    "space": lambda char: char in " \t\n\r\f\v",
    "upper": str.isupper,
    "word": lambda char: char.isalnum() or char == "_",
    "xdigit": lambda char: char in "0123456789abcdefABCDEF",
}
_CHARACTER = r"\[\..\.\]|\\.|."
_MEMBER = re.compile(rf"\[:([a-z]{{0,16}}):\]|\[=(.)=\]|({_CHARACTER})(?:-(?!\])({_CHARACTER}))?", re.DOTALL)


class _Wildcard:
    """One component of a glob, in which a backslash quotes the next character.

    Matching never backtracks past a star, so the cost is at worst the name's length times the pattern's.
    """

    def __init__(self, pattern: str, budget: Budget) -> None:
        self._budget = budget
        runs = _split_at_stars(pattern, budget)
        self._matches_hidden = runs[0][:1] == ["."]
        self._runs = [_as_text(run) for run in runs]
        self._shortest = sum(map(len, runs))
        # The name itself, if the pattern turns out to hold no wildcard.
        self.literal = self._runs[0] if len(runs) == 1 and isinstance(self._runs[0], str) else None

    def matches(self, name: str) -> bool:
        if len(name) < self._shortest or (name[0] == "." and not self._matches_hidden):
            return False
        first, last = self._runs[0], self._runs[-1]
        end = len(name) - len(last)
        if len(self._runs) == 1:
            return end == 0 and self._fits(first, name, 0)
        if not (self._fits(first, name, 0) and self._fits(last, name, end)):
            return False
        position = len(first)
        for run in self._runs[1:-1]:
            found = self._find(run, name, position, end)
            if found < 0:
                return False
            position = found + len(run)
        return True

    def _fits(self, run: str | _Run, name: str, start: int) -> bool:
        if isinstance(run, str):
            return name.startswith(run, start)
        self._budget.spend(1 + len(run) // 4)
        return all(item == name[at] if isinstance(item, str) else item(name[at]) for at, item in enumerate(run, start))

    def _find(self, run: str | _Run, name: str, start: int, end: int) -> int:
        self._budget.spend(1)
        if isinstance(run, str):
            return name.find(run, start, end)
        return next((at for at in range(start, end - len(run) + 1) if self._fits(run, name, at)), -1)


def _as_text(run: _Run) -> str | _Run:
    characters = [item for item in run if isinstance(item, str)]
    return "".join(characters) if len(characters) == len(run) else run


def _split_at_stars(pattern: str, budget: Budget) -> list[_Run]:
    budget.spend(len(pattern))
    runs: list[_Run] = [[]]
    position = 0
    while position < len(pattern):
        char = pattern[position]
        position += 1
        if char == "*":
            if runs[-1] or len(runs) == 1:
                runs.append([])
        elif char == "?":
            runs[-1].append(bool)
        elif char == "[" and (bracket := _read_bracket(pattern, position, budget)):
            test, position = bracket
            runs[-1].append(test)
        elif char == "\\" and position < len(pattern):
            runs[-1].append(pattern[position])
            position += 1
        else:
            runs[-1].append(char)
    return runs


def _read_bracket(pattern: str, position: int, budget: Budget) -> tuple[_Test, int] | None:
    """The set that starts after a `[`, and its end. None if it is never closed, which makes the `[` plain text."""
    negated = pattern.startswith(("!", "^"), position)
    position += negated
    members: list[_Test] = []
    while not (members and pattern.startswith("]", position)):
        budget.spend(2)
        member = _MEMBER.match(pattern, position)
        if member is None:
            return None
        members.append(_member_test(member))
        position = member.end()

    def test(char: str) -> bool:
        budget.spend(1 + len(members) // 4)
        return any(member(char) for member in members) != negated

    return test, position + 1


def _member_test(member: re.Match[str]) -> _Test:
    class_name, equivalent, first, last = member.groups()
    if class_name is not None:
        return _CLASSES.get(class_name, lambda char: False)
    low, high = (end[len(end) // 2] for end in (equivalent or first, equivalent or last or first))  # a, \a or [.a.]
    return lambda char: low <= char <= high
