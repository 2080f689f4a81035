"""The files of one SFTP request, within the bounds that `co cp` has for that caller. Everything here blocks.

A refusal is a CallError, an AccessError or a SecretError. A client walks a tree by itself, so a secret that it names
cannot be told from one that it came upon. No secret is ever read, then, even by a caller with a login.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from connectonion.access.rules import KEY_BYTES
from connectonion.access.secrets import SecretError, secret_error
from connectonion.core.calls import Call
from connectonion.core.errors import CallError
from connectonion.dispatch.files import CopyChecker
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.protocol.files import DOWNLOAD, UPLOAD, is_name
from connectonion.protocol.sftp import Attributes
from connectonion.tools import scoped, transfer
from connectonion.tools.bounds import AccessError, Bounds, OpenScope
from connectonion.tools.replace import Stamp, kept_permissions
from connectonion.tools.scoped import Folder

REFUSED = (CallError, AccessError, SecretError)


class SftpFiles:
    """`reading` and `writing` are the caller's bounds for each, as `bounds_for` gives them."""

    def __init__(self, call: Call, policy: Policy, reading: Bounds, writing: Bounds) -> None:
        self.policy, self._call, self._bounds = policy, call, {DOWNLOAD: reading, UPLOAD: writing}
        self._has_login = policy.has_login(call.caller)
        self._has_shell = self._has_login or bool((shell := policy.shell(call.caller)) and shell.entry.allowed)
        self._contents, self._names, self._writing = reading, reading, writing
        if self._has_login:
            self._contents = OpenScope(reading.secrets)
            self._names = self._writing = transfer.writing_below(policy.project, reading.secrets.home, "/")

    def entry(self, tool: str, path: str) -> str:
        """The entry that lets `co cp` read or write this path. A folder's path ends in a slash.

        A client makes its paths absolute or starts them with `./`, so one in the project is tried in short too.
        """
        with suppress(*REFUSED):
            return self._entry(tool, path)
        return self._entry(tool, self.short(path))

    def _entry(self, tool: str, path: str) -> str:
        call = replace(self._call, tool=tool, args={"path": path, "names": [""]})
        checker = CopyChecker(call, self.policy, self._bounds[tool])
        verdict = checker.download() if tool == DOWNLOAD else checker.upload()
        if isinstance(verdict, Refusal):
            raise CallError(verdict.kind, verdict.message)
        if tool == DOWNLOAD and not path.endswith("/"):
            scoped.readable(self._contents, path)
        return verdict.entry

    def short(self, path: str) -> str:
        """The same path as a person would type it in the project."""
        rest = path.removeprefix(f"{self.policy.project}/" if path.startswith("/") else "./")
        return rest if rest[:1] not in ("", "/", "~") else path

    def as_word(self, path: str) -> str:
        """The path for a command's argument, where it must pass for no option."""
        if path.partition("/")[0] == "~":
            return self._names.secrets.home + path[1:]
        return f"./{short}" if (short := self.short(path)).startswith("-") else short

    def open_to_read(self, path: str) -> int:
        return scoped.open_descriptor(self._contents, path)

    def open_to_write(self, path: str, flags: int, mode: int) -> int:
        return scoped.open_in_place(self._writing, path, flags, mode & 0o777)

    def write(self, fd: int, path: str, offset: int, data: bytes) -> None:
        if offset < KEY_BYTES:  # a `*.pem` is a secret or not by how it starts

            def start() -> bytes:
                before = os.pread(fd, KEY_BYTES, 0).ljust(offset, b"\0")
                return (before[:offset] + data + before[offset + len(data) :])[:KEY_BYTES]

            if self._writing.secrets.would_cover(path, start):
                raise secret_error(path)
        while data:
            written = os.pwrite(fd, data, offset)
            offset, data = offset + written, data[written:]

    def real_target(self, path: str) -> str:
        return scoped.writable(self._writing, path)

    def open_folder(self, path: str) -> Folder:
        self.entry(DOWNLOAD, os.path.join(path, ""))
        return Folder.open(self._names, path)

    def make_folder(self, path: str, mode: int) -> None:
        if scoped.exists(self._writing, path):
            raise _error(errno.EEXIST)
        with Folder.make(self._writing, path, mode & 0o777 | stat.S_IRWXU):
            pass

    def real_path(self, path: str) -> str:
        if path == ".":  # every client asks this first, even one that may not see the project
            return self.policy.project
        with suppress(FileNotFoundError):  # `scp -r` asks about the folder that it is going to make
            self.status(path)
        return scoped.readable(self._names, path, names_only=True).path

    def status(self, path: str) -> os.stat_result:
        """Of what a path leads to. A secret's name and size are as open as its folder."""
        try:
            found = scoped.readable(self._names, path, names_only=True).status
            if found is None:
                raise _error(errno.ENOENT)
            if not stat.S_ISDIR(found.st_mode) and not self._is_permitted(UPLOAD, path):
                self.entry(DOWNLOAD, path)
            return found
        except REFUSED:
            if (found := self._in_its_folder(path)) and not stat.S_ISLNK(found.st_mode):
                return found
            raise

    def own_status(self, path: str) -> os.stat_result:
        """As `status`, but of a link itself."""
        return self._in_its_folder(path) or self.status(path)

    def link_text(self, path: str) -> str:
        parent, name = os.path.split(path)
        with self.open_folder(parent or ".") as folder:
            return os.readlink(name, dir_fd=folder.fileno())

    def disk(self, path: str) -> os.statvfs_result:
        self.status(path)
        with _closing(scoped.pin(self._names, scoped.readable(self._names, path, names_only=True))) as fd:
            return os.statvfs(fd)

    def change(self, path: str, wanted: Attributes) -> None:
        found = scoped.readable(self._writing, path, names_only=True)
        if self.real_target(found.path) != found.path:  # a link has taken its place
            raise _error(errno.EAGAIN)
        with _closing(scoped.pin(self._writing, found)) as fd:
            self.change_open(fd, wanted)

    def change_open(self, fd: int, wanted: Attributes) -> None:
        """Without a shell, a caller changes no more of a mode than a copy does, which is the run bit."""
        old, file = os.fstat(fd), f"/proc/self/fd/{fd}"  # by that name, a pinned file can be changed too
        if wanted.owner not in (None, (old.st_uid, old.st_gid)):
            if not self._has_login:
                raise _error(errno.EPERM)
            os.chown(file, *(-1 if each == 0xFFFFFFFF else each for each in wanted.owner or ()))
        if wanted.size is not None:  # a file that is open for writing may have a mode that forbids opening it again
            os.truncate(fd if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE else file, wanted.size)
        if wanted.mode is not None and self._has_login:
            os.chmod(file, wanted.mode & 0o7777)
        elif wanted.mode is not None and self._has_shell:
            if old.st_uid != os.geteuid():  # a host that runs as root could, but its sandbox could not
                raise _error(errno.EPERM)
            os.chmod(file, wanted.mode & 0o777)
        elif wanted.mode is not None and stat.S_ISREG(old.st_mode):
            os.chmod(file, kept_permissions(old, Stamp(wanted.mode, 0)))
        if wanted.times:
            os.utime(file, wanted.times)

    def _is_permitted(self, tool: str, path: str) -> bool:
        with suppress(*REFUSED):
            return bool(self.entry(tool, path))
        return False

    def _in_its_folder(self, path: str) -> os.stat_result | None:
        """What a listing of its folder would say of it, or None if the caller may not list that."""
        parent, name = os.path.split(path)
        if is_name(name) and path != "~":
            with suppress(*REFUSED, PermissionError), self.open_folder(parent or ".") as folder:
                return self._status_in(folder, name)
        return None

    def entries_of(self, folder: Folder) -> Iterator[tuple[str, os.stat_result]]:
        for name in (".", *(entry.name for entry in folder.entries())):
            with suppress(FileNotFoundError):
                yield name, self._status_in(folder, name)

    def _status_in(self, folder: Folder, name: str) -> os.stat_result:
        """A secret's mask shows as an empty file. `scp -r` would skip anything else, and call the copy whole."""
        found = os.stat(name, dir_fd=folder.fileno(), follow_symlinks=False)
        if self._names.root.is_mask(found) and not stat.S_ISDIR(found.st_mode):
            return os.stat_result((stat.S_IFREG, *found[1:]))
        return found


@contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
