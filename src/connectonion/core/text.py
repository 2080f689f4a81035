"""Text as people type and read it: durations, sizes, and other people's words made safe for a terminal."""

import math
import re
import time
from collections.abc import Mapping
from functools import lru_cache

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_LONGEST_SECONDS = 1e10  # three centuries, so that any deadline is still a date


def parse_quantity(text: str, units: Mapping[str, float]) -> float | None:
    """A number of zero or more, times its unit. None if the text is anything else. `1,000` and `1_000` are numbers."""
    text = text.strip().lower()
    number = text.rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = text[len(number) :]
    if "," in number and re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?\s*", number):
        number = number.replace(",", "")
    try:
        value = round(float(number) * units[unit], 9)
    except (KeyError, ValueError):
        return None
    return value if 0 <= value < math.inf else None


def parse_duration(text: str) -> float | None:
    """The seconds in `90`, `90s`, `5m`, `2h` or `7d`."""
    seconds = parse_quantity(text, _SECONDS)
    return None if seconds is None else min(seconds, _LONGEST_SECONDS)


def parse_size(text: str) -> int | None:
    """The bytes in `4096`, `64K` or `16MiB`. As with coreutils, `1M` and `1MiB` are 2**20, and `1MB` is 10**6."""
    size = parse_quantity(text, _BYTES)
    return None if size is None or size >= 1 << 63 else int(size)


def spell_duration(seconds: float) -> str:
    """The reverse of `parse_duration`, in the largest unit that divides it."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit] and not seconds % _SECONDS[unit]), "s")
    return f"{seconds / _SECONDS[unit]:g}{unit}"


@lru_cache(maxsize=1)  # the audit log asks for the same second again and again
def utc_time(seconds: float) -> str:
    """A moment, given in seconds since the epoch, as ISO 8601."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def utc_time_ms(nanoseconds: int) -> str:
    """As `utc_time`, to the millisecond, for a moment that is given as `time.time_ns` does."""
    seconds, milliseconds = divmod(nanoseconds // 1_000_000, 1000)
    return f"{utc_time(seconds)[:-1]}.{milliseconds:03}Z"


def shortened(text: str, limit: int) -> str:
    """About `limit` characters of the text: its start, and its end, where commands put their verdict."""
    if len(text) <= limit:
        return text
    note = f"\n[... shortened: {len(text) - limit} of {len(text)} characters are left out here ...]\n"
    return text[: limit // 2] + note + text[-(limit - limit // 2) :]


def printable(text: str) -> str:
    """One line, with newlines, escapes and invisible or direction-changing characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """As `printable`, for prose that may keep its line breaks and tabs."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
