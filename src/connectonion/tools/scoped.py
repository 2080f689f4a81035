"""Open, walk and replace files for a caller, inside its scope.

A caller who can write may swap any folder for a link between a check and its use. So a path is first resolved and
judged, and then opened through the caller's root, following no link: what is opened is what was judged, or it fails.
Everything here blocks. It raises AccessError or SecretError for a refusal, and OSError with the caller's own path.
"""

import errno
import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import filterfalse, takewhile
from operator import attrgetter
from typing import BinaryIO, Self

from connectonion.access.paths import Resolved, UnknowableError, prefixes
from connectonion.access.root import MACHINE, PASS_THROUGH
from connectonion.access.rules import KEY_BYTES
from connectonion.access.secrets import SecretError, secret_error
from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.tools import replace
from connectonion.tools.bounds import AccessError, Bounds, OpenScope
from connectonion.tools.replace import FILE_FLAGS, Place, Stamp

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW
_DEEPEST = 200  # a walk holds a descriptor for each level
_ATTEMPTS = 3


def readable(scope: Bounds, path: str, *, names_only: bool = False) -> Resolved:
    """Where a path leads, if the caller may read that, or with `names_only` list it.

    A path is absolute, under `~`, or relative to the project.
    """
    resolved = _resolve(scope, path)
    if why := (scope.why_unlisted if names_only else scope.why_unreadable)(resolved.path):
        raise AccessError(path, why)
    return resolved


def open_file(scope: Bounds, path: str) -> BinaryIO:
    """A regular file, open for reading."""
    return open(open_descriptor(scope, path), "rb")


def open_descriptor(scope: Bounds, path: str) -> int:
    """As `open_file`, for a caller that closes the descriptor itself."""
    for _ in range(_ATTEMPTS):  # an editor may save the file between the check and the opening
        resolved = readable(scope, path)
        with _named(path):
            if resolved.is_own:  # such as /proc/mounts
                fd = scope.secrets.open(resolved.path, "/")
            else:
                if resolved.status:
                    _require_regular(resolved.status, path)  # opening a device can set it going
                fd = _open(scope, resolved.path, FILE_FLAGS)
        status = os.fstat(fd)
        is_same = resolved.is_own or (resolved.status and os.path.samestat(status, resolved.status))
        if is_same and stat.S_ISREG(status.st_mode):
            return fd
        os.close(fd)
        _require_regular(status, path)
    raise UserError(f"`{printable(path)}` kept changing while it was being opened. Try again.")


