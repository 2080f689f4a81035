"""What a verb gives back. A guest's Python tools get it from the daemon, so this loads no Playwright."""

from collections.abc import Callable
from typing import Any, NamedTuple


class VerbResult(NamedTuple):
    """What a verb prints."""

    text: str
    data: Any  # what --json prints
    is_image: bool = False
    is_action: bool = False  # the text reports an action and is not data, so notes may be added to it
    file: bytes | None = None  # printed as it is, in place of the text

    def with_notes(self, take_notes: Callable[[], list[str]]) -> "VerbResult":
        """For a Python tool, which has no stderr: notes are added to an action's text, but never to data."""
        return self._replace(text="\n".join([self.text, *take_notes()])) if self.is_action else self
