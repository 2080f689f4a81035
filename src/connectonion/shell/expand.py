"""Words to arguments: variables, word splitting, then globs."""

import re
from collections.abc import Iterable, Mapping

from connectonion.shell import glob
from connectonion.shell.budget import Budget
from connectonion.shell.tree import Part, Text, Word
from connectonion.shell.words import canonical

_BLANKS = re.compile("[ \t\n]+")
_WILDCARD = re.compile(r"[*?[]")
_Field = list[tuple[str, bool]]  # pieces of text, and whether each is quoted


class Expander:
    """Expands in one working folder. Raises TooBig once the budget is spent."""

    def __init__(self, env: Mapping[str, str], cwd: str, budget: Budget) -> None:
        self._env = env
        self._cwd = cwd
        self.budget = budget
        self.has_looked = False  # at a variable or a folder, so its results tell something about the host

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
            pattern = "".join(glob.escape(text) if quoted else text for text, quoted in field)
            if matches := glob.glob(pattern, self._cwd, self._env, self.budget):
                return matches
        return [canonical("".join(text for text, _ in field))]
