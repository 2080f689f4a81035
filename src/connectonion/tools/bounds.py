"""What the file tools and copies need to know of a scope, and the two scopes that are not the gate's."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from connectonion.access.paths import Resolved, within
from connectonion.access.root import MACHINE, Root
from connectonion.access.rules import ReadFile
from connectonion.access.secrets import Secrets
from connectonion.core.errors import BLOCKED, UserError
from connectonion.core.text import printable


class AccessError(UserError):
    """The path is outside the caller's scope."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"`{printable(path)}` {why}", BLOCKED)
        self.path = path


class KnowsSecrets(Protocol):
    """What they ask about secrets: `Secrets` answers for the machine, and `InsideView` for a view."""

    project: str
    home: str

    def require_public(self, path: str, cwd: str) -> Resolved: ...

    def would_cover(self, path: str, read: ReadFile) -> bool: ...

    def suspect_names_in(self, folder: str) -> Callable[[str], object]: ...

    def open(self, path: str, cwd: str) -> int: ...


class Bounds(Protocol):
    """What they need of a scope: the gate's `Scope`, an `InsideView`, or an `OpenScope`."""

    @property
    def secrets(self) -> KnowsSecrets: ...

    @property
    def root(self) -> Root: ...

    @property
    def read(self) -> tuple[str, ...] | None: ...

    def reads_all_of(self, path: str) -> bool: ...

    def why_unreadable(self, path: str) -> str | None: ...

    def why_unlisted(self, path: str) -> str | None: ...

    def why_unwritable(self, path: str, *, is_public: bool = False) -> str | None: ...


class OpenScope(NamedTuple):
    """A scope of everything at or below `top`, except secrets. It is for a caller with a login, or for this user."""

    secrets: KnowsSecrets
    top: str = "/"
    root: Root = MACHINE

    @property
    def read(self) -> tuple[str, ...]:
        return (self.top,)

    def reads_all_of(self, path: str) -> bool:
        return within(path, self.top)

    def why_unreadable(self, path: str) -> str | None:
        return None if self.reads_all_of(path) else f"leads out of {printable(self.top)}, through a link"

    def why_unlisted(self, path: str) -> str | None:
        return self.why_unreadable(path)

    def why_unwritable(self, path: str, *, is_public: bool = False) -> str | None:
        return self.why_unreadable(path)


class NoSecrets(Secrets):
    """A `Secrets` that hides nothing, for someone who can reach every file anyway."""

    def __init__(self, project: str, home: str) -> None:
        self.project, self.home = project, home  # `Secrets.__init__` would also build an index

    def hides(self, resolved: Resolved) -> bool:
        return False

    def would_cover(self, path: str, read: ReadFile) -> bool:
        return False

    def suspect_names_in(self, folder: str) -> Callable[[str], object]:
        return lambda _: False
