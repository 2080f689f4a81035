"""Where state lives, and how it is kept: locked, atomic, versioned files.

Paths are plain strings here, since `pathlib` is too slow to import on the path of `co call`.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Generic, TypeVar

from connectonion.core.errors import UserError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

# File times advance in clock ticks, so a second edit within one tick can look like no edit.
_TICK_NS = 20_000_000
_NO_HOME = "/nonexistent"  # as Debian names it for system users


def user_dir() -> str:
    """`~/.co`. For a user with no home it is a path where nothing is found, and nothing can be made."""
    home = os.path.expanduser("~")
    return os.path.join(home if os.path.isabs(home) else _NO_HOME, ".co")


def require_home() -> None:
    if user_dir().startswith(_NO_HOME + "/"):
        raise UserError("this user has no home folder. Set HOME to the full path of a folder that it may write.")


def find_project(start: StrPath = ".") -> str | None:
    """The nearest folder upwards that holds `.co/`, as far as a git root. The home folder's does not count."""
    folder = os.path.realpath(start)
    own = os.path.realpath(user_dir())
    while True:
        candidate = os.path.join(folder, ".co")
        if os.path.isdir(candidate) and os.path.realpath(candidate) != own:
            return folder
        if folder == "/" or os.path.lexists(os.path.join(folder, ".git")):
            return None
        folder = os.path.dirname(folder)


def require_project() -> str:
    project = find_project()
    if project is None:
        raise UserError(
            "no project here or in a folder above, up to a git root. Go to one that has .co/, or run: co init"
        )
    return project


def make_private_dir(folder: str) -> None:
    """As `os.makedirs`, which would leave the folders on the way open to other users."""
    if not os.path.isdir(folder):
        if folder.startswith(_NO_HOME + "/"):
            require_home()
        make_private_dir(os.path.dirname(os.path.abspath(folder)))
        os.makedirs(folder, 0o700, exist_ok=True)


class NewFile:
    """A file that is written under a temporary name, and takes its real one only once it is whole."""

    def __init__(self, path: StrPath, mode: int) -> None:
        self.path = os.path.realpath(path)
        self.temporary = os.path.join(os.path.dirname(self.path), f".{os.urandom(8).hex()}.part")
        self.file = open(os.open(self.temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")  # noqa: SIM115

    def finish(self, *, suffix: str = "", replace: bool = True, waits_for_disk: bool = True) -> None:
        """Give it its name, after an `fsync` if `waits_for_disk`. Without `replace`, may raise FileExistsError."""
        self.file.flush()
        if waits_for_disk:
            os.fsync(self.file.fileno())
        (os.replace if replace else os.link)(self.temporary, self.path + suffix)

    def close(self) -> None:
        """Remove the temporary name, and so the file unless it was finished."""
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            os.unlink(self.temporary)


def write_atomic(path: StrPath, data: bytes, mode: int = 0o600, *, replace: bool = True) -> bool:
    """Readers see the old file or the new one, whole. With `replace=False`, says False if one exists."""
    path = os.path.realpath(path)
    try:
        make_private_dir(os.path.dirname(path))
        with closing(NewFile(path, mode)) as new:
            new.file.write(data)
            new.finish(replace=replace)
    except OSError as error:
        if not replace and os.path.lexists(path):
            return False
        raise UserError(f"cannot write {path}: {error.strerror}. Nothing was changed.") from None
    return True


@contextmanager
def locked(path: StrPath, timeout: float | None = None) -> Iterator[None]:
    """Hold the lock that every editor of `path` takes, across threads and processes."""
    folder, name = os.path.split(os.path.abspath(path))
    try:
        make_private_dir(folder)
        lock = os.open(os.path.join(folder, f".{name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UserError(f"cannot lock {path}: {error.strerror}. Nothing was changed.") from None
    try:
        if timeout is None:
            fcntl.flock(lock, fcntl.LOCK_EX)
        elif not try_lock(lock, timeout):
            raise UserError(f"another command has held the lock of {path} for {timeout:g} s")
        yield
    finally:
        os.close(lock)


def try_lock(descriptor: int, timeout: float) -> bool:
    """Lock an open file, unless somebody else holds it for longer than `timeout`."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)


def read_json(path: StrPath, version: int = 1) -> dict[str, Any]:
    """A stored object, which always carries its format's `version`. A missing file is an empty one."""
    try:
        with open(path, "rb") as file:
            stored = json.load(file)
    except FileNotFoundError:
        return {"version": version}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). Mend it, or move it away to start afresh.") from None
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        raise UserError(f"{path} is damaged (it has no version). Mend it, or move it away to start afresh.")
    if stored["version"] > version:
        raise UserError(f"{path} has format {stored['version']}, from a newer release. Upgrade connectonion-exec.")
    return stored


@contextmanager
def edit_json(path: StrPath, version: int = 1) -> Iterator[dict[str, Any]]:
    """Read, change and replace a stored object under its lock. An exception leaves the file alone."""
    with locked(path):
        stored = read_json(path, version) | {"version": version}
        yield stored
        write_atomic(path, json.dumps(stored, indent=2).encode() + b"\n")


class Watched(Generic[T]):
    """What `load` makes of some files or folders, made again only after one of them has changed."""

    def __init__(self, paths: Iterable[StrPath], load: Callable[[], T]) -> None:
        self._paths = [os.fspath(path) for path in paths]
        self._load = load
        self._cached: tuple[list[tuple[int, int, int]], T] | None = None

    def get(self) -> T:
        stamps = list(map(_stamp, self._paths))
        cached = self._cached
        if cached and cached[0] == stamps:
            return cached[1]
        now = time.time_ns()
        value = self._load()
        settled = all(abs(now - changed) > _TICK_NS for changed, _, _ in stamps)
        self._cached = (stamps, value) if settled else None
        return value


def _stamp(path: str) -> tuple[int, int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        return (0, 0, -(error.errno or 0))
    return (status.st_ctime_ns, status.st_ino, status.st_size)
