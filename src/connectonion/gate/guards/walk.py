"""Find the secrets that a program would meet on its way down a folder."""

import os
from collections.abc import Callable, Iterator

from connectonion.gate.guards.base import Request, unsafe
from connectonion.gate.secrets.rules import entries

MAX_ENTRIES = 50_000  # under a fifth of a second of the host's time
_COST_OF_A_CHECK = 10  # in entries


class Walk:
    """Walks on behalf of one command, within one bound."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._left = MAX_ENTRIES

    def listing(self, root: str, folder: str) -> Iterator[os.DirEntry[str]]:
        for entry in entries(folder):
            self._left -= 1
            if self._left < 0:
                raise unsafe(root, "holds too many files to check for secrets; name a smaller folder")
            yield entry

    def entries(
        self, root: str, *, follow: bool, enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, bool]]:
        """Each path below `root`, relative to it, and whether it is a secret. Secret folders are not entered.

        `follow` says that the program follows links. `enter` is asked about each folder, by its relative path.
        A way back to a folder above counts as a secret: it leads to all of them again, under other paths.
        """
        secrets = self._request.secrets
        inodes = secrets.inodes()
        start = secrets.require_public(root, self._request.cwd).path
        pending: list[tuple[str, str, tuple[str, ...]]] = [(start, "", (start,))]
        while pending:
            folder, prefix, above = pending.pop()
            is_suspect = secrets.suspects_in(folder)
            for entry in self.listing(root, folder):
                relative, is_link = prefix + entry.name, entry.is_symlink()
                if is_link and not follow:
                    continue
                is_folder = entry.is_dir(follow_symlinks=False)
                is_ordinary = is_folder or entry.is_file(follow_symlinks=False)
                secret = False
                if not is_ordinary or entry.inode() in inodes or is_suspect(entry.name):
                    self._left -= _COST_OF_A_CHECK
                    secret = secrets.covers(entry.path, self._request.cwd)
                real = entry.path
                if is_link and not secret:
                    target = secrets.require_public(entry.path, self._request.cwd)
                    real, is_folder = target.path, target.is_folder
                secret = secret or real in above
                yield relative, secret
                if is_folder and not secret and enter(relative):
                    pending.append((real, f"{relative}/", (*above, real)))

    def secrets(self, root: str, *, follow: bool, enter: Callable[[str], bool] = lambda _: True) -> set[str]:
        return {path for path, secret in self.entries(root, follow=follow, enter=enter) if secret}
