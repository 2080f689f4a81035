"""The limits on the disk that a draft takes."""

import shutil

from connectonion.config.settings import Limits
from connectonion.core.disk import is_low
from connectonion.core.errors import UserError

_LOOK_BYTES = 8 << 20


class LimitError(UserError):
    """Names the limit that was reached, and the fix."""


class Room:
    """Counts what one step writes below a folder, and stops it before it passes a limit."""

    def __init__(self, folder: str, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._taken, self._looked_at = 0, -_LOOK_BYTES

    def take(self, size: int, what: str) -> None:
        """Call before writing `size` bytes. Raises LimitError."""
        self._taken += size
        if self._taken > self._limits.draft_bytes:
            self.check_total(self._taken, f"with {what}, the draft's new files come to")
        if self._taken - self._looked_at >= _LOOK_BYTES:
            self._looked_at = self._taken
            self.need(size, what)

    def need(self, size: int, what: str) -> None:
        """Raises LimitError unless the disk has room for `size` bytes."""
        if is_low(self._folder, self._limits.disk_free_bytes, size):
            raise LimitError(
                f"the host's disk has no room for {what}: {spell_size(shutil.disk_usage(self._folder).free)} is free, "
                "and it keeps what its disk_free_bytes limit says. Free some space on the disk of ~/.co."
            )

    def left(self) -> int:
        """The most that a step may write whose size is not known beforehand. Raises LimitError on a full disk."""
        self.need(0, "the draft's commits")
        return min(shutil.disk_usage(self._folder).free // 4, self._limits.draft_bytes)

    def check_total(self, size: int, subject: str) -> None:
        if size > self._limits.draft_bytes:
            raise LimitError(
                f"{subject} more than {spell_size(self._limits.draft_bytes)}, the host's draft_bytes limit. Have git "
                "ignore what is large, or raise `limits: {draft_bytes: ...}` in host.yaml."
            )


def spell_size(size: float) -> str:
    units = iter(("bytes", "KiB", "MiB", "GiB", "TiB"))
    while (unit := next(units)) != "TiB" and size >= 1024:
        size /= 1024
    return f"{size:.4g} {unit}"
