"""Turn what the finder has found into the steps that keep one view from reading or changing it.

A mask is a mount on one file, so it falls off when the owner saves that file by rename. The finder then reports the
path anew, and its steps are taken again.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from connectonion.access import known
from connectonion.access.finder import Found
from connectonion.access.paths import folders_above, lstat, prefixes, real_path, resolve, within
from connectonion.access.root import Root
from connectonion.access.scope import Scope
from connectonion.access.secrets import SecretError, Secrets
from connectonion.core.quick_work import OnlyQuickWork, may_take_long

Step = tuple[Any, ...]  # a name that the keeper knows, a path, and any further argument


class Masks:
    """Plans the masks of one view, and remembers those that the keeper has been asked to place.

    `searched` are the outermost paths of a sandbox's scope. `scope` is None for the view of the machine.
    """

    def __init__(self, root: Root, searched: Sequence[str], scope: Scope | None) -> None:
        self._root, self._searched, self.scope = root, searched, scope
        self._roots = [path for path, access in root.mounts.items() if access != "own"]
        beside_draft = [root for root in self._roots if scope and scope.is_in_draft(root)]
        self._trees = (*searched, *beside_draft, "/etc")
        self._seen: Mapping[str, Found] | None = None
        self._done: dict[str, Found] = {}
        self._git: dict[str, tuple[bytes | None, object]] = {}
        self._waiting: dict[str, Found] = {}  # what has appeared during a command, and gets its steps before the next
        self._owners_repositories: set[str] = set()  # each `.git` that has been made read-only
        self.has_strays = False  # a masked file has been renamed or made public, so its mask may have to go
        self._latest: set[int] = set()  # the inodes that the latest steps were for
        self.may_have_missed = False  # a file moved while its mask was on the way, so plan once more

    def are_current(self, secrets: Secrets, trees: tuple[str, ...], between_commands: bool) -> bool:
        """Whether the view needs no further step. It never blocks: where it would have to search, it returns False."""
        with suppress(SecretError), OnlyQuickWork():
            is_same = self._search(secrets, trees) is self._seen and self._in_git(secrets) == self._git
            return is_same and not (between_commands and self._waiting)
        return False

    def _search(self, secrets: Secrets, trees: tuple[str, ...]) -> Mapping[str, Found]:
        if self.scope is None:
            return secrets.search(trees)
        secrets.finder.protect(held.path for held in self.scope.protected)
        return secrets.search(self._trees, self._roots)

    def _in_git(self, secrets: Secrets) -> dict[str, tuple[bytes | None, object]]:
        """The paths of repositories to hide.

        Each has its cleaned copy or None, and a value that changes with the file.
        """
        paths = secrets.git_paths(secrets.repositories().values(), self._trees) if self.scope else {}
        shown = {path: each for path, each in paths.items() if not (self.scope and self.scope.is_in_draft(path))}
        return {path: (cleaned, _identity(path, is_folder=cleaned is None)) for path, cleaned in shown.items()}

    def next_steps(self, secrets: Secrets, trees: tuple[str, ...], *, between_commands: bool) -> list[Step]:
        """The steps that bring the view up to date. They count as taken. Raises SecretError."""
        found, git = self._search(secrets, trees), self._in_git(secrets)
        if found is self._seen and git == self._git and not (between_commands and self._waiting):
            return []
        may_take_long()
        steps = [] if self._seen is not None else list(self._first_steps(secrets))
        done, latest, self._waiting = {}, set(), {}
        for path, item in sorted(found.items()):
            if self._root.access(path) == "own":
                continue
            if self._done.get(path) != item:
                # Wait for the next command: `git init` must finish, and a file in /etc often starts as private.
                if item.kind in ("repository", "private") and not between_commands:
                    self._waiting[path] = item
                    continue
                steps += self._steps_for(path, item, secrets)
                latest.add(item.inode)
            done[path] = item
        self.may_have_missed, self._latest = not latest.isdisjoint(self._latest) or git != self._git, latest
        self.has_strays |= any(
            done.get(path, old._replace(kind="link")).kind != old.kind for path, old in self._done.items()
        )
        for path, (cleaned, _) in git.items():
            if self._git.get(path) != git[path]:
                steps += self._git_steps(path, cleaned)
        self.has_strays |= not self._git.keys() <= git.keys()
        if self._seen is None:  # nothing runs yet, so pin first: a pin is slower once masks lie beside it
            steps.sort(key=lambda step: step[0] != "pin")
        self._seen, self._done, self._git = found, done, git
        return list(dict.fromkeys(steps))

    def leave_new_repositories_writable(self) -> None:
        """Treat each `.git` that appeared during a command as the caller's own. That command could write it already."""
        for path, item in list(self._waiting.items()):
            if item.kind == "repository" and path not in self._owners_repositories:
                self._done[path] = self._waiting.pop(path)

    def unmasking(self, masked: list[str], secrets: Secrets) -> list[Step]:
        """The steps that take the masks off those of these paths that no longer need one."""
        may_take_long()
        found = secrets.search()
        needed = {path for path in masked if path in found and found[path].kind not in ("repository", "read_only")}
        lifted = {path for path in masked if path not in needed and not secrets.covers(path)}
        steps: list[Step] = [("unmask", path) for path in lifted]
        # What lay under a mask needed no steps until now.
        for path, item in sorted(found.items()):
            if not lifted.isdisjoint(prefixes(path)):
                steps += self._steps_for(path, item, secrets)
        for path, (cleaned, _) in self._git.items():
            if not lifted.isdisjoint(prefixes(path)):
                steps += self._git_steps(path, cleaned)
        return steps

    def _first_steps(self, secrets: Secrets) -> Iterator[Step]:
        for root in self._roots:
            if secrets.finder.is_secret(root):  # the scope names something inside a secret folder
                yield "mask", root
            elif self._root.access(root) == "write":
                yield from self._pins(root)
        if self.scope and self.scope.draft:
            yield from self._pins(self.scope.project)

    def _steps_for(self, path: str, item: Found, secrets: Secrets) -> Iterator[Step]:
        scope, is_writable = self.scope, self._root.access(path) == "write"
        match item.kind:
            case "secret" if path == secrets.finder.rules.own_folder:
                yield "replace", path, tuple(_public_settings(path, secrets))
            case "secret":
                yield "mask", path
            case "link":
                pass  # its target is found too
            case _ if scope is None:
                return  # the guards and Landlock keep shipped entries from all that follows
            case "unsearched" | "socket":
                yield "mask_socket" if item.kind == "socket" else "mask", path
                return
            case "pipe" | "private":
                if not is_writable and (item.kind == "pipe" or not any(within(path, r) for r in self._searched)):
                    yield "mask", path  # root needs no capability to read a private file that it owns
                return
            case "repository" if is_writable and scope and path not in scope.write and path.endswith("/.git"):
                self._owners_repositories.add(path)
                yield from self._read_only(path)
            case "read_only" if is_writable and scope and scope.why_unwritable(path, is_public=True):
                yield from self._read_only(path)
            case _:
                return
        # Pin its folders, since under another path the next sandbox might find it public or writable.
        yield from self._pins(path)

    def _git_steps(self, path: str, cleaned: bytes | None) -> Iterator[Step]:
        # The scope may name a part of the folder alone.
        for hidden in (path, *(root for root in self._roots if within(root, path))):
            yield ("mask", hidden) if cleaned is None else ("replace", hidden, cleaned)
        yield from self._pins(path)

    def _read_only(self, path: str) -> Iterator[Step]:
        if self._root.access(real := real_path(path)) == "write":
            yield "read_only", real
            yield from self._pins(real)

    def _pins(self, path: str) -> Iterator[Step]:
        """The steps that stop a caller from renaming a folder above a path, or replacing a link on the way to it."""
        if self.scope and self.scope.in_place:
            links = resolve(path, "/").links
            for pinned in (*links, *(folder for each in (path, *links) for folder in folders_above(each))):
                if self._root.access(os.path.dirname(pinned)) == "write":
                    yield "pin", pinned


def _identity(path: str, *, is_folder: bool) -> object:
    status = lstat(path)
    return status and (status.st_ino, is_folder or status.st_ctime_ns)


def _public_settings(folder: str, secrets: Secrets) -> Iterator[tuple[str, bytes]]:
    """The files of the project's own `.co/` that commands can open, with their contents."""
    for name in known.PUBLIC_SETTINGS:
        if not secrets.covers(path := f"{folder}/{name}"):
            with suppress(OSError), open(path, "rb") as file:
                yield name, file.read()
