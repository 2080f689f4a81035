"""Find the files that match a caller's glob, and keep count of what the walk skipped."""

import errno
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import compress
from operator import attrgetter

from connectonion.access.globs import PathGlob, expand_braces, name_test
from connectonion.access.secrets import SecretError
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.tools import scoped
from connectonion.tools.bounds import AccessError, Bounds
from connectonion.tools.ignore import Ignore
from connectonion.tools.scoped import Folder
from connectonion.tools.skipped import OUT_OF_BOUNDS, SECRET, Reason, Skipped

_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_POSIX_CLASS = re.compile(r"\[:[a-z]+:\]")
_BRACKET = re.compile(r"\[[*?\[]\]|(\[)")  # an escape in fnmatch's form, or the start of a class
_IGNORED = Reason("path that git ignores", "paths that git ignores", " (ignored=true includes them)")
_UNREADABLE = Reason("path that cannot be read", "paths that cannot be read")
_NAME = attrgetter("name")

Found = tuple[Folder, list[os.DirEntry[str]]]  # matching entries of a folder, which stays open until the next item


class _Glob:
    """A caller's glob. Brackets are a class, and also match themselves, as in a web project's `app/[id]/page.tsx`."""

    def __init__(self, pattern: str) -> None:
        if found := _POSIX_CLASS.search(pattern):
            raise UserError(f"A glob takes no class such as `{found[0]}`. Write a range, such as [0-9] or [a-z].")
        pattern = _ESCAPED.sub(lambda escape: f"[{escape[1]}]" if escape[1] in "*?[" else escape[1], pattern)
        as_text = _BRACKET.sub(lambda bracket: "[[]" if bracket[1] else bracket[0], pattern)
        self._readings = [PathGlob(each) for each in dict.fromkeys([pattern.replace("[^", "[!"), as_text])]
        self._parts = tuple(tuple(glob.parts) for glob in self._readings)
        glob = self._readings[0]
        self.folder, self.start, self._end = glob.folder, glob.start, len(glob.parts)
        # In `**/NAME`, the usual ending, every folder leads back to the same two parts.
        self._last_states = frozenset({self._end - 2, self._end - 1}) if glob.parts[-2:-1] == ["**"] else None
        self.is_one_path = not any(mark in pattern for mark in "*?[")

    def step(self, states: frozenset[int], name: str) -> frozenset[int]:
        """The parts of the glob that a name inside this folder may match."""
        if states == self._last_states:
            return states
        return frozenset().union(*(glob.step(states, name) for glob in self._readings)) - {self._end}

    def last_name_test(self, states: frozenset[int]) -> Callable[[str], object]:
        return _last_name_test(self._parts, states)


class Walk:
    """One call's walks. They enter no link, no `.git` and no secret, and with `ignored` false nothing ignored."""

    def __init__(self, scope: Bounds, *, ignored: bool, names_only: bool = False) -> None:
        self._scope, self._includes_ignored, self._names_only = scope, ignored, names_only
        self._skipped = Skipped()
        self._noted: set[str] = set()  # each choice of `{a,b}` has a walk of its own, which meets the same paths

    def notes(self) -> bytes:
        return self._skipped.notes("skipped")

    def find(self, path: str, pattern: str) -> Iterator[Found]:
        """What matches a glob that starts at `path`, in order."""
        # A folder that only the pattern names may be missing.
        if path != "." and not scoped.readable(self._scope, path, names_only=self._names_only).is_folder:
            raise UserError(f"`{printable(path)}` is not a folder.")
        for choice in expand_braces(pattern):
            glob = _Glob(choice)
            start = glob.folder if path == "." or choice.startswith(("/", "~/")) else os.path.join(path, glob.folder)
            try:
                root = Folder.open(self._scope, start, names_only=self._names_only)
            except (FileNotFoundError, NotADirectoryError):
                continue
            with root:
                wants_all = self._includes_ignored or glob.is_one_path
                yield from self._below(
                    root, glob, glob.start, None if wants_all else Ignore.above(self._scope, root.real)
                )

    def skip(self, path: str, error: Exception) -> None:
        """Go on without an entry that raised this, or raise it again if the fault is not the entry's."""
        if isinstance(error, SecretError):
            self._skip(path, SECRET)
        elif isinstance(error, AccessError):
            self._skip(path, OUT_OF_BOUNDS)
        elif not isinstance(error, OSError) or error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise error
        elif not isinstance(error, FileNotFoundError):
            self._skip(path, _UNREADABLE)

    def _skip(self, path: str, why: Reason) -> None:
        # Every project has a `.co`, which is no more a part of it than `.git` is.
        if os.path.basename(path) != ".co" and path not in self._noted:
            self._noted.add(path)
            self._skipped.add(path, why)

    def _below(self, folder: Folder, glob: _Glob, states: frozenset[int], ignore: Ignore | None) -> Iterator[Found]:
        """The matches in a folder and below it. `states` are the parts of the glob that a name here may match."""
        entries = folder.entries()
        names = [entry.name for entry in entries]
        found = list(compress(entries, map(glob.last_name_test(states), names)))
        folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        below = {name: after for name in folders if name != ".git" and (after := glob.step(states, name))}
        ignored: set[str] = set()
        if ignore:
            ignore = ignore.entering(folder.real, has_git=".git" in names, has_patterns=".gitignore" in names)
        if ignore and ignore.repository:
            spelt = {entry.name: entry.name for entry in found} | {name: f"{name}/" for name in folders}
            wanted = sorted({*below, *map(_NAME, found)})
            ignored = ignore.matching(folder.real, [spelt[name] for name in wanted])
            skipped = {name.rstrip("/") for name in ignored if not ignore.tracks(f"{folder.real}/{name}")}
            for name in sorted(skipped):
                self._skip(folder.prefix + name, _IGNORED)
                below.pop(name, None)
            found = [entry for entry in found if entry.name not in skipped]
        start = 0
        for name, after in below.items():
            end = bisect_right(found, name, start, key=_NAME)
            if end > start:
                yield folder, found[start:end]
            start, inner = end, ignore._replace(is_all_ignored=True) if ignore and f"{name}/" in ignored else ignore
            try:
                with folder.open_folder(name) as child:
                    yield from self._below(child, glob, after, inner)
            except Exception as error:
                self.skip(folder.prefix + name, error)
                yield folder, []  # so that a walk which skips everything can still be stopped
        yield folder, found[start:]


@lru_cache(64)
def _last_name_test(readings: tuple[tuple[str, ...], ...], states: frozenset[int]) -> Callable[[str], object]:
    """Whether a name completes the glob. It is asked of every entry, so it is one regular expression."""
    last = [parts[n] for parts in readings for n in states if n < len(parts) and set(parts[n + 1 :]) <= {"**"}]
    return bool if "*" in last else name_test(last)


def leads_up(pattern: str) -> bool:
    """Whether a glob could name something outside the folder that it starts in."""
    choices = (_ESCAPED.sub(r"\1", choice) for choice in expand_braces(pattern))
    return any(choice.startswith(("/", "~/")) or ".." in choice.split("/") for choice in choices)
