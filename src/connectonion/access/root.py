"""The root folder through which the host opens a caller's files."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from connectonion.access.paths import prefixes


@dataclass(frozen=True, eq=False)
class Root:
    """The root of a view, or with no `fd` the machine's own. Its descriptor stays open for as long as it is held."""

    fd: int | None = None
    # For each mount: "read" or "write" if it shows the machine's files, and "own" for the caller's or for none.
    mounts: Mapping[str, str] = field(default_factory=lambda: {"/": "write"})
    home: str | None = None  # what `~` means inside, if that is not the host's home folder
    mask_device: int | None = None  # a file on this device is a mask, or stands in for a secret

    def access(self, path: str) -> str:
        """`read`, `write`, or `own` for a real path at which the view does not have the machine's file."""
        return next((self.mounts[above] for above in prefixes(path) if above in self.mounts), self.mounts["/"])


MACHINE = Root()
