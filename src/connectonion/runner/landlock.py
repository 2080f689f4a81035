"""What a shipped command may read where Landlock is the only wall.

Landlock only grants paths, so a secret is hidden by granting its siblings: every folder above a known secret is
granted entry by entry, and the grants are worked out again when such a folder changes.
"""

import errno
import os
from collections.abc import Iterable, Iterator

from connectonion.access import known
from connectonion.access.mounts import current_mounts
from connectonion.access.paths import folders_above, lstat
from connectonion.access.secrets import Secrets
from connectonion.access.watch import FolderWatch


class ReadablePaths:
    """The paths that make everything but the known secrets readable, at one moment. Slow to make in a large folder."""

    def __init__(self, secrets: Secrets, watch: FolderWatch) -> None:
        self._secrets, self._watch, self._mounts = secrets, watch, current_mounts()
        self._is_stale = False
        for _ in watch.changes():
            pass  # they came before this listing
        for folder in (os.path.realpath(secrets.project), os.path.realpath(secrets.home)):
            watch.add(folder)
        self._hidden = {*secrets.places(), "/dev/mem"}
        self._split = {folder for place in self._hidden for folder in folders_above(place)} - self._hidden
        self._settings = os.path.realpath(os.path.join(secrets.project, ".co"))
        watch.add(self._settings)
        # A rule follows the file and not its name, so each path has its inode beside it.
        self.inodes = {path: inode for folder in self._split for path, inode in self._list(folder)}
        for path in (f"{self._settings}/{name}" for name in known.PUBLIC_SETTINGS):
            if status := lstat(path):
                self.inodes[path] = status.st_ino

    def is_current(self, secrets: Secrets) -> bool:
        for folder, name, *_ in self._watch.changes():
            self._is_stale |= folder != self._settings or name in ("", *known.PUBLIC_SETTINGS)
        return not self._is_stale and secrets is self._secrets and current_mounts() is self._mounts

    def explain_miss(self, words: Iterable[str], cwd: str) -> str | None:
        """Why a command cannot read a file that it names, if that file is newer than these grants."""
        for word in words:
            path = os.path.realpath(os.path.join(cwd, word))
            status = lstat(path) if os.path.dirname(path) in self._split and os.path.isfile(path) else None
            if status and status.st_ino != self.inodes.get(path) and not self._secrets.covers(path):
                return (
                    f"{word} was replaced after the command started, and Landlock lets it read only the old file. "
                    "Run it again, or install bubblewrap on the host"
                )
        return None

    def _list(self, folder: str) -> Iterator[tuple[str, int]]:
        if not os.path.isdir(folder):
            return
        self._watch.add(folder)
        is_suspect, secret_inodes = self._secrets.suspects_in(folder), self._secrets.inodes()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.path in self._split or entry.path in self._hidden or entry.is_symlink():
                        continue
                    is_plain = (entry.is_file() or entry.is_dir()) and entry.inode() not in secret_inodes
                    if (is_plain and not is_suspect(entry.name)) or not self._secrets.covers(entry.path):
                        yield entry.path, entry.inode()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # it will pass, so it must not be remembered as an empty folder
