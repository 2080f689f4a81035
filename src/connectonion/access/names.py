"""Test a file's name against the lists in `known.py`, in any case and with any backup's ending."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from itertools import groupby

from connectonion.access import known
from connectonion.access.globs import name_test

_WILDCARD = re.compile(r"[*?]|\[[^\]]+\]")
_BACKUP_ENDING = re.compile("|".join(map(fnmatch.translate, known.BACKUP_ENDINGS)), re.IGNORECASE)
_NAMES_KEPT = 1 << 12
_expressions: list[Callable[[], re.Pattern[str]]] = []  # each is compiled when it is first called


def _with_backups(globs: Iterable[str]) -> str:
    """A regular expression for these names, and for the names that editors and people give to copies of them."""

    def choice(globs: Iterable[str]) -> str:
        return "|".join(fnmatch.translate(glob)[:-2] for glob in globs)  # without the mark for the end

    return f"(?i)[.#]?(?:{choice(globs)})(?:{choice(known.BACKUP_ENDINGS)})*"


def _fixed_parts(globs: Iterable[str]) -> str:
    """A regular expression for a few texts in lower case. Any name that matches a glob holds one of them."""
    parts: list[str] = []
    for pieces in sorted((_WILDCARD.split(glob.lower()) for glob in globs), key=lambda pieces: len("".join(pieces))):
        if not any(part in piece for part in parts for piece in pieces):
            parts.append(max(pieces, key=len))
    # Grouped by their first characters, which makes the search twice as quick.
    groups = groupby(sorted(parts), lambda part: part[:1])
    return "|".join(f"{re.escape(first)}(?:{'|'.join(re.escape(p[1:]) for p in group)})" for first, group in groups)


def _test_for(*globs: str) -> Callable[[str], bool]:
    """A function that tells whether a name matches one of the globs.

    A walk asks about every name, and the whole expression is slow both to compile and to try. So it is used only for
    a name that holds some glob's fixed part, or that is not ASCII, where `lower` and `re` fold case differently.
    """
    has_fixed_part = re.compile(_fixed_parts(globs)).search
    expression = cache(lambda: re.compile(_with_backups(globs)))
    _expressions.append(expression)
    matches = lru_cache(_NAMES_KEPT)(lambda name: bool(expression().fullmatch(name)))
    return lambda name: False if name.isascii() and not has_fixed_part(name.lower()) else matches(name)


def originals(name: str) -> list[str]:
    """The names of which this one may be a backup's, as `.db.yml.swp` is of `db.yml`."""
    found = []
    while (ending := _BACKUP_ENDING.search(name)) and (name := name[: ending.start()]):
        found += [name, name[1:]] if name[0] in ".#" and name[1:] else [name]
    return [each for each in found if each.strip(".")]


def compile_all() -> None:
    for expression in _expressions:
        expression()


_SECRET_GLOBS = (known.OWN_FOLDER, *known.NAMES, *known.FILE_NAMES, *known.KEY_NAMES, *known.UNLESS_TRACKED)

# Passes every name that is on a shipped list, and those of git's folders, which can hold versions of secrets.
is_suspect = _test_for(*_SECRET_GLOBS, *known.IN_FOLDER, "*.git")
is_secret_name = _test_for(*known.NAMES)
is_secret_file_name = _test_for(*known.FILE_NAMES)
is_key_name = _test_for(*known.KEY_NAMES)
is_secret_unless_tracked = _test_for(*known.UNLESS_TRACKED)
is_harmless_name = name_test(known.HARMLESS_NAMES)
