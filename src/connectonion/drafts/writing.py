"""Making a folder's files go from one tree to another, in steps that can be taken up again after a crash.

`stage` writes each new file under a temporary name, and changes nothing else. That is where a disk fills, and `unstage`
undoes it. `finish` then only deletes and renames, and can be run any number of times.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

from connectonion.access.paths import prefixes
from connectonion.drafts.folder import Folder, create_file, if_present, open_file
from connectonion.drafts.git import FILE, LINK, PROGRAM, Change, Entry, GitError, Store
from connectonion.tools.replace import copy_attributes

_PIECE_BYTES = 1 << 20
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Writer:
    """Some changes to one folder. `token` sets its temporary files apart."""

    def __init__(self, store: Store, files: Folder, changes: Sequence[Change], token: str) -> None:
        self._store, self._files, self._changes = store, files, changes
        self._deleted = {change.path for change in changes if change.new is None}
        self._temporary = {change.path: f".co-{token}-{n}" for n, change in enumerate(changes) if change.new}

    def obstacles(self) -> list[str]:
        """What is in the way of a new file and is in neither tree, such as an ignored file or a link."""
        found: list[str] = []
        for path, old, new in self._changes:
            if new and not old:
                above = (each for each in prefixes(path.rpartition("/")[0]) if each not in self._deleted)
                found += (each for each in above if self._files.status(each) and not self._files.is_folder(each))
                if self._files.status(path) and not self._will_be_empty(path):
                    found.append(path)
        return list(dict.fromkeys(found))

    def _will_be_empty(self, path: str) -> bool:
        if not self._files.is_folder(path):
            return False
        inside = self._files.walk(path)
        return all(each in self._deleted or stat.S_ISDIR(status.st_mode) for each, status in inside)

    def outdated(self) -> list[str]:
        """The files that are no longer what the changes start from."""
        return [path for path, old, _ in self._changes if old and self._entry(path, old) != old]

    def stage(self) -> None:
        """Raises OSError, with the path that could not be written as its `filename`."""
        with self._store.running("cat-file", "--batch") as (questions, answers):
            for path, _, new in self._changes:
                try:
                    with self._files.opened(next(filter(self._files.is_folder, _folders_above(path)))) as fd:
                        if not os.access(".", os.W_OK, dir_fd=fd):
                            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
                        if new:
                            questions.write(f"{new.id}\n".encode())
                            questions.flush()
                            self._write(fd, path, new, _next_blob(answers))
                except OSError as error:
                    raise OSError(error.errno, error.strerror, path) from None

    def _write(self, fd: int, path: str, new: Entry, pieces: Iterator[bytes]) -> None:
        if new.mode == LINK:
            os.symlink(b"".join(pieces), self._temporary[path], dir_fd=fd)
            return
        with open(create_file(fd, self._temporary[path], 0o777 if new.mode == PROGRAM else 0o666), "wb") as file:
            with suppress(PermissionError), if_present(), self._files.open(path) as replaced:
                _keep_properties(replaced.fileno(), file.fileno(), is_program=new.mode == PROGRAM)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())

    def unstage(self) -> None:
        for path in self._temporary:
            if staged := self._staged(path):
                self._files.delete(staged)

    def finish(self) -> list[str]:
        """Returns the paths that it left alone, since they were changed meanwhile or cannot be written.

        Raises OSError for a failure that may pass, such as a full disk.
        """
        left = []
        for change in sorted(self._changes, key=lambda change: change.new is not None):
            try:
                is_done = self._put(change) if change.new else self._delete(change)
            except OSError as error:
                if error.errno in _PASSING:
                    raise
                is_done = False
            if not is_done:
                left.append(change.path)
        if left:
            self.unstage()
        return left

    def _delete(self, change: Change) -> bool:
        assert change.old
        if (now := self._entry(change.path, change.old)) is not None:
            if now != change.old:
                return False
            self._files.delete(change.path)
        with suppress(OSError):  # as git does, take away the folders that this leaves empty
            for folder in prefixes(change.path.rpartition("/")[0]):
                with self._files.around(folder) as (fd, name):
                    os.rmdir(name, dir_fd=fd)
        return True

    def _put(self, change: Change) -> bool:
        path, old, new = change
        assert new
        now, staged = self._entry(path, new), self._staged(path)
        if staged is None or now not in (old, new):
            return now == new
        if self._will_be_empty(path):
            self._files.delete(path)
        with self._files.around(staged) as (source, temporary), self._files.around(path, make=True) as (into, name):
            os.rename(temporary, name, src_dir_fd=source, dst_dir_fd=into)
        return True

    def _staged(self, path: str) -> str | None:
        """Where a path's temporary file is: in the nearest folder that existed when it was written."""
        places = (os.path.join(folder, self._temporary[path]) for folder in _folders_above(path))
        return next(filter(self._files.status, places), None)

    def _entry(self, path: str, like: Entry) -> Entry | None:
        """What a tree would hold for the file that is at a path now."""
        digest = hashlib.new("sha1" if len(like.id) == 40 else "sha256")
        with if_present(), self._files.around(path) as (fd, name):
            if stat.S_ISLNK(os.lstat(name, dir_fd=fd).st_mode):
                target = os.fsencode(os.readlink(name, dir_fd=fd))
                digest.update(b"blob %d\0%b" % (len(target), target))
                return Entry(LINK, digest.hexdigest())
            opened, status = open_file(fd, name)
            digest.update(b"blob %d\0" % status.st_size)
            with open(opened, "rb") as file:
                id = hashlib.file_digest(file, lambda: digest).hexdigest()
            return Entry(PROGRAM if status.st_mode & stat.S_IXUSR else FILE, id)
        return None


def _folders_above(path: str) -> list[str]:
    return [*prefixes(path.rpartition("/")[0]), ""]


def _next_blob(answers: IO[bytes]) -> Iterator[bytes]:
    """The contents of the next answer of `git cat-file --batch`."""
    _, kind, size = (*answers.readline().split(), b"", b"", b"")[:3]
    remaining = int(size) if kind == b"blob" else -1
    while remaining > 0 and (piece := answers.read(min(remaining, _PIECE_BYTES))):
        remaining -= len(piece)
        yield piece
    if remaining or answers.read(1) != b"\n":
        raise GitError("the draft's store is damaged: it lacks one of the files. Nothing was changed.")


def _keep_properties(old: int, new: int, *, is_program: bool) -> None:
    """Give a file the owner, attributes, ACL and mode of the one that it replaces, but no right to run as another."""
    status = os.fstat(old)
    with suppress(PermissionError):
        os.fchown(new, status.st_uid, status.st_gid)
    with suppress(OSError):
        copy_attributes(old, new)
    mode = status.st_mode & 0o777
    if bool(mode & stat.S_IXUSR) != is_program:
        mode = mode | stat.S_IXUSR | (mode & 0o044) >> 2 if is_program else mode & 0o666
    os.fchmod(new, mode)
