"""What a copy or a search passed over, counted by reason, so that no result looks whole when it is not."""

from collections import Counter
from typing import NamedTuple

from connectonion.core.text import printable

_NAMES_SHOWN = 3


class Reason(NamedTuple):
    """Why something was passed over, in words for one and for several."""

    one: str
    several: str
    advice: str = ""


SECRET = Reason("secret", "secrets")
OUT_OF_BOUNDS = Reason("link or path that is out of bounds", "links or paths that are out of bounds")


class Skipped:
    """The paths that were passed over: how many for each reason, and the first few."""

    def __init__(self) -> None:
        self._counts: Counter[Reason] = Counter()
        self._examples: dict[Reason, list[str]] = {}

    def add(self, path: str, why: Reason) -> None:
        self._counts[why] += 1
        if self._counts[why] <= _NAMES_SHOWN:
            self._examples.setdefault(why, []).append(printable(path))

    def notes(self, verb: str) -> bytes:
        """A line for each reason, such as `skipped 2 secrets: .env, id_rsa`."""
        lines = []
        for why, count in self._counts.items():
            shown = ", ".join(self._examples[why] + (["..."] if count > _NAMES_SHOWN else []))
            lines.append(f"{verb} {count} {why.one if count == 1 else why.several}: {shown}{why.advice}\n")
        return "".join(lines).encode()
