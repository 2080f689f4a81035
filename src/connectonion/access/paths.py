"""Follow a path the way the kernel will for the command, which is not how it would for the host.

`os.path.realpath` would read `/proc/self` as the host, and would not say which links it went through.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from connectonion.core.errors import ConnectOnionError
from connectonion.core.quick_work import may_take_long

_MAX_LINKS = 64  # more than any kernel follows
_QUICK_LOOKS = 64
_OWN = "/proc/self"
_MAGIC_LINK = re.compile(r"/proc/(self|\d+)(?:/task/[^/]+)?/(cwd|root|fd/[^/]+|map_files/[^/]+)\Z")
_OWN_STREAMS = frozenset({"fd/0", "fd/1", "fd/2"})

Look = Callable[[str], tuple[os.stat_result | None, str | None]]  # a real path's status, and its text if it is a link


class UnknowableError(ConnectOnionError):
    """The path goes through another process's files, so where it ends cannot be told from here."""


class Resolved(NamedTuple):
    """Where a path leads."""

    path: str  # absolute, with no link in it; the command's own /proc folder stays `/proc/self`
    links: tuple[str, ...]  # where each link that was followed lies
    status: os.stat_result | None  # None: missing, or the command's own

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)

    @property
    def is_own(self) -> bool:
        """Whether it belongs to whichever process opens it, as `/proc/self/...` and `/dev/fd/...` do."""
        return within(self.path, _OWN) or within(self.path, "/dev/fd")


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def prefixes(path: str) -> Iterator[str]:
    """For `a/b/c`: `a/b/c`, `a/b` and `a`."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def nearest(path: str, paths: Container[str]) -> str | None:
    """The longest of a path's prefixes that is among `paths`. It is much quicker than a search of `prefixes`."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return path or None


def folders_above(path: str) -> list[str]:
    """For `/a/b/c`: `/a/b`, `/a` and `/`."""
    return [*prefixes(path.rpartition("/")[0]), "/"]


def outermost(paths: set[str]) -> set[str]:
    """Those of these absolute paths that lie in no other."""
    return {"/"} if "/" in paths else {path for path in paths if paths.isdisjoint(prefixes(path.rpartition("/")[0]))}


def by_folder(paths: Iterable[str]) -> Mapping[str, Collection[str]]:
    """The last names of some paths, in order, by the folder that each is in. The outermost folder's key is empty."""
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        folder, _, name = path.rpartition("/")
        names[folder][name] = None
    return dict(names)


def scan_folder(folder: str) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, in the order that the system lists them. None if it cannot be read."""
    with suppress(OSError), os.scandir(folder) as listing:
        yield from listing


def resolve(path: str, cwd: str | None, look: Look | None = None) -> Resolved:
    """Where a path leads for a command in `cwd`, which is None while that folder itself is being resolved.

    `look` is for the files of a view. Raises UnknowableError.
    """
    look = look or _look_on_machine
    pending = path.split("/")[::-1]
    here = "" if path.startswith("/") else _real_cwd(cwd, look)
    links: list[str] = []
    status, looks = None, 0
    while pending and len(links) < _MAX_LINKS:
        name = pending.pop()
        if name in ("", "."):
            continue
        parent = here
        here = here.rpartition("/")[0] if name == ".." else f"{here}/{name}"
        if here.startswith("/proc/") and (own := _as_the_command_sees(here, cwd, look, last=not pending)) is not None:
            here, status = own, None
            continue
        if (looks := looks + 1) == _QUICK_LOOKS:
            may_take_long()
        status, target = look(here or "/")
        if target:
            links.append(here)
            pending += target.split("/")[::-1]
            here, status = "" if target.startswith("/") else parent, None
    resolved = Resolved(here or "/", tuple(links), status)
    return resolved if status or resolved.is_own else resolved._replace(status=look(resolved.path)[0])


def real_path(path: str) -> str:
    """As `os.path.realpath`, for a link that anyone may have made. One that cannot be followed stays as it is.

    It may have just been removed, lead into another user's process, or start a chain that no kernel would follow.
    """
    try:
        return os.path.realpath(path)
    except (OSError, RecursionError):
        return os.path.abspath(path)


def lstat(path: str) -> os.stat_result | None:
    """A file's status, or None if it has none. Raises UnknowableError for a path that is too long to ask about."""
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        # A command can still reach such a file through links, so it must not count as missing.
        if len(path) >= 1024 and len(os.fsencode(path)) >= os.pathconf("/", "PC_PATH_MAX"):
            raise UnknowableError from None
        return None


def _look_on_machine(path: str) -> tuple[os.stat_result | None, str | None]:
    if (status := lstat(path)) and stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            return status, os.readlink(path)
    return status, None


def _real_cwd(cwd: str | None, look: Look) -> str:
    if cwd is None:
        raise UnknowableError
    return resolve(cwd, None, look).path.rstrip("/")


def _as_the_command_sees(path: str, cwd: str | None, look: Look, *, last: bool) -> str | None:
    """Where a path under /proc leads, or None if it is the same for every process."""
    if path == "/proc/thread-self":
        return f"{_OWN}/task/self"
    magic = _MAGIC_LINK.match(path)
    if not magic:
        return path if within(path, _OWN) else None
    process, link = magic.groups()
    if process == "self":
        if link == "root":
            return ""
        if link == "cwd":
            return _real_cwd(cwd, look)
        if link in _OWN_STREAMS and last:
            return path
    raise UnknowableError
