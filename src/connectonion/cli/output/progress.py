"""A progress bar for bytes, on stderr. Where that is not a terminal, nothing is drawn."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from connectonion.cli.output.sinks import write_fully
from connectonion.core.text import printable

_CELLS = 20
_LONGEST_LABEL = 30
_REDRAW_SECONDS = 0.2
_CLEAR = "\r\x1b[K"


def has_progress_bar() -> bool:
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


class ProgressBar:
    """Redraws itself from a thread, so that a copy that stalls is seen to. Its last state stays on the screen.

    `progress` gives the bytes done, and the total if it is known.
    """

    def __init__(self, label: str, progress: Callable[[], tuple[int, int | None]]) -> None:
        self._label, self._progress = printable(label)[-_LONGEST_LABEL:], progress
        self._is_shown = has_progress_bar()
        self._started = time.monotonic()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._redraw, name="co-progress", daemon=True)

    def __enter__(self) -> Self:
        if self._is_shown:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self._ended.set()
            self._thread.join()
            self._write(f"{self._line()}\n" if self._progress()[0] else _CLEAR)

    def note(self, lines: str) -> None:
        """Print whole lines above the bar."""
        self._write(_CLEAR + lines if self._is_shown else lines)

    def _redraw(self) -> None:
        while not self._ended.wait(_REDRAW_SECONDS):
            self._write(self._line())

    def _line(self) -> str:
        (done, total), seconds = self._progress(), time.monotonic() - self._started
        figures = f"{_amount(done)}, {_amount(done / seconds)}/s"
        if total:
            share = min(1.0, done / total)
            figures = f"[{'#' * int(_CELLS * share):.<{_CELLS}}] {int(100 * share)}% {figures}"
            if 0 < share < 1:
                figures += f", {seconds / share - seconds:.0f} s left"
        # With wrapping off, a bar wider than the window is cut, and stays on the one row that can be cleared.
        return f"{_CLEAR}\x1b[?7l{self._label} {figures}\x1b[?7h"

    def _write(self, text: str) -> None:
        with suppress(OSError):  # the terminal may be what went away
            write_fully(2, text.encode())


def _amount(size: float) -> str:
    unit, factor = next((each for each in (("GB", 1e9), ("MB", 1e6)) if size >= each[1]), ("kB", 1e3))
    return f"{size / factor:.1f} {unit}"
