"""Pathname expansion, as bash does it with its default options."""

import os
import re
from collections.abc import Iterator, Mapping

from connectonion.shell.budget import Budget
from connectonion.shell.wildcard import Wildcard

_SPECIAL = re.compile(r"[][\\*?!^:.=-]")
_COMPONENT = re.compile(r"([^/]+)(/*)")
_FOLDER_COST = 40
_MATCH_COST = 12  # each match is checked against the secrets afterwards


def escape(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text)


def glob(pattern: str, cwd: str, env: Mapping[str, str], budget: Budget) -> list[str]:
    """The sorted matches, or none if there are none or the pattern holds no wildcard."""
    # Outside a UTF-8 locale `?` is one byte, so each byte has to be one character here.
    encoding = "utf-8" if "utf8" in _locale(env, "LC_CTYPE").lower().replace("-", "") else "ascii"
    pattern = os.fsencode(pattern).decode(encoding, "surrogateescape")
    base = os.fsencode(cwd)
    paths = [b"/" * (len(pattern) - len(pattern.lstrip("/")))]
    expanded = verified = False
    for component, slashes in _COMPONENT.findall(pattern):
        wildcard = Wildcard(component, budget)
        expanded = expanded or wildcard.literal is None
        tail = b"/" * (min(len(slashes), 1) if expanded else len(slashes))
        if wildcard.literal is None:
            paths = [
                path + name + tail
                for path in paths
                for name in _matches(os.path.join(base, path), wildcard, encoding, budget, folders_only=bool(tail))
            ]
        else:
            budget.spend(sum(1 + len(path) // 1024 for path in paths))
            paths = [path + wildcard.literal.encode(encoding, "surrogateescape") + tail for path in paths]
        verified = wildcard.literal is None
    if not expanded:
        return []
    found = [path for path in paths if verified or os.path.lexists(os.path.join(base, path))]
    return _collated([os.fsdecode(path) for path in sorted(found)], _locale(env, "LC_COLLATE"))


def _matches(folder: bytes, wildcard: Wildcard, encoding: str, budget: Budget, folders_only: bool) -> Iterator[bytes]:
    budget.spend(_FOLDER_COST)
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
