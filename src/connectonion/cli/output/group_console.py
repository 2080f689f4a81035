"""The terminal during a group call: a progress bar that stays below the output, and a closing summary."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from connectonion.cli.output.progress import CLEAR_LINE, bar_text, has_progress_bar, status_line
from connectonion.cli.output.sinks import write_fully
from connectonion.core.result import ExecResult

_NAMES_SHOWN = 8
_OUTCOMES = {
    None: "ok",
    "failed": "failed",
    "blocked": "blocked",
    "limit": "over a limit",
    "timeout": "timed out",
    "auth": "did not let you in",
    "onboarding": "did not let you in",
    "transport": "not reached",
}


class Console:
    """Writes a group call's output, and counts how its hosts ended. The bar and the summary need a terminal."""

    def __init__(self, names: Sequence[str]) -> None:
        self._total = len(names)
        self._unfinished = dict.fromkeys(names)
        self._by_outcome: dict[str, list[str]] = {"ok": []}
        self._is_terminal = os.isatty(2)
        self._wants_bar = has_progress_bar()
        self._bar_is_shown = False
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        self._draw_bar()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the terminal may have closed
            self._clear_bar()
            if self._is_terminal:
                write_fully(2, f"{self._summary()}\n".encode())

    def write(self, fd: int, lines: bytes) -> None:
        if lines:
            with self.aside():
                write_fully(fd, lines)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Hide the bar while whole lines are written."""
        self._clear_bar()
        yield
        self._draw_bar()

    def count(self, name: str, result: ExecResult) -> None:
        del self._unfinished[name]
        self._by_outcome.setdefault(_OUTCOMES[result.error_kind], []).append(name)
        self._draw_bar()

    def skip_the_rest(self) -> None:
        """Name the hosts that `--fail-fast` did not start, if any, even where stderr is not a terminal."""
        if skipped := list(self._unfinished):
            self._by_outcome["not started"], self._unfinished = skipped, {}
            self.write(2, f"not started, because a host failed: {','.join(skipped)}\n".encode())

    def _draw_bar(self) -> None:
        if not self._wants_bar:
            return
        done = self._total - len(self._unfinished)
        failed = done - len(self._by_outcome["ok"])
        line = f"{bar_text(done, self._total)} {done}/{self._total}"
        line += f", {failed} failed" if failed else ""
        line += f", waiting for {_some(list(self._unfinished))}" if self._unfinished else ""
        write_fully(2, status_line(line).encode())
        self._bar_is_shown = True

    def _clear_bar(self) -> None:
        if self._bar_is_shown:
            self._bar_is_shown = False
            write_fully(2, CLEAR_LINE.encode())

    def _summary(self) -> str:
        outcomes = {**self._by_outcome, "unfinished": list(self._unfinished)}
        parts = [f"{len(outcomes.pop('ok'))} of {self._total} ok"]
        parts += [f"{len(names)} {outcome} ({_some(sorted(names))})" for outcome, names in outcomes.items() if names]
        return f"{', '.join(parts)} in {time.monotonic() - self._started:.1f} s"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
