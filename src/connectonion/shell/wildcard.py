"""Match one name against one component of a glob, as bash does, at a cost that is counted."""

import re
from collections.abc import Callable

Spend = Callable[[int], None]  # takes units of work from a budget, and raises once that is used up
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


class Wildcard:
    """One component of a glob, in which a backslash quotes the next character.

    Matching never backtracks past a star, so the cost is at worst the name's length times the pattern's.
    """

    def __init__(self, pattern: str, spend: Spend) -> None:
        self._spend = spend
        runs = _split_at_stars(pattern, spend)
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
        self._spend(1 + len(run) // 4)
        return all(item == name[at] if isinstance(item, str) else item(name[at]) for at, item in enumerate(run, start))

    def _find(self, run: str | _Run, name: str, start: int, end: int) -> int:
        self._spend(1)
        if isinstance(run, str):
            return name.find(run, start, end)
        return next((at for at in range(start, end - len(run) + 1) if self._fits(run, name, at)), -1)


def _as_text(run: _Run) -> str | _Run:
    characters = [item for item in run if isinstance(item, str)]
    return "".join(characters) if len(characters) == len(run) else run


def _split_at_stars(pattern: str, spend: Spend) -> list[_Run]:
    spend(len(pattern))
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
        elif char == "[" and (bracket := _read_bracket(pattern, position, spend)):
            test, position = bracket
            runs[-1].append(test)
        elif char == "\\" and position < len(pattern):
            runs[-1].append(pattern[position])
            position += 1
        else:
            runs[-1].append(char)
    return runs


def _read_bracket(pattern: str, position: int, spend: Spend) -> tuple[_Test, int] | None:
    """The set that starts after a `[`, and its end. None if it is never closed, which makes the `[` plain text."""
    negated = pattern.startswith(("!", "^"), position)
    position += negated
    members: list[_Test] = []
    while not (members and pattern.startswith("]", position)):
        spend(2)
        member = _MEMBER.match(pattern, position)
        if member is None:
            return None
        members.append(_member_test(member))
        position = member.end()

    def test(char: str) -> bool:
        spend(1 + len(members) // 4)
        return any(member(char) for member in members) != negated

    return test, position + 1


def _member_test(member: re.Match[str]) -> _Test:
    class_name, equivalent, first, last = member.groups()
    if class_name is not None:
        return _CLASSES.get(class_name, lambda char: False)
    low, high = (end[len(end) // 2] for end in (equivalent or first, equivalent or last or first))  # a, \a or [.a.]
    return lambda char: low <= char <= high
