"""Tell, without reading them again, whether some files and folders have changed."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Protocol, TypeVar

from connectonion.access.watch import CLOCK_TICK_NS
from connectonion.core.quick_work import may_take_long

MOST_KEPT = 20_000  # a project may hold thousands of repositories


class Stamps:
    """The inode, size and time of change of some paths. Add each path before reading it."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._is_settled = True  # False if a path changed so lately that a second change could keep its time

    def add(self, path: str) -> bool:
        """Remember a path's state, and return whether it exists."""
        stamp = self._stamps[path] = _stamp(path)
        if stamp and abs(time.time_ns() - stamp[2]) < CLOCK_TICK_NS:
            self._is_settled = False
        return bool(stamp)

    def include(self, other: "Stamps") -> None:
        self._stamps |= other._stamps
        self._is_settled &= other._is_settled

    def are_current(self) -> bool:
        return self._is_settled and all(_stamp(path) == stamp for path, stamp in self._stamps.items())


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


class _Stamped(Protocol):
    stamps: Stamps


K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=_Stamped)


def kept(read: Callable[[K], V]) -> Callable[[K], V]:
    """`read`, called again for a key only when the files that it read have changed."""

    @lru_cache(maxsize=MOST_KEPT)
    def last(_: K) -> list[V]:
        return []

    def current(key: K) -> V:
        values = last(key)
        if not (values and values[0].stamps.are_current()):
            values[:] = [read(key)]
        return values[0]

    return current


@contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Hold the lock of something that may be slow to bring up to date, but never wait for it on the event loop."""
    if not lock.acquire(blocking=False):
        may_take_long()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
