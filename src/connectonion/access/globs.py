"""Match paths against the globs and lists of paths that an owner or a caller types."""

import copy
import fnmatch
import os
import re
import sys
from collections.abc import Callable, Iterable

from connectonion.access.known import NOT_THE_PROJECTS_OWN
from connectonion.access.mounts import MountTable
from connectonion.access.paths import by_folder, folders_above, prefixes, real_path, within
from connectonion.core.errors import UserError

_WILDCARD = re.compile(r"[*?\[]")
_GLOB_CHARS, _GLOB_CHOICES = 4096, 64
_BRACES = re.compile(r"(?<!\\)\{([^{},]*(?:,[^{},]*)+)\}")
_IGNORES_CASE = sys.platform == "darwin"


def fold(path: str) -> str:
    """The spelling under which paths are compared: macOS opens `.ENV` as `.env`."""
    return path.lower() if _IGNORES_CASE else path


def name_test(globs: Iterable[str]) -> Callable[[str], object]:
    """A function that tells whether a name matches one of these globs."""
    pattern = "|".join(map(fnmatch.translate, globs)) or "(?!)"
    return re.compile(pattern, re.IGNORECASE if _IGNORES_CASE else 0).match


def expand_braces(pattern: str) -> list[str]:
    """`*.py` and `*.md`, for `*.{py,md}`."""
    done: list[str] = []
    pending = [pattern]
    while pending:
        if len(pattern) > _GLOB_CHARS or len(done) + len(pending) > _GLOB_CHOICES:
            raise UserError(f"A glob may have {_GLOB_CHARS} characters, and {_GLOB_CHOICES} choices in braces.")
        text = pending.pop(0)
        if braces := _BRACES.search(text):
            pending[:0] = [text[: braces.start()] + choice + text[braces.end() :] for choice in braces[1].split(",")]
        else:
            done.append(text)
    return list(dict.fromkeys(done))


class PathGlob:
    """A glob over the names below a folder, in which `**` stands for any number of folders.

    It is matched one name at a time, so no pattern can make it backtrack.
    """

    def __init__(self, pattern: str) -> None:
        parts = pattern.split("/")
        fixed = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts) - 1)
        self.folder = "/".join(parts[:fixed]) or ("/" if pattern.startswith("/") else "")
        self.parts = [part for part in parts[fixed:] if part]
        self.start = self._skipping({0})

    def below(self, folder: str) -> "PathGlob":
        """The same glob below another folder."""
        moved = copy.copy(self)
        moved.folder = folder
        return moved

    def step(self, states: frozenset[int], name: str) -> frozenset[int]:
        """The positions in the pattern after one more name; none if nothing below can match."""
        following = set()
        for position in states - {len(self.parts)}:
            part = self.parts[position]
            if part == "**":
                following.add(position)
            elif fnmatch.fnmatchcase(fold(name), fold(part)):
                following.add(position + 1)
        return self._skipping(following)

    def done(self, states: frozenset[int]) -> bool:
        return len(self.parts) in states

    def _skipping(self, states: set[int]) -> frozenset[int]:
        """These positions, and those after each `**` among them, which may stand for no folder at all."""
        for n, part in enumerate(self.parts):
            if part == "**" and n in states:
                states.add(n + 1)
        return frozenset(states)

    def states_at(self, path: str) -> frozenset[int]:
        """The positions on reaching an absolute path, or the first folder above it that matches."""
        if not within(fold(path), fold(self.folder)):
            return frozenset()
        states = self.start
        for name in filter(None, path[len(self.folder) :].split("/")):
            states = self.step(states, name)
            if self.done(states):
                break
        return states

    def covers(self, path: str) -> bool:
        return self.done(self.states_at(path))


