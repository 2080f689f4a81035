"""Find a repository, and ask git about its files without trusting it.

A caller may have made the repository, and its settings can name programs to run. So git is given the repository's index
and objects, but its settings come from an empty repository that ships in `empty_repository/`.
"""

import os
import re
import shutil
import stat
from collections.abc import Callable, Sequence
from typing import NamedTuple

from connectonion.access.paths import lstat, prefixes, real_path, within
from connectonion.core.errors import ConnectOnionError
from connectonion.core.quick_work import may_take_long

_EMPTY = os.path.join(os.path.dirname(__file__), "empty_repository")
_SETTINGS_BYTES = 1 << 20
_GIT_SECONDS = 120
_SUBMODULE_MODE = "160000"


class GitError(ConnectOnionError):
    """git is missing, or could not read a repository."""


class Repository(NamedTuple):
    """The real paths of one working tree's repository."""

    top: str  # the working tree; for a bare repository, its own folder
    git_dir: str  # holds this working tree's index and HEAD
    common_dir: str  # holds the objects and settings. It differs from `git_dir` in a linked worktree.


def repository_at(top: str) -> Repository | None:
    """The repository whose working tree starts at this real folder."""
    git_dir = f"{top.rstrip('/')}/.git"
    if os.path.isfile(git_dir):
        git_dir = os.path.join(top, _read(git_dir).removeprefix("gitdir:").strip())
    return repository_in(git_dir, top)


def repository_in(git_dir: str, top: str) -> Repository | None:
    """The repository that is stored in a folder, or None if that folder is not git's."""
    if "\0" in git_dir or not os.path.lexists(f"{git_dir}/HEAD"):
        return None
    common_dir = os.path.join(git_dir, _read(f"{git_dir}/commondir").strip())
    if "\0" in common_dir or not os.path.isdir(f"{common_dir}/objects"):
        return None
    return Repository(top, real_path(git_dir), real_path(common_dir))


def repository_of(path: str) -> Repository | None:
    """The nearest repository whose working tree holds a real path."""
    return next(filter(None, map(repository_at, (*prefixes(path.rstrip("/")), "/"))), None)


def run_git(repository: Repository, *args: str, stdin: bytes = b"", cwd: str | None = None) -> bytes:
    """The output of a git command that only reads the repository's index, objects and refs. Raises GitError.

    With `cwd`, a folder of the working tree, it runs there and can read that tree too.
    """
    import subprocess  # most callers of this module never start git

    may_take_long()
    program = shutil.which("git", path=os.pathsep.join(filter(os.path.isabs, os.get_exec_path())))
    if program is None:
        raise GitError("git is not installed on the host")
    settings = _read(f"{repository.common_dir}/config")
    ids = "sha256" if re.search(r"(?im)^\s*objectformat\s*=\s*sha256", settings) else "sha1"
    refs = "-reftable" if cwd and re.search(r"(?im)^\s*refstorage\s*=\s*reftable", settings) else ""
    environment = {
        "GIT_DIR": repository.git_dir,
        "GIT_COMMON_DIR": f"{_EMPTY}/{ids}{refs}",
        "GIT_OBJECT_DIRECTORY": f"{repository.common_dir}/objects",
        "GIT_SHALLOW_FILE": f"{repository.common_dir}/shallow",
        "GIT_WORK_TREE": repository.top if cwd else "/",
        "GIT_INDEX_FILE": unlockable(f"{repository.git_dir}/index"),
        "GIT_CONFIG_GLOBAL": os.devnull,
        **dict.fromkeys(("GIT_CONFIG_NOSYSTEM", "GIT_NO_REPLACE_OBJECTS", "GIT_NO_LAZY_FETCH"), "1"),
        "GIT_OPTIONAL_LOCKS": "0",
    }
    try:
        done = subprocess.run(
            [program, *args], input=stdin, capture_output=True, cwd=cwd or "/", env=environment, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitError(f"git could not read {repository.top}: {error}") from None
    if done.returncode:
        raise GitError(f"git could not read {repository.top}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def unlockable(index: str) -> str:
    """A spelling of the index's path that git can read, but cannot lock and so will not rewrite.

    `git diff` saves fresh file times in the index whatever GIT_OPTIONAL_LOCKS says, unless it cannot make
    `index.lock`. Leading slashes make the path as long as the system allows, so that the lock's is too long.
    """
    return "/" * (os.pathconf("/", "PC_PATH_MAX") - 1 - len(os.fsencode(index))) + index


def _read(path: str) -> str:
    """The text of a small file of git's. Empty if it is missing, or is a pipe that would wait for ever."""
    try:
        with open(os.open(path, os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return os.fsdecode(file.read(_SETTINGS_BYTES)) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else ""
    except OSError:
        return ""


class _Index(NamedTuple):
    stamp: object
    paths: frozenset[str]  # the tracked files that are of interest, and the folders above them
    submodules: frozenset[str]


class TrackedFiles:
    """Tells which files git tracks, among those whose path in their repository passes `is_of_interest`.

    Being tracked makes some secrets public. So a repository that lies in `writable`, where a caller could have made
    it, counts only if it is the project's own (`trusted`), or a submodule of one that counts.
    """

    def __init__(self, is_of_interest: Callable[[str], object], writable: Sequence[str], trusted: str | None) -> None:
        self._is_of_interest, self._writable, self._trusted = is_of_interest, writable, trusted
        self._indexes: dict[Repository, _Index] = {}

    def path_in_repository(self, path: str) -> str | None:
        """A real path, relative to its working tree, if git tracks it or something below it."""
        repository = self._repository_of(os.path.dirname(path))
        if repository is None:
            return None
        relative = os.path.relpath(path, repository.top)
        return relative if relative in self._index(repository).paths else None

    def stamp(self) -> object:
        """A value that changes when an index does that has been asked about."""
        return [_stamp(repository) for repository in list(self._indexes)]

    def _repository_of(self, folder: str) -> Repository | None:
        nearest = repository_of(folder)
        if nearest is None or nearest.top == self._trusted or not any(within(nearest.top, r) for r in self._writable):
            return nearest
        outer = self._repository_of(os.path.dirname(nearest.top)) if nearest.top != "/" else None
        return nearest if outer and os.path.relpath(nearest.top, outer.top) in self._index(outer).submodules else outer

    def _index(self, repository: Repository) -> _Index:
        index, stamp = self._indexes.get(repository), _stamp(repository)
        if index is None or index.stamp != stamp:
            try:
                lines = os.fsdecode(run_git(repository, "ls-files", "-z", "--stage")).split("\0") if stamp else []
            except GitError:
                lines = []  # nothing counts as tracked, which hides more
            paths = filter(self._is_of_interest, (line.partition("\t")[2] for line in lines))
            submodules = frozenset(line.partition("\t")[2] for line in lines if line.startswith(_SUBMODULE_MODE))
            index = _Index(stamp, frozenset(above for path in paths for above in prefixes(path)), submodules)
            self._indexes[repository] = index
        return index


def _stamp(repository: Repository) -> tuple[int, int, int] | None:
    status = lstat(f"{repository.git_dir}/index")
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status and stat.S_ISREG(status.st_mode) else None
