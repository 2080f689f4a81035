"""List what a program that walks folders must leave out: secrets, and paths outside the caller's scope."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

from connectonion.access.paths import scan_folder, within
from connectonion.access.secrets import SecretError
from connectonion.core.quick_work import may_take_long
from connectonion.gate.guards.program import skip_notice
from connectonion.gate.guards.request import GuardRequest, OutOfScope, unsafe

MAX_ENTRIES = 50_000  # in all of one command's walks
_COST_OF_A_CHECK = 10  # in entries

# Why a path is left out, as a notice says it. Most notices omit "own folder", the `.co/` that every project has.
Reason = Literal["secret", "unreadable path", "looping link", "own folder"]
Hidden = dict[str, Reason]  # by the path below the folder that was named


class FolderWalk:
    """Walks folders for one command, up to `MAX_ENTRIES` in all."""

    def __init__(self, request: GuardRequest) -> None:
        self._request = request
        self._left = MAX_ENTRIES

    def hidden(
        self, root: str, *, follow: bool, devices: bool = False, enter: Callable[[str], bool] = lambda _: True
    ) -> Hidden:
        """The outermost paths below a folder that a program would open, and must not.

        The finder knows the secrets, so most searches need no walk. `devices` says that the program reads those too.
        """
        request = self._request
        real = request.resolve(root).path
        if follow or devices or within(real, "/proc") or not request.scope.reads_all_of(real):
            return {path: reason for path, reason in self.entries(root, follow=follow, enter=enter) if reason}
        secrets = (path for path in request.secrets.below(real) if not os.path.islink(path))
        return {os.path.relpath(path, real): self._secret_or_own(path) for path in secrets}

    def listing(self, root: str, folder: str) -> Iterator[os.DirEntry[str]]:
        """A folder's entries, counted against the bound. `root` is the operand that a refusal names."""
        may_take_long()
        for entry in scan_folder(folder):
            self._left -= 1
            if self._left < 0:
                raise unsafe(root, "holds too many files to check for secrets; name a smaller folder")
            yield entry

    def entries(
        self, root: str, *, follow: bool, enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Reason | None]]:
        """Each path below `root`, relative to it, and why it is left out, if it is. Such a folder is not entered.

        `follow` says that the program follows links. `enter` is asked about each folder, by its relative path.
        A link back to a folder above is left out, since through it every secret would be met again by another path.
        """
        request = self._request
        start = request.resolve(root).path
        pending: list[tuple[str, str, tuple[str, ...]]] = [(start, "", (start,))]
        while pending:
            folder, prefix, above = pending.pop()
            is_in_scope = request.scope.reads_all_of(folder)  # in a system folder, each entry must be checked
            is_suspect = request.secrets.suspects_in(folder)
            for entry in self.listing(root, folder):
                relative, is_link = prefix + entry.name, entry.is_symlink()
                if is_link and not follow:
                    continue
                reason: Reason | None = None
                if is_suspect(entry):
                    self._left -= _COST_OF_A_CHECK
                    reason = self._why_hidden(entry.path)
                elif not is_in_scope and request.scope.why_unreadable(entry.path):
                    reason = "unreadable path"
                real, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
                if is_link and not reason:
                    target = request.resolve(entry.path)
                    real, is_folder = target.path, target.is_folder
                    reason = "looping link" if real in above else None
                yield relative, reason
                if is_folder and not reason and enter(relative):
                    pending.append((real, f"{relative}/", (*above, real)))

    def _why_hidden(self, path: str) -> Reason | None:
        try:
            self._request.resolve(path)
        except SecretError:
            return self._secret_or_own(path)
        except OutOfScope:
            return "unreadable path"
        return None

    def _secret_or_own(self, path: str) -> Reason:
        return "own folder" if path == self._request.secrets.finder.rules.own_folder else "secret"


def notice_of(program: str, hidden: Mapping[str, str]) -> str:
    """A line for each reason why paths were left out."""
    reasons = sorted(set(hidden.values()) - {"own folder"})
    lines = (skip_notice(program, (path for path in hidden if hidden[path] == reason), reason) for reason in reasons)
    return "\n".join(lines)


def matches(name: str, globs: Iterable[str]) -> bool:
    """Whether one of a caller's globs matches a name, as nearly as Python can tell."""
    plain = (re.sub(r"\\(.)", lambda escape: f"[{escape[1]}]", glob).replace("[^", "[!") for glob in globs)
    return any(fnmatch.fnmatchcase(name, glob) for glob in plain)


def literal_glob(name: str) -> str:
    """A glob that matches only this name, for grep, diff and rg, which drops white space at a glob's end."""
    return re.sub(r"\s\Z", r"[\g<0>]", re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", name))
