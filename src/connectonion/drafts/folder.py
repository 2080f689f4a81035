"""Reading and writing below a folder that somebody else is changing, without ever following a link.

Every step goes by a folder's descriptor and one name, so a link that is swapped in halfway leads nowhere. Paths are
relative to the folder, and "" is the folder itself.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import BinaryIO

from connectonion.access.paths import by_folder

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FICLONE = 0x40049409
_DELETE_PASSES = 20  # a running process may be adding files
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)  # nothing is there, or something of another kind


class Folder:
    """A draft's files, or the project's."""

    def __init__(self, path: str) -> None:
        self.path = path

    @contextmanager
    def opened(self, folder: str = "", *, make: bool = False) -> Iterator[int]:
        """A descriptor of a folder below this one."""
        fd = os.open(self.path, _FOLDER)
        try:
            for name in folder.split("/") if folder else ():
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                outer, fd = fd, open_folder(fd, name)
                os.close(outer)
            yield fd
        finally:
            os.close(fd)

    def each_opened(self, folders: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Each of many folders that can be opened, with a descriptor that lasts until the next.

        The folders above one stay open for its neighbours, so it holds a descriptor for each level.
        """
        way: list[str] = []
        fds = [os.open(self.path, _FOLDER)]
        try:
            for folder in folders:
                names = folder.split("/") if folder else []
                while way != names[: len(way)]:
                    way.pop()
                    os.close(fds.pop())
                try:
                    for name in names[len(way) :]:
                        fds.append(open_folder(fds[-1], name))
                        way.append(name)
                except OSError:
                    continue
                yield folder, fds[-1]
        finally:
            for fd in fds:
                os.close(fd)

    @contextmanager
    def around(self, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        """A descriptor of the folder that holds a path, and the path's last name."""
        folder, _, name = path.rpartition("/")
        with self.opened(folder, make=make) as fd:
            yield fd, name or "."

    def status(self, path: str) -> os.stat_result | None:
        with if_present(), self.around(path) as (fd, name):
            return os.lstat(name, dir_fd=fd)
        return None

    def statuses(self, paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
        """The status of each of many paths that exists and can be reached."""
        for folder, names in by_folder(paths).items():
            with suppress(PermissionError), if_present(), self.opened(folder) as fd:
                yield from ((join(folder, name), status) for name, status in statuses(fd, names))

    def is_folder(self, path: str) -> bool:
        status = self.status(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def open(self, path: str) -> BufferedReader:
        with self.around(path) as (fd, name):
            return open(open_file(fd, name)[0], "rb")

    def read(self, path: str, limit: int) -> bytes:
        """The start of a plain file, or nothing if there is none that can be read."""
        with suppress(OSError), self.open(path) as file:
            return file.read(limit)
        return b""

    def walk(
        self, folder: str, enters: Callable[[str], bool] = bool, skip: str = ""
    ) -> Iterator[tuple[str, os.stat_result]]:
        """All that can be listed below a folder, but what is named `skip`, in the folders that `enters` passes."""
        waiting = [folder]
        while waiting:
            folder = waiting.pop()
            with suppress(OSError), self.opened(folder) as fd:
                for name, status in statuses(fd, os.listdir(fd)):
                    if name != skip:
                        yield (path := join(folder, name)), status
                        if stat.S_ISDIR(status.st_mode) and enters(path):
                            waiting.append(path)

    def write(self, path: str, data: bytes | BinaryIO) -> None:
        """Put a new file in the place of whatever is at the path."""
        self.delete(path)
        with self.around(path, make=True) as (fd, name), open(create_file(fd, name, 0o666), "wb") as file:
            if isinstance(data, bytes):
                file.write(data)
            else:
                Copier().copy(data.fileno(), file.fileno(), os.fstat(data.fileno()).st_size)

    def delete(self, path: str) -> None:
        """Delete whatever is at a path, with all that is below it."""
        with if_present(), self.around(path) as (fd, name):
            try:
                os.unlink(name, dir_fd=fd)
            except (IsADirectoryError, PermissionError):
                _delete_folder(fd, name)

    def unlock(self, path: str) -> None:
        """Give this user back the right to read a file, or to read and change a folder."""
        if not path:
            os.chmod(self.path, os.stat(self.path).st_mode | stat.S_IRWXU)
            return
        with if_present(), self.around(path) as (fd, name):
            _unlock(fd, name)


def delete_tree(path: str) -> None:
    folder, name = os.path.split(path)
    Folder(os.path.realpath(folder)).delete(name)


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


@contextmanager
def if_present() -> Iterator[None]:
    """Leave the block if a path is missing, or leads through a link."""
    try:
        yield
    except OSError as error:
        if error.errno not in ABSENT:
            raise


def statuses(fd: int, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """The status of each of these names that still exists in an open folder."""
    for name in names:
        try:
            status = os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            continue
        yield name, status


def open_folder(fd: int, name: str) -> int:
    if name == "..":
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return os.open(name, _FOLDER, dir_fd=fd)


def open_file(fd: int, name: str) -> tuple[int, os.stat_result]:
    """Open a plain file to read it. Anything else counts as absent, and a named pipe is not waited for."""
    file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=fd)
    status = os.fstat(file)
    if not stat.S_ISREG(status.st_mode):
        os.close(file)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return file, status


def create_file(fd: int, name: str, mode: int) -> int:
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=fd)


class Copier:
    """Copies files' contents by reflink, which takes no time or room, or once that has failed, byte by byte."""

    def __init__(self) -> None:
        self._clones = True

    def copy(self, source: int, target: int, size: int) -> None:
        if self._clones:
            with suppress(OSError):
                fcntl.ioctl(target, _FICLONE, source)
                return
            self._clones = False
        while size > 0 and (sent := os.sendfile(target, source, None, min(size, 1 << 30))):
            size -= sent


def _unlock(fd: int, name: str) -> None:
    held = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
    try:
        mode = os.fstat(held).st_mode
        needed = stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR
        if mode & needed != needed:  # never so for a link
            os.chmod(f"/proc/self/fd/{held}", mode | needed)
    finally:
        os.close(held)


def _delete_folder(outer: int, name: str) -> None:
    """Delete a tree of any depth with two descriptors, by moving each inner folder up to the top before its turn."""
    _unlock(outer, name)
    top = open_folder(outer, name)
    try:
        for _ in range(_DELETE_PASSES):
            waiting = os.listdir(top)
            if not waiting:
                break
            while waiting:
                with suppress(OSError):  # what stays makes the last step fail
                    waiting += _dissolve(top, waiting.pop())
    finally:
        os.close(top)
    os.rmdir(name, dir_fd=outer)


def _dissolve(top: int, name: str) -> list[str]:
    """Delete an entry of `top`. Its own folders move into `top`, and their new names are returned."""
    with suppress(IsADirectoryError):
        os.unlink(name, dir_fd=top)
        return []
    _unlock(top, name)
    fd, moved = open_folder(top, name), []
    try:
        for inner in os.listdir(fd):
            try:
                os.unlink(inner, dir_fd=fd)
            except IsADirectoryError:
                _unlock(fd, inner)
                moved.append(os.urandom(8).hex())
                os.rename(inner, moved[-1], src_dir_fd=fd, dst_dir_fd=top)
    finally:
        os.close(fd)
    os.rmdir(name, dir_fd=top)
    return moved