class Folder:
    """An open folder that the caller may list. Use it as a context manager."""

    def __init__(
        self, scope: Bounds, real: str, path: str, open_it: Callable[[], int], *, names_only: bool = False
    ) -> None:
        self.prefix = "" if path in ("", ".") else path.rstrip("/") + "/"  # before a name, as the caller would write it
        self._scope, self.real, self._names_only, self._depth = scope, real.rstrip("/"), names_only, 0
        self._mask_device = scope.root.mask_device
        self._test: Callable[[str], object] | None = None  # made when it is first needed
        self._plain: Container[str] = ()  # names that are known to fail it
        try:
            self._fd = open_it()
        except OSError as error:
            error.filename = path
            raise

    @classmethod
    def open(cls, scope: Bounds, path: str, *, names_only: bool = False) -> Self:
        """With `names_only`, it and the folders in it need only be ones that the caller may list."""
        real = readable(scope, path, names_only=names_only).path
        return cls(scope, real, path, partial(_open, scope, real, _FOLDER), names_only=names_only)

    @classmethod
    def make(cls, scope: Bounds, path: str, mode: int) -> Self:
        """Open a folder that the caller may write. It is made if it is missing, but the one around it is not."""
        real = writable(scope, path)
        with _named(path), _parent_of(scope, real) as (parent, name), suppress(FileExistsError):
            os.mkdir(name, mode, dir_fd=parent)
        return cls(scope, real, path, partial(_open, scope, real, _FOLDER))

    def _make_test(self) -> Callable[[str], object]:
        """A quick test, which shows most names to be in bounds and not secret. Only the others get the full check."""
        scope, real = self._scope, self.real or "/"
        self._test = scope.secrets.suspect_names_in(real) if scope.reads_all_of(real) else lambda _: True
        return self._test

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def fileno(self) -> int:
        return self._fd

    def path_of(self, name: str) -> str:
        """The path of something in this folder, as the caller would write it."""
        return "./~" if not self.prefix and name == "~" else self.prefix + name

    def entries(self) -> list[os.DirEntry[str]]:
        """The folder's entries, sorted by name. Secrets are listed too, since only their contents are secret."""
        with os.scandir(self._fd) as listing:
            return sorted(listing, key=attrgetter("name"))

    def leads_to_folder(self, entry: os.DirEntry[str]) -> bool:
        """Whether an entry is a folder, or a link to one that the caller may list."""
        if not entry.is_symlink():
            return entry.is_dir(follow_symlinks=False)
        with suppress(AccessError, SecretError):
            return readable(self._scope, f"{self.real}/{entry.name}", names_only=True).is_folder
        return False

    def open_folder(self, name: str) -> "Folder":
        """A folder in this one, never through a link."""
        real, path = f"{self.real}/{name}", self.path_of(name)
        if self._depth >= _DEEPEST:
            raise UserError(f"`{printable(path[:300])}...` is over {_DEEPEST} folders deep. Start further down.")
        open_it = partial(os.open, name, _FOLDER, dir_fd=self._fd)
        if (self._test or self._make_test())(name):
            readable(self._scope, real, names_only=self._names_only)
            open_it = partial(_open, self._scope, real, _FOLDER)
        folder = Folder(self._scope, real, path, open_it, names_only=self._names_only)
        folder._depth = self._depth + 1
        return folder

    def expect(self, names: Iterable[str]) -> None:
        """Test the names of files that are about to be opened. That is twice as quick as between the system calls."""
        self._plain = set(filterfalse(self._test or self._make_test(), names))

    def open_file(self, name: str) -> tuple[int, os.stat_result]:
        """The descriptor of a regular file in this folder, which the caller closes, and its status."""
        if name in self._plain or not (self._test or self._make_test())(name):
            try:
                fd = os.open(name, FILE_FLAGS, dir_fd=self._fd)
            except PermissionError:
                pass  # it may be a mask, and the full check then names the secret
            else:
                status = os.fstat(fd)
                if status.st_nlink == 1 and stat.S_ISREG(status.st_mode) and status.st_dev != self._mask_device:
                    return fd, status
                os.close(fd)
        fd = open_descriptor(self._scope, f"{self.real}/{name}")
        return fd, os.fstat(fd)

    def make_folder(self, name: str, mode: int) -> "Folder":
        """As `Folder.make`, for a name in this folder. Saves resolving the whole path where it can."""
        old = _status(self._fd, name)
        if not self._is_plainly_writable(name, old):
            return Folder.make(self._scope, self.path_of(name), mode)
        with suppress(FileExistsError):
            os.mkdir(name, mode, dir_fd=self._fd)
        return self.open_folder(name)

    def replace_file(
        self, name: str, stamp: Stamp, replaces_link: Callable[[str], object]
    ) -> AbstractContextManager[BinaryIO]:
        """As `replace_file`, for a name in this folder. Saves resolving the whole path where it can.

        If the name is a link whose text passes `replaces_link`, the file takes the place of the link itself.
        """
        old, path = _status(self._fd, name), self.path_of(name)
        if self._is_plainly_writable(name, old):
            return _replacing(Place(self._fd, name, old, path), stamp)
        if not ((text := self.read_link(name)) and replaces_link(text)):
            return replace_file(self._scope, path, stamp=stamp)
        _require_writable(self._scope, real := f"{self.real}/{name}", path)
        return _replacing(Place(self._fd, name, None, path), stamp, partial(_refuse_a_key, self._scope, real, path))

    def read_link(self, name: str) -> str | None:
        """The text of a link in this folder, or None if the name is not a link's."""
        with suppress(OSError):
            return os.readlink(name, dir_fd=self._fd)
        return None

    def make_link(self, name: str, text: str) -> None:
        """Put a link in place of a file, another link or nothing. The caller has judged what it leads to."""
        _require_writable(self._scope, f"{self.real}/{name}", self.path_of(name))
        temporary = replace.temporary_name()
        os.symlink(text, temporary, dir_fd=self._fd)
        try:
            os.replace(temporary, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        except BaseException:
            replace.remove(self._fd, temporary)
            raise

    def _is_plainly_writable(self, name: str, old: os.stat_result | None) -> bool:
        is_other_name = old and (stat.S_ISLNK(old.st_mode) or (stat.S_ISREG(old.st_mode) and old.st_nlink > 1))
        if is_other_name or (self._test or self._make_test())(name):
            return False
        return not self._scope.why_unwritable(f"{self.real}/{name}", is_public=True)


def locate(scope: Bounds, path: str) -> Resolved | None:
    """Where a path leads, in bounds or not. None if it goes through some process's /proc folder."""
    with suppress(UnknowableError):
        return scope.root.resolve(_with_home(scope, path), scope.secrets.project)
    return None


def exists(scope: Bounds, path: str, kind: Callable[[int], object] = bool) -> bool:
    """`kind` is a test of the mode, such as `stat.S_ISREG`."""
    found = locate(scope, path)
    return bool(found and found.status and kind(found.status.st_mode))


def for_settings(scope: Bounds) -> Bounds:
    """The same files with no bound but secrets, for settings that the host reads and never shows."""
    return OpenScope(scope.secrets, root=scope.root)


def writable(scope: Bounds, path: str) -> str:
    """The real path that a path leads to, if the caller may write there. It need not exist."""
    real = _resolve(scope, path).path
    _require_writable(scope, real, path)
    return real


def _require_writable(scope: Bounds, real: str, path: str) -> None:
    if why := scope.why_unwritable(real):
        raise AccessError(path, why)


@contextmanager
def replace_file(
    scope: Bounds, path: str, *, make_folders: bool = False, stamp: Stamp | None = None
) -> Iterator[BinaryIO]:
    """A file for new contents, which the path gets once the block ends with no exception. A link is written through.

    A caller that wants them to outlast a power cut calls `os.fsync`.
    """
    real = writable(scope, path)
    if path.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    with (
        _named(path),
        _parent_of(scope, real, make_folders=make_folders) as (folder, name),
        _replacing(
            Place(folder, name, _status(folder, name), path), stamp, partial(_refuse_a_key, scope, real, path)
        ) as file,
    ):
        yield file


def open_in_place(scope: Bounds, path: str, flags: int, mode: int) -> int:
    """A regular file's descriptor, for SFTP, whose clients write a file where it lies and in any order.

    `flags` may have O_APPEND, O_CREAT, O_EXCL and O_TRUNC.
    """
    found = _resolve(scope, path)
    _require_writable(scope, found.path, path)
    if path.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if found.status:
        _require_regular(found.status, path)
    elif not flags & os.O_CREAT:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    opening = os.O_RDWR | FILE_FLAGS | (flags & ~os.O_TRUNC) | (0 if found.status else os.O_EXCL)
    with _named(path), _parent_of(scope, found.path) as (folder, name):
        fd = os.open(name, opening, mode, dir_fd=folder)
    try:
        if found.status and not os.path.samestat(os.fstat(fd), found.status):
            raise _changed(path)
        if flags & os.O_TRUNC:  # only now that it is known to be the file that was judged
            os.ftruncate(fd, 0)
    except BaseException:
        os.close(fd)
        raise
    return fd


def pin(scope: Bounds, found: Resolved) -> int:
    """An O_PATH descriptor of the very file or folder that was judged. It takes no right to read it."""
    fd = _open(scope, found.path, os.O_PATH)
    status = os.fstat(fd)
    is_plain = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    if is_plain and found.status and os.path.samestat(status, found.status):
        return fd
    os.close(fd)
    raise _changed(found.path) if is_plain else UserError(f"`{printable(found.path)}` is not a file or a folder.")


def _changed(path: str) -> UserError:
    return UserError(f"`{printable(path)}` changed while it was being opened. Try again.")


def _replacing(
    place: Place, stamp: Stamp | None, check: Callable[[int], None] = lambda fd: None
) -> AbstractContextManager[BinaryIO]:
    if place.old:
        _require_regular(place.old, place.path)
    return replace.replacing(place, stamp, check)


def _refuse_a_key(scope: Bounds, real: str, path: str, contents: int) -> None:
    """Raise SecretError if these contents would make the file a secret, as a private key does for a `*.pem`."""
    if scope.secrets.would_cover(real, partial(os.pread, contents, KEY_BYTES, 0)):
        raise secret_error(path)


def _status(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _resolve(scope: Bounds, path: str) -> Resolved:
    return scope.secrets.require_public(_with_home(scope, path), scope.secrets.project)


def _with_home(scope: Bounds, path: str) -> str:
    if "\0" in path:
        raise UserError("A path cannot hold a NUL character.")
    return scope.secrets.home + path[1:] if path == "~" or path.startswith("~/") else path


def _open(scope: Bounds, real: str, flags: int) -> int:
    """Open a real path. One in /proc or /dev was judged as the machine's own, whatever the view has there."""
    return (MACHINE if scope.root.is_kernels(real) else scope.root).open(real or "/", flags)


@contextmanager
def _parent_of(scope: Bounds, real: str, *, make_folders: bool = False) -> Iterator[tuple[int, str]]:
    """The descriptor of a real path's parent, and its last name. Missing folders are made only inside the scope."""
    parent, _, last = real.rpartition("/")
    for missing in reversed(list(takewhile(partial(_is_missing, scope), prefixes(parent)))) if make_folders else ():
        if not scope.why_unwritable(missing):
            with _parent_of(scope, missing) as (above, name), suppress(FileExistsError):
                os.mkdir(name, dir_fd=above)
    fd = _open(scope, parent, PASS_THROUGH)
    try:
        yield fd, last or "."
    finally:
        os.close(fd)


def _is_missing(scope: Bounds, real: str) -> bool:
    try:
        os.close(_open(scope, real, PASS_THROUGH))
    except FileNotFoundError:
        return True
    return False


@contextmanager
def _named(path: str) -> Iterator[None]:
    """Make an OSError name the caller's path, in place of the one name that failed."""
    try:
        yield
    except OSError as error:
        error.filename = path
        del error.filename2
        raise


def _require_regular(status: os.stat_result, path: str) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"`{printable(path)}` is a device or a pipe, and not a file.")
