"""What each argument of a verb may be. An argument of one name means the same in every verb."""

import json
import re
from collections.abc import Callable

from connectonion.browser import urls
from connectonion.core.errors import UsageError

_YEAR = 365 * 86400
LEVELS = ("debug", "log", "info", "warning", "error")


def convert(name: str, text: str) -> object:
    try:
        return _READERS.get(name, str)(text)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name.upper()} must be {error}, not {text!r}") from None


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "yes", "on", "1")


def _whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return read


def _number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError("a number, 0 or more")
    return float(text)


def duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]?)", text.lower())
    seconds = float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1) if match else 0
    if not 0 < seconds <= _YEAR:
        raise ValueError("a duration such as 30s, 10m or 2h")
    return seconds


def _matching(pattern: str, meaning: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text, re.IGNORECASE | re.DOTALL):
            raise ValueError(meaning)
        return text

    return read


def _json(text: str) -> str:
    try:
        json.loads(text)
    except ValueError:
        raise ValueError("JSON") from None
    return text


def _label(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > 200:
        raise ValueError("printable text of up to 200 characters")
    return text


def _level(text: str) -> str:
    level = "warning" if text.lower() == "warn" else text.lower()
    if level not in LEVELS:
        raise ValueError(f"one of {', '.join(LEVELS)}")
    return level


_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("index", "number", "max_chars"), _whole(0, 10**9)),
    **dict.fromkeys(("width", "height"), _whole(1, 16384)),
    **dict.fromkeys(("timeout", "seconds", "hours", "x", "y"), _number),
    **dict.fromkeys(("target", "element", "selector", "task", "js", "glob"), _matching(r".*\S.*", "some text")),
    **dict.fromkeys(("path", "file"), _matching("[^\0]+", "the name of a file")),
    **dict.fromkeys(("tab", "who", "name"), _label),
    "times": _whole(0, 1000),
    "needs": duration,
    "checked": boolean,
    "url": urls.normalize,
    "args_json": _json,
    "level": _level,
    "key": _matching(".+", "a key such as Enter or Control+a"),
    "status": _matching(r"([1-5][0-9x]{2}(-[1-5][0-9]{2})?,?)+|failed", "like 404, 4xx, 400-499 or failed"),
    "engine": _matching("system|auto", "system or auto (the paid engine is left out of this implementation)"),
}
