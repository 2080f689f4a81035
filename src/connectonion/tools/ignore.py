"""Tell which files git ignores, from the same files that git reads, through the caller's own view of them.

git is never run in the repository, since a caller may have written its settings, and those can name programs to run.
A caller may have written the patterns too, so they are matched by RE2, which no pattern can stall.
"""

import os
import re
import stat
import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import BinaryIO, NamedTuple

from connectonion.access import git
from connectonion.core.errors import ConnectOnionError
from connectonion.tools import scoped
from connectonion.tools.bounds import Bounds

_FILE_BYTES, _INDEX_BYTES = 1 << 20, 128 << 20
_INDEXES_KEPT = 4
_EXCLUDES_FILE = re.compile(rb'^[ \t]*+excludesfile[ \t]*+=[ \t]*+"?([^"\n#;]*+)', re.IGNORECASE | re.MULTILINE)
_OPEN_CLASS = re.compile(rb"\[[!^]?+\]?+(?:\[:[a-z]++:\]|\\.|[^\]])*+", re.DOTALL)  # all but its closing bracket
_TOKEN = re.compile(rb"(?<![^/])\*\*++(?:/|\Z)|\*++|\?|%b\]?|\\.?|[^*?\[\\]++" % _OPEN_CLASS.pattern, re.DOTALL)
_MEMBER = re.compile(rb"\[:[a-z]+:\]|\\.|.", re.DOTALL)
_ANY_FOLDERS = rb"(?:[^\x00]*/)?"
_IN_A_NAME = rb"[^/\x00]"

_recent_indexes: dict[object, Sequence[bytes]] = {}


class _Patterns:
    """One file of patterns. Paths are matched between two NULs, so that a folder's can all be tried at once."""

    def __init__(self, text: bytes) -> None:
        import re2  # type: ignore[import-untyped]  # here, so that a host which searches nothing never loads it

        options = re2.Options()
        options.encoding, options.log_errors, options.max_mem = re2.Options.Encoding.LATIN1, False, 2 << 20
        self._set = re2.Set.SearchSet(options)
        self._ignores: list[bool] = []  # for each pattern; False for one that starts with `!`
        for line in text.removeprefix(b"\xef\xbb\xbf").splitlines():
            bare = line.rstrip(b" ")
            pattern = line[: len(bare) + 1] if bare.endswith(b"\\") else bare
            if pattern.strip(b"!/") and not pattern.startswith(b"#"):
                with suppress(re2.error, ValueError):  # git matches nothing with a malformed pattern either
                    self._set.Add(_regex(pattern.removeprefix(b"!")))
                    self._ignores.append(not pattern.startswith(b"!"))
        try:
            self._set.Compile()
        except re2.error:  # too many to hold, so nothing is hidden
            self._ignores.clear()

    def verdicts(self, prefix: str, names: Sequence[str]) -> dict[str, bool]:
        """Whether each name that a pattern matches is ignored. A folder's name ends in a slash."""
        if not self._ignores or not self._set.Match(os.fsencode(f"\0{prefix}".join(["", *names]) + "\0")):
            return {}
        matches = ((name, self._set.Match(os.fsencode(f"\0{prefix}{name}\0"))) for name in names)
        return {name: self._ignores[max(found)] for name, found in matches if found}


_patterns_in = lru_cache(32)(_Patterns)


def _regex(pattern: bytes) -> bytes:
    body = pattern.removesuffix(b"/")
    start = b"" if b"/" in body else _ANY_FOLDERS
    end = b"/" if pattern.endswith(b"/") else b"/?"
    return rb"\x00%s%s%s\x00" % (start, _TOKEN.sub(_translate, body.removeprefix(b"/")), end)


def _translate(match: re.Match[bytes]) -> bytes:
    token = match[0]
    if token.startswith(b"*"):
        starts_a_name = match.string[match.start() - 1 : match.start()] in (b"", b"/")
        if token.endswith(b"/"):
            return _ANY_FOLDERS
        if starts_a_name and match.end() == len(match.string):  # `dir/*` must not match `dir/` itself
            return _IN_A_NAME + b"+" if token == b"*" else rb"[^\x00]*" + _IN_A_NAME
        return _IN_A_NAME + b"*"
    if token == b"?":
        return _IN_A_NAME
    if token == b"\\" or _OPEN_CLASS.fullmatch(token):
        raise ValueError("it ends too early")
    if token.startswith(b"["):
        is_negated = token[1:2] in (b"!", b"^")
        members = _MEMBER.sub(_member, token[1 + is_negated : -1])
        return rb"[^%s\x00/]" % members if is_negated else b"[%s]" % members
    return b"".join(rb"\x%02x" % byte for byte in token.removeprefix(b"\\"))


def _member(match: re.Match[bytes]) -> bytes:
    is_range = match[0] == b"-" and match.start() > 0 and match.end() < len(match.string)
    return match[0] if is_range or match[0].startswith(b"[:") else rb"\x%02x" % match[0][-1]


