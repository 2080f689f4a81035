"""Recognise a hard link to a secret, which has no secret name, by the inodes of the secret files that were found."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from itertools import islice

from connectonion.access.known import OWN_FOLDER
from connectonion.access.paths import lstat, scan_folder

_ENTRIES_IN_A_SECRET = 200


class SecretInodes:
    """The secret files, by inode. Any thread may ask, but only one at a time may change it."""

    def __init__(self) -> None:
        self.paths: dict[int, set[str]] = {}
        self._linked: set[int] = set()  # those that were seen with several names

    def copy(self) -> "SecretInodes":
        other = SecretInodes()
        other.paths, other._linked = {inode: set(paths) for inode, paths in self.paths.items()}, set(self._linked)
        return other

    def add(self, path: str, status: os.stat_result) -> bool:
        """Note a secret file. Returns True the first time that it has other names, which must then be looked for."""
        self.paths.setdefault(status.st_ino, set()).add(path)
        if status.st_nlink < 2 or status.st_ino in self._linked:
            return False
        self._linked.add(status.st_ino)
        return True

    def discard(self, path: str, status: os.stat_result) -> None:
        self.paths.get(status.st_ino, set()).discard(path)

    def is_hard_link(self, path: str, status: os.stat_result) -> bool:
        """Whether a file is another name for a secret one."""
        if status.st_nlink < 2 or not stat.S_ISREG(status.st_mode):
            return False
        others = (lstat(other) for other in tuple(self.paths.get(status.st_ino, ())) if other != path)
        return any(other and os.path.samestat(other, status) for other in others)


def first_files_in(secret_folder: str) -> Iterator[os.DirEntry[str]]:
    """The files and links among a folder's first entries, nearest to its top first. A browser's can be huge."""
    entries = islice(_breadth_first(secret_folder), _ENTRIES_IN_A_SECRET)
    return (entry for entry in entries if not entry.is_dir(follow_symlinks=False))


def _breadth_first(root: str) -> Iterator[os.DirEntry[str]]:
    folders = deque([root])
    while folders:
        for entry in scan_folder(folders.popleft()):
            yield entry
            # In a `.co/` only the keys matter. Callers write their drafts there, and must not choose what is secret.
            is_passed_over = os.path.basename(os.path.dirname(entry.path)) == OWN_FOLDER and entry.name != "keys"
            if entry.is_dir(follow_symlinks=False) and not is_passed_over:
                folders.append(entry.path)
