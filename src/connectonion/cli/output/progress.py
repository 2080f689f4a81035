"""Progress bars on stderr. Where that is not a terminal, nothing is drawn."""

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
CLEAR_LINE = "\r\x1b[K"


def has_progress_bar() -> bool:
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


def bar_text(done: int, total: int) -> str:
    """Such as `[#####...............]`."""
    return f"[{'#' * (_CELLS * min(done, total) // total):.<{_CELLS}}]"


def status_line(text: str) -> str:
    """Replaces the terminal's last line. Wrapping is off, so that long text stays on the one row that is cleared."""
    return f"{CLEAR_LINE}\x1b[?7l{text}\x1b[?7h"


class ProgressBar:
    """A copy's progress in bytes. A thread redraws it, so a stall shows too. Its last state stays on the screen.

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
            self._write(f"{self._line()}\n" if self._progress()[0] else CLEAR_LINE)

    def note(self, lines: str) -> None:
        """Print whole lines above the bar."""
        self._write(CLEAR_LINE + lines if self._is_shown else lines)

    def _redraw(self) -> None:
        while not self._ended.wait(_REDRAW_SECONDS):
            self._write(self._line())

    def _line(self) -> str:
        (done, total), seconds = self._progress(), time.monotonic() - self._started
        figures = f"{_amount(done)}, {_amount(done / seconds)}/s"
        if total:
            share = min(1.0, done / total)
            figures = f"{bar_text(done, total)} {int(100 * share)}% {figures}"
            if 0 < share < 1:
                figures += f", {seconds / share - seconds:.0f} s left"
        return status_line(f"{self._label} {figures}")

    def _write(self, text: str) -> None:
        with suppress(OSError):  # the terminal may have closed
            write_fully(2, text.encode())


def _amount(size: float) -> str:
    unit, factor = next((each for each in (("GB", 1e9), ("MB", 1e6)) if size >= each[1]), ("kB", 1e3))
    return f"{size / factor:.1f} {unit}"