class _Repository:
    """What a repository says for its whole working tree, which starts at the real folder `top`."""

    def __init__(self, scope: Bounds, top: str) -> None:
        self._scope, self.top = scope, top
        pointer = _read(scope, f"{top}/.git").removeprefix(b"gitdir:").strip()
        self._own = os.path.join(top or "/", os.fsdecode(pointer) or ".git")
        self._common = os.path.join(self._own, os.fsdecode(_read(scope, f"{self._own}/commondir").strip()))

    def excludes(self) -> list[bytes]:
        """The user's patterns, and then the repository's."""
        settings = ("~/.config/git/config", "~/.gitconfig", f"{self._common}/config")
        named = [found for path in settings for found in _EXCLUDES_FILE.findall(_read(self._scope, path))]
        users = os.fsdecode(named[-1].strip()) if named else "~/.config/git/ignore"
        return [_read(self._scope, path) for path in (users, f"{self._common}/info/exclude")]

    def tracks(self, real: str) -> bool:
        """Whether git tracks a file, or anything in a folder, whose path then ends in a slash."""
        path, tracked = os.fsencode(real[len(self.top) + 1 :]), self._tracked
        for wanted in {path.removesuffix(b"/"), path}:  # a submodule is listed as a file is
            found = b"".join(tracked[(at := bisect_left(tracked, wanted)) : at + 1])
            if found == wanted or (wanted.endswith(b"/") and found.startswith(wanted)):
                return True
        return False

    @cached_property
    def _tracked(self) -> Sequence[bytes]:
        with suppress(OSError, ConnectOnionError), scoped.open_file(self._scope, f"{self._own}/index") as index:
            return _paths_in(index, _read(self._scope, f"{self._common}/config"))
        return []


def _paths_in(index: BinaryIO, settings: bytes) -> Sequence[bytes]:
    """The sorted paths in git's index. git is shown a copy and nothing else, so it can follow no link of a caller's."""
    status = os.fstat(index.fileno())
    version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    if (paths := _recent_indexes.get(version)) is not None:
        return paths
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.mkdir(f"{folder}/objects")
        # `run_git` looks in the settings only for the kind of hash.
        for name, data in ("HEAD", b"ref: refs/heads/none"), ("config", settings), ("index", index.read(_INDEX_BYTES)):
            with open(f"{folder}/{name}", "wb") as file:
                file.write(data)
        paths = git.run_git(git.Repository(folder, folder, folder), "ls-files", "-z").split(b"\0")[:-1]
    if len(_recent_indexes) >= _INDEXES_KEPT:
        _recent_indexes.clear()
    _recent_indexes[version] = paths
    return paths


class Ignore(NamedTuple):
    """The rules that hold in one folder. Outside a repository there are none."""

    scope: Bounds
    repository: _Repository | None = None
    files: tuple[tuple[str, _Patterns], ...] = ()  # each with the real folder that it is for; a later one decides
    is_all_ignored: bool = False  # the folder is ignored, and was entered for the tracked files in it

    @classmethod
    def above(cls, scope: Bounds, real: str) -> "Ignore | None":
        """The rules that a real folder inherits. None if git ignores the folder itself."""
        ignore, here = cls(scoped.for_settings(scope)), ""
        for name in real.split("/")[1:]:
            has_git = scoped.exists(ignore.scope, f"{here}/.git")
            ignore = ignore.entering(here, has_git=has_git, has_patterns=True)
            ignore = ignore._replace(is_all_ignored=bool(ignore.matching(here, [f"{name}/"])))
            here += f"/{name}"
        return None if ignore.is_all_ignored and not scoped.exists(ignore.scope, f"{here}/.git") else ignore

    def entering(self, real: str, *, has_git: bool, has_patterns: bool) -> "Ignore":
        """These rules, with what a real folder's own `.git` and `.gitignore` add."""
        ignore = self
        if has_git:
            repository = _Repository(self.scope, real)
            ignore = Ignore(self.scope, repository, tuple((real, _patterns_in(t)) for t in repository.excludes() if t))
        if has_patterns and ignore.repository and (text := _read(self.scope, f"{real}/.gitignore")):
            ignore = ignore._replace(files=(*ignore.files, (real, _patterns_in(text))))
        return ignore

    def matching(self, real: str, names: Sequence[str]) -> set[str]:
        """The names in a real folder that the patterns ignore, tracked or not. A folder's name ends in a slash."""
        if self.is_all_ignored:
            return set(names)
        verdicts: dict[str, bool] = {}
        for folder, patterns in self.files:
            verdicts |= patterns.verdicts(f"{real}/"[len(folder) + 1 :], names)
        return {name for name, is_ignored in verdicts.items() if is_ignored}

    def tracks(self, real: str) -> bool:
        return self.repository is not None and self.repository.tracks(real)


def _read(scope: Bounds, path: str) -> bytes:
    """The start of a file, or nothing if it cannot be read."""
    with suppress(OSError, ConnectOnionError):
        if scoped.exists(scope, path, stat.S_ISREG):  # most are missing, and this is the quicker way to find out
            with scoped.open_file(scope, path) as file:
                return file.read(_FILE_BYTES)
    return b""
