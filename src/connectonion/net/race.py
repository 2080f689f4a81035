"""Try several ways to a peer side by side, best first, so that a silent one holds up the next only briefly."""

import _queue as queue  # all that is used of `queue`, without the cost of its other classes
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Race(Generic[T]):
    """Attempts that each run on a thread. The first result wins, and `close` is given any later one."""

    def __init__(self, close: Callable[[T], object]) -> None:
        self._close = close
        self._finished: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()
        self._won = threading.Lock()
        self._running = 0
        self.failures: list[Exception] = []

    def run(self, stages: Iterable[Iterable[Callable[[], T]]], head_start: float) -> T | None:
        """The winner, or None if all fail. A stage starts once those before it have failed or had their head start."""
        for stage in stages:
            for attempt in stage:
                self._running += 1
                threading.Thread(target=self._attempt, args=(attempt,), name="co-dial", daemon=True).start()
            if (winner := self._wait(head_start)) is not None:
                return winner
        return self._wait(None)

    def _wait(self, seconds: float | None) -> T | None:
        while self._running:
            try:
                finished = self._finished.get(timeout=seconds)
            except queue.Empty:
                break
            self._running -= 1
            if not isinstance(finished, Exception):
                return finished
            self.failures.append(finished)
        return None

    def _attempt(self, attempt: Callable[[], T]) -> None:
        try:
            result = attempt()
        except Exception as error:
            self._finished.put(error)
            return
        if self._won.acquire(blocking=False):
            self._finished.put(result)
        else:
            self._close(result)
