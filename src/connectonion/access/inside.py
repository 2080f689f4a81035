"""A caller's scope and the classifier, as they hold inside a view. The host opens files for the caller by them.

Where the view shows the machine's files, both answer as they do outside, and the view's masks stand behind them. What a
sandbox has in its `/tmp`, its HOME and its draft is the caller's own, and never a secret.
"""

import errno
import os
import stat
from collections.abc import Callable

from connectonion.access.paths import Resolved, UnknowableError, prefixes, within
from connectonion.access.root import Root
from connectonion.access.rules import ReadFile
from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError, secret_error
from connectonion.core.text import printable

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


class InsideView:
    """A scope whose paths are those of a view. It is its own classifier too.

    `advice` gives the sentence that ends the refusal of a path outside the scope's `read` or `write`.
    """

    def __init__(self, scope: Scope, root: Root, advice: Callable[[str], str] = lambda key: "") -> None:
        self._scope, self.root, self._advice = scope.for_sandbox() if root.is_sandbox else scope, root, advice
        self._outside = scope.secrets
        self.project, self.home, self.read = scope.project, root.home or scope.secrets.home, self._scope.read

    @property
    def secrets(self) -> "InsideView":
        return self

    def _is_own(self, path: str) -> bool:
        """Whether a real path lies in the caller's own space."""
        if not self.root.is_sandbox or self.root.access(path) != "own":
            return False
        if within(path, self.project):
            return self._scope.draft
        return any(within(path, folder) for folder in (*_TEMPORARY, self.home))

    def reads_all_of(self, path: str) -> bool:
        return self._is_own(path) or self._scope.reads_all_of(path)

    def why_unreadable(self, path: str) -> str | None:
        return self._unless_shown(path, self._scope.why_unreadable)

    def why_unlisted(self, path: str) -> str | None:
        return self._unless_shown(path, self._scope.why_unlisted)

    def _unless_shown(self, path: str, why_not: Callable[[str], str | None]) -> str | None:
        """The scope's refusal, unless the path is the caller's own, or a public part of a sandbox's toolchain."""
        if self._is_own(path) or (why := why_not(path)) is None:
            return None
        if self.root.is_sandbox and self.root.access(path) == "read":
            shown = (self.root.look(above)[0] for above in prefixes(path) if self.root.access(above) == "read")
            if all(status is None or status.st_mode & stat.S_IROTH for status in shown):
                return None
        return self._with_advice(why, "read")

    def why_unwritable(self, path: str, *, is_public: bool = False) -> str | None:
        if self._is_own(path) and not within(path, self.project):
            return None
        if why := self._scope.why_unwritable(path, is_public=is_public):
            return why if any(within(path, root) for root in self._scope.write) else self._with_advice(why, "write")
        if self.root.access(path) == "read":
            return "is read-only in this caller's sandbox"
        return "belongs to another user" if os.geteuid() == 0 and self._needs_root(path) else None

    def _with_advice(self, why: str, key: str) -> str:
        return ". ".join(filter(None, (why, self._advice(key))))

    def _needs_root(self, path: str) -> bool:
        """Whether only root's power over other users' files could write a path. A sandbox's root has none."""
        status = next(filter(None, (self.root.look(above)[0] for above in prefixes(path))), None)
        if status is None or status.st_uid == 0:
            return False
        return not status.st_mode & (stat.S_IWGRP if status.st_gid == os.getegid() else stat.S_IWOTH)

    def require_public(self, path: str, cwd: str) -> Resolved:
        """Where the path leads in the view. Raises SecretError if that is a secret."""
        try:
            resolved = self.root.resolve(path, cwd)
        except UnknowableError:
            raise secret_error(path) from None
        if self.root.is_kernels(resolved.path):
            return self._outside.require_public(resolved.path, "/")
        links = tuple(link for link in resolved.links if self.root.access(link) != "own")
        is_machines = self.root.access(resolved.path) != "own"
        if self.root.is_mask(resolved.status) or (is_machines and self._outside.hides(resolved._replace(links=links))):
            raise secret_error(path)
        return resolved

    def would_cover(self, path: str, read: ReadFile) -> bool:
        return not self._is_own(path) and self._outside.would_cover(path, read)

    def suspect_names_in(self, folder: str) -> Callable[[str], object]:
        if self._is_own(folder):
            mounted = {name for above, name in map(os.path.split, self.root.mounts) if above == folder}
            return mounted.__contains__
        if folder in ("/", "/dev") or self.root.access(folder) == "own":
            return lambda _: True
        return self._outside.suspect_names_in(folder)

    def open(self, path: str, cwd: str) -> int:
        """As `Secrets.open`, through the view, and inside the scope."""
        if "\0" in path or not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        resolved = self.require_public(path, cwd)
        if why := self.why_unreadable(resolved.path):
            raise SecretError(f"`{printable(path)}` {why}")
        if self.root.is_kernels(resolved.path):
            return self._outside.open(resolved.path, "/")
        fd = self.root.open(resolved.path + "/" * path.endswith("/"), os.O_NONBLOCK | os.O_NOCTTY)
        try:
            status = os.fstat(fd)
            if stat.S_ISDIR(status.st_mode):  # as a command's stdin, it would open a way in through /dev/stdin/NAME
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            judged = resolved.status
            if not (judged and os.path.samestat(status, judged)):  # an editor may have saved the file just now
                judged = self.require_public(resolved.path, "/").status
            if not (judged and os.path.samestat(status, judged)):
                raise SecretError(f"`{printable(path)}` changed while it was being opened; try again")
            os.set_blocking(fd, True)
        except BaseException:
            os.close(fd)
            raise
        return fd