class PathList:
    """The files that a list such as `secrets:` names. A folder stands for all that is in it.

    An item is a path, a glob, or a glob with no slash, which matches that name in any folder. With
    `bare_names_spread`, a plain name counts in each of the project's own folders, as it would in a .gitignore.
    """

    def __init__(
        self, items: Iterable[str], project: str, home: str, mounts: MountTable, *, bare_names_spread: bool = False
    ) -> None:
        self._project = project
        self._bare: set[str] = set()
        self.paths: list[str] = []  # as they were typed, so they may go through links
        self.names: list[str] = []
        self.globs: list[PathGlob] = []
        for item in filter(None, (item.strip() for item in items)):
            for choice in filter(None, dict.fromkeys([item, *expand_braces(item)])):  # a real name may hold braces
                self._add(path := expand_home(choice, home).rstrip("/") or "/", mounts)
                if bare_names_spread and "/" not in path:
                    self._bare.add(fold(path))
        self._tops = [fold(top).rstrip("/") for top in (project, *mounts.aliases(project))] if self._bare else []
        self._name = name_test(self.names)
        self._paths = frozenset(fold(each) for path in self.paths for each in (path, in_real_folder(path)))
        self._names_in = by_folder(self._paths)
        self._above = frozenset(folder for path in self._paths for folder in folders_above(path))

    def __bool__(self) -> bool:
        return bool(self.paths)

    def _add(self, item: str, mounts: MountTable) -> None:
        self.paths.append(os.path.normpath(os.path.join(self._project, item)))  # a real name may hold `[`
        if not _WILDCARD.search(item):
            return
        name = item.removeprefix("**/").removesuffix("/**")
        if "/" not in name and item != f"{name}/**":  # `*.pem`, `**/*.pem` or `**/vault/**`
            self.names.append(name)
            return
        glob = PathGlob(item)
        glob.folder = real_path(os.path.join(self._project, glob.folder))
        if glob.done(glob.start):  # `vault/**`
            self.paths.append(glob.folder)
        else:
            self.globs += [glob.below(folder) for folder in (glob.folder, *mounts.aliases(glob.folder))]

    def covers(self, path: str) -> bool:
        """Whether a real path is on the list, or lies in a folder that is."""
        return bool(self.paths) and (self.covers_by_path(path) or any(map(self.covers_by_name, prefixes(path))))

    def covers_by_path(self, path: str) -> bool:
        is_listed = "/" in self._paths or not self._paths.isdisjoint(prefixes(fold(path)))
        return is_listed or any(glob.covers(path) for glob in self.globs) or self._has_bare_name(fold(path))

    def _has_bare_name(self, path: str) -> bool:
        """Whether a path in the project goes through a listed name, before any folder that is not the project's own."""
        for top in self._tops:
            for name in path[len(top) :].split("/") if path.startswith(f"{top}/") else ():
                if name in self._bare:
                    return True
                if name in NOT_THE_PROJECTS_OWN:
                    break
        return False

    def covers_by_name(self, path: str) -> bool:
        """Whether a path's last name is on the list. `*secret*` does not mean a project kept in `secret-plans`."""
        return bool(self._name(path.rpartition("/")[2])) and not within(self._project, path)

    def leads_to(self, folder: str) -> bool:
        """Whether a path or a glob of the list may name something below a folder."""
        return fold(folder) in self._above or any(glob.states_at(folder) for glob in self.globs)

    def suspects_in(self, folder: str) -> Callable[[str], object]:
        """A quick test of the names in a folder that is not itself on the list. It passes every name that is."""
        names = self._bare.union(self._names_in.get(fold(folder).rstrip("/"), ()))
        globs = [(glob, states) for glob in self.globs if (states := glob.states_at(folder))]
        if not names and not globs:
            return self._name
        return lambda name: fold(name) in names or self._name(name) or any(g.done(g.step(s, name)) for g, s in globs)


def expand_home(path: str, home: str) -> str:
    for spelling in ("~", "$HOME", "${HOME}"):
        if path == spelling or path.startswith(spelling + "/"):
            return home + path[len(spelling) :]
    return os.path.expanduser(path)


def in_real_folder(path: str) -> str:
    """The same path with its folder's links resolved. Its last name may still be a link."""
    folder, name = os.path.split(path)
    return os.path.join(real_path(folder), name)
