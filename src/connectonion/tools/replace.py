"""Give a file new contents all at once, and keep everything else about it.

The contents gather in a temporary file, which is then renamed. Where a rename would lose something (a second hard link,
the owner, an attribute) or cannot be done (a read-only folder), they are written in place once they are complete.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from connectonion.core.errors import UserError
from connectonion.core.text import printable

# Flags for any file that a caller names. Without O_NONBLOCK, a pipe and some of the kernel's files would wait for ever.
FILE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_BUFFER_BYTES = 8192  # given outright, since Python would otherwise ask each file whether it is a terminal
_COPY_BYTES = 1 << 20
_FOLDER_IS_FIXED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)  # EBUSY: the file is a mount point
_ABOUT_THE_CONTENTS = ("security.capability", "security.ima", "security.evm")  # attributes that any write ends


class Place(NamedTuple):
    """A name in an open folder, and what is there now."""

    folder: int
    name: str
    old: os.stat_result | None
    path: str  # as the caller wrote it


class Stamp(NamedTuple):
    """What a copy carries over from its source. `mode` gives a new file its permissions, and an old one its run bit."""

    mode: int
    modified_ns: int
    may_be_secret: bool = False  # if so, the contents must not show under a public name while they arrive


@contextmanager
def replacing(place: Place, stamp: Stamp | None, check: Callable[[int], None]) -> Iterator[BinaryIO]:
    """A file for the new contents, which the place gets once the block ends with no exception.

    `check` is given the descriptor of the complete contents, and raises to refuse them.
    """
    folder, name, old, _ = place
    if old and not os.access(name, os.W_OK, dir_fd=folder):  # a rename ignores the old file's permissions
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    temporary = temporary_name()
    file: BinaryIO
    try:
        file, is_beside = open(_create(place, temporary, stamp), "wb", _BUFFER_BYTES), True  # noqa: SIM115
    except OSError as error:
        if not old or error.errno not in _FOLDER_IS_FIXED:
            raise
        import tempfile  # here, since most copies never need it

        file, is_beside = tempfile.TemporaryFile(), False  # noqa: SIM115
    try:
        with file:
            fd = file.fileno()
            may_rename = is_beside and (old is None or (old.st_nlink == 1 and _take_after(fd, place, old, stamp)))
            yield file
            file.flush()
            check(fd)
            if may_rename and _rename(fd, temporary, place, stamp):
                is_beside = False
            else:
                _write_in_place(fd, place, stamp)
    finally:
        if is_beside:
            remove(folder, temporary)


def _create(place: Place, temporary: str, stamp: Stamp | None) -> int:
    permissions = 0o600 if place.old else stamp.mode if stamp else 0o666
    if stamp and stamp.may_be_secret and hasattr(os, "O_TMPFILE"):
        with suppress(OSError):  # not every file system can make a file with no name
            return os.open(".", os.O_RDWR | os.O_TMPFILE, permissions, dir_fd=place.folder)
    return os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, permissions, dir_fd=place.folder)


def temporary_name() -> str:
    """A random name. It has no part of the target's, since `.env.py.part` would be taken for a secret and masked."""
    return f".{os.urandom(8).hex()}.part"


def remove(folder: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _take_after(fd: int, place: Place, old: os.stat_result, stamp: Stamp | None) -> bool:
    """Give a new file the old one's owner, attributes and permissions. False if the system does not allow all that."""
    try:
        os.fchown(fd, old.st_uid, old.st_gid)
        with _old_file(place, os.O_RDONLY) as source:
            copy_attributes(source, fd)
        os.fchmod(fd, kept_permissions(old, stamp))
    except OSError:
        return False
    return True


def copy_attributes(source: int, target: int) -> None:
    """Give one file exactly the extended attributes and the ACL of another. Raises OSError."""
    wanted, present = _attributes(source), _attributes(target)
    for name in present.keys() - wanted.keys():  # such as an ACL that the folder hands down
        os.removexattr(target, name)
    for name, value in sorted(wanted.items() - present.items(), reverse=True):  # `security.*` may be refused, so last
        os.setxattr(target, name, value)


def _attributes(fd: int) -> dict[str, bytes]:
    """A file's extended attributes. Its ACL is one of them."""
    if not hasattr(os, "listxattr"):  # Python has it only on Linux
        return {}
    try:
        return {name: os.getxattr(fd, name) for name in os.listxattr(fd) if name not in _ABOUT_THE_CONTENTS}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def kept_permissions(old: os.stat_result, stamp: Stamp | None) -> int:
    """The old permissions, made executable or not as the source is. Whoever may read an executable file may run it."""
    permissions = old.st_mode & 0o777
    if stamp is None or permissions & stat.S_IXUSR == stamp.mode & stat.S_IXUSR:
        return permissions
    if stamp.mode & stat.S_IXUSR:
        return permissions | ((permissions & 0o444) >> 2)
    return permissions & ~0o111


def _rename(fd: int, temporary: str, place: Place, stamp: Stamp | None) -> bool:
    """Put the file in its place. False if only writing in place can work."""
    if stamp:
        os.utime(fd, ns=(stamp.modified_ns, stamp.modified_ns))
    os.close(os.dup(fd))  # NFS reports a failed write only when a descriptor is closed
    if stamp and stamp.may_be_secret and not os.fstat(fd).st_nlink:
        os.link(f"/proc/self/fd/{fd}", temporary, dst_dir_fd=place.folder)
    try:
        os.replace(temporary, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    except OSError as error:
        if place.old and error.errno in _FOLDER_IS_FIXED:
            return False
        raise
    return True


def _write_in_place(source: int, place: Place, stamp: Stamp | None) -> None:
    assert place.old
    size = os.fstat(source).st_size
    with _old_file(place, os.O_WRONLY) as target:
        if place.old.st_mode & (stat.S_ISUID | stat.S_ISGID):  # the kernel drops these on a write, unless root makes it
            with suppress(PermissionError):
                os.fchmod(target, place.old.st_mode & 0o777)
        _grow(source, target, size)
        try:
            _overwrite(source, target, size)
        except OSError as error:
            raise UserError(f"`{printable(place.path)}` was written only in part: {error.strerror}.") from None
        except BaseException:  # Ctrl-C must not leave half of each version
            _overwrite(source, target, size)
            raise
        if stamp:
            with suppress(PermissionError):  # only its owner may set these
                os.fchmod(target, kept_permissions(place.old, stamp))
                os.utime(target, ns=(stamp.modified_ns, stamp.modified_ns))


def _grow(source: int, target: int, size: int) -> None:
    """Write what lies past the old end first, so that a full disk is met while the old contents are still whole."""
    old_size = os.fstat(target).st_size
    try:
        _copy(source, target, old_size, size)
    except BaseException:
        os.ftruncate(target, old_size)
        raise


def _overwrite(source: int, target: int, size: int) -> None:
    _copy(source, target, 0, size)
    os.ftruncate(target, size)
    os.fsync(target)


def _copy(source: int, target: int, start: int, end: int) -> None:
    while start < end and (block := os.pread(source, _COPY_BYTES, start)):
        start += os.pwrite(target, block, start)


@contextmanager
def _old_file(place: Place, flags: int) -> Iterator[int]:
    """The descriptor of the file that was judged, and of no other that has taken its name since."""
    fd = os.open(place.name, flags | FILE_FLAGS, dir_fd=place.folder)
    try:
        if not place.old or not os.path.samestat(os.fstat(fd), place.old):
            raise OSError(errno.EAGAIN, "another program replaced it meanwhile")
        yield fd
    finally:
        os.close(fd)
