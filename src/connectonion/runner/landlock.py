"""What a shipped command may read on a machine that has Landlock and no bubblewrap.

Landlock only grants paths, so a secret is hidden by granting its siblings: every folder above a secret is granted entry
by entry, and the grants are worked out again when such a folder changes.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from connectonion.access.paths import folders_above, lstat
from connectonion.access.secrets import SecretError, Secrets
from connectonion.core.quick_work import OnlyQuickWork


class ReadablePaths:
    """The paths that make everything but the secrets readable, at one moment. Slow to make in a large folder."""

    def __init__(self, secrets: Secrets) -> None:
        found, finder = secrets.search(secrets.trees), secrets.finder
        self._secrets, self._rules, self._listings = secrets, finder.rules, finder.listings
        self._hidden = {path for path, item in found.items() if item.kind == "secret" and path != "/proc/keys"}
        # Grant entry by entry also where a secret is likely to appear, so that a running command cannot read it.
        above = (*self._hidden, *finder.places.paths, f"{finder.rules.home}/.co", "/dev/mem")
        self._split = {folder for path in above for folder in folders_above(path)} - self._hidden
        # A rule follows the file and not its name, so each path has its inode beside it.
        self.inodes = {path: inode for folder in self._split for path, inode in self._list(folder)}
        for path in finder.rules.public_settings:
            if status := lstat(path):
                self.inodes[path] = status.st_ino

    def are_current(self, secrets: Secrets) -> bool:
        """Whether the grants still fit the files. It never blocks: where it would have to search, it returns False."""
        with suppress(SecretError), OnlyQuickWork():
            secrets.search(secrets.trees)
            return secrets.finder.rules is self._rules and secrets.finder.listings == self._listings
        return False

    def explain_miss(self, words: Iterable[str], cwd: str) -> str | None:
        """Why a command cannot read a file that it names, if that file is newer than these grants."""
        for word in words:
            path = os.path.realpath(os.path.join(cwd, word))
            status = lstat(path) if os.path.dirname(path) in self._split and os.path.isfile(path) else None
            if status and status.st_ino != self.inodes.get(path) and path not in self._secrets.finder.found:
                return (
                    f"{word} was replaced after the command started, and Landlock lets it read only the old file. "
                    "Run it again, or install bubblewrap on the host"
                )
        return None

    def _list(self, folder: str) -> Iterator[tuple[str, int]]:
        if not os.path.isdir(folder) or self._secrets.is_secret_file(folder):
            return
        is_suspect = self._secrets.suspects_in(folder)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.path in self._split or entry.path in self._hidden or entry.is_symlink():
                        continue
                    if not is_suspect(entry) or not self._secrets.is_secret_file(entry.path):
                        yield entry.path, entry.inode()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # a temporary error, which must not be remembered as an empty folder
