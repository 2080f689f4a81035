"""What the two ends of a copy share: their scopes, their tally, and the rules for names and links.

A host and a caller run the same `Sender` and `Receiver`, each inside a scope. The host's is the one that the gate gives
the caller. The caller's own is the folder that it sends, or the target that it named.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from connectonion.access.paths import Resolved, within
from connectonion.access.secrets import SecretError, Secrets
from connectonion.core.errors import UsageError
from connectonion.core.text import printable
from connectonion.protocol import files
from connectonion.tools import scoped
from connectonion.tools.bounds import AccessError, Bounds, NoSecrets, OpenScope
from connectonion.tools.skipped import Reason, Skipped

# Why the whitelist's entries keep a path from a copy, or None. A folder's path ends in a slash.
WhyRefused = Callable[[str], str | None]

_HOSTS_OWN = Reason(files.HOSTS_OWN, files.HOSTS_OWN)


class Tally:
    """How far a copy has got, and what it has left out. Another thread may read the counts, for a progress bar."""

    def __init__(self) -> None:
        self.files = self.size = 0
        self.total: int | None = None  # the size to expect, if it is known
        self._left_out = Skipped()

    def leave_out(self, path: str, why: Reason) -> None:
        self._left_out.add(path, _HOSTS_OWN if os.path.basename(path) == ".co" else why)

    def summary(self) -> str:
        file_unit, size_unit = "file" if self.files == 1 else "files", "byte" if self.size == 1 else "bytes"
        return f"{self.files} {file_unit}, {self.size} {size_unit}\n"

    def notes(self) -> bytes:
        return self._left_out.notes(files.LEFT_OUT)


def writing_below(project: str, home: str, path: str) -> OpenScope:
    """The scope for a copy's target, where the one who named it may write anything, secrets included."""
    return confined(OpenScope(NoSecrets(project, home)), path)


def reading_anywhere(secrets: Secrets, path: str) -> OpenScope:
    """The scope for a source, where the one who named it may read anything. It hides secrets, unless one is named."""
    unguarded = OpenScope(NoSecrets(secrets.project, secrets.home))
    found = scoped.readable(unguarded, path)
    is_file = found.status is not None and not found.is_folder
    return unguarded if is_file or secrets.covers(found.path) else OpenScope(secrets)


def confined(scope: OpenScope, path: str) -> OpenScope:
    """The part of a scope that lies at or below a path."""
    return scope._replace(top=scoped.readable(scope, path).path)


def name_of(path: str) -> str:
    """The name that a source takes in a target folder. As with cp, `dir/.` has none, so its contents go there."""
    name = os.path.basename(path.rstrip("/"))
    return name if files.is_name(name) and path.rstrip("/") != "~" else ""


def require_distinct_names(paths: Iterable[str]) -> None:
    """Refuse sources of which one would replace another in the target folder."""
    if twice := [name for name, count in Counter(map(name_of, paths)).items() if count > 1]:
        raise UsageError(same_name(twice[0]))


def same_name(name: str) -> str:
    return f"two sources are named `{printable(name or '.')}`, and one would replace the other"


def is_folder(scope: Bounds, path: str) -> bool:
    """Whether the path is a folder that the caller may read."""
    with suppress(AccessError, SecretError):
        return scoped.readable(scope, path).is_folder
    return False


def matches(name: str, pattern: str) -> bool:
    """Match as a shell does: a name that starts with a dot needs a pattern that does."""
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def stays_inside(scope: Bounds, tree: str, folder: str, text: str) -> Resolved | None:
    """Where a link with this text in a real folder leads, if it never leaves the real folder `tree` on its way.

    A `..` may follow only a real folder. After a link or a missing name, its meaning could be changed by a later copy.
    Raises SecretError or AccessError.
    """
    here = folder
    if text.startswith("/") or not within(here, tree):
        return None
    for name in text.split("/"):
        if name == "..":
            found = scoped.readable(scope, here or "/")
            if here == tree or found.links or not found.is_folder:
                return None
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            here += f"/{name}"
    found = scoped.readable(scope, here or "/")
    return found if all(within(path, tree) for path in (found.path, *found.links)) else None


def needs_recursion(path: str) -> str:
    return f"`{printable(path)}` is a folder. Copy it with -r."
