"""Turn words into arguments as bash does by default: variables, word splitting, then globs."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from connectonion.core.quick_work import may_take_long
from connectonion.shell.tree import Part, Text, TooBig, Word
from connectonion.shell.wildcard import Wildcard
from connectonion.shell.words import canonical

_BLANKS = re.compile("[ \t\n]+")
_WILDCARD = re.compile(r"[*?[]")
_SPECIAL = re.compile(r"[][\\*?!^:.=-]")
_COMPONENT = re.compile(r"([^/]+)(/*)")
_FOLDER_COST = 40
_MATCH_COST = 12  # each match is checked against the secrets afterwards
_Field = list[tuple[str, bool]]  # pieces of text, and whether each is quoted


# One unit is about a microsecond: looking at one name in a folder.
_UNITS = 350_000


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
        """Expand a word as on the right of an assignment, where nothing is split or globbed."""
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
            wildcard = Wildcard(component, budget.spend)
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

    def _names(self, folder: bytes, wildcard: Wildcard, encoding: str, folders_only: bool) -> Iterator[bytes]:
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
