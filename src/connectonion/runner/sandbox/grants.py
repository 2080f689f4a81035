"""What a sandboxed command may read.

Landlock only grants paths, so a secret is hidden by granting its siblings: every folder above a known secret is
granted entry by entry, and the grants are worked out again when such a folder changes.
"""

import errno
import os
from contextlib import suppress
from functools import partial

from connectonion.gate.secrets import Secrets
from connectonion.state.store import Watched

Grant = tuple[str, int]  # a path, and its inode, since a rule follows the file and not its name


class ReadablePaths:
    """The paths that Landlock must grant for everything but the known secrets to be readable."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self._settings_file = os.path.join(secrets.project, ".co", "host.yaml")  # the one readable file in there
        self._split: set[str] = set()
        self._hidden: set[str] = set()
        self._listings: dict[str, Watched[frozenset[Grant]]] = {}
        self._all = Watched[frozenset[Grant]]([], frozenset)
        self._find_secrets()

    def current(self) -> frozenset[Grant]:
        """The same object for as long as no folder on the way to a secret has changed."""
        return self._all.get()

    def _find_secrets(self) -> None:
        hidden = {*self.secrets.places(), "/dev/mem"}
        split = {folder for place in hidden for folder in _folders_above(place)} - hidden
        if (hidden, split) != (self._hidden, self._split):
            self._hidden, self._split = hidden, split
            # A folder that does not exist yet needs no watching: its parent changes when it appears.
            existing = [folder for folder in split if os.path.isdir(folder)]
            self._listings = {folder: Watched([folder], partial(self._list, folder)) for folder in existing}
            self._all = Watched([*existing, self._settings_file], self._gather)

    def _gather(self) -> frozenset[Grant]:
        if any(folder not in self._listings and os.path.isdir(folder) for folder in self._split):
            self._hidden = set()
        self._find_secrets()  # a new `.env` may be a link, whose target is then a secret too
        grants = frozenset[Grant]().union(*(listing.get() for listing in self._listings.values()))
        with suppress(OSError):
            if not self.secrets.covers(self._settings_file):
                grants |= {(self._settings_file, os.lstat(self._settings_file).st_ino)}
        return grants

    def _list(self, folder: str) -> frozenset[Grant]:
        try:
            with os.scandir(folder) as entries:
                return frozenset((entry.path, entry.inode()) for entry in entries if self._is_grantable(entry))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # it will pass, so it must not be remembered as an empty folder
            return frozenset()

    def _is_grantable(self, entry: os.DirEntry[str]) -> bool:
        if entry.path in self._split or entry.path in self._hidden or entry.is_symlink():
            return False
        return not self.secrets.covers(entry.path)


def _folders_above(path: str) -> list[str]:
    folders = []
    while path != "/":
        path = os.path.dirname(path)
        folders.append(path)
    return folders
