"""Decide where the check of a command line runs: on the event loop, or on a thread."""

import asyncio
import re
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from connectonion.core.calls import Call
from connectonion.core.quick_work import OnlyQuickWork

T = TypeVar("T")

_QUICK_SECONDS = 0.002
_QUICK_LENGTH = 1024  # a longer line can name enough files to be slow with no glob
_PLAIN_LENGTH = 200  # of a line that has not been seen before
_WAY_OUT = re.compile(r"\.\.|(?<![\w.])/|[~${]")  # a parent, an absolute path, or an expansion
_REMEMBERED = 4096


def may_leave_project(text: str) -> bool:
    """Whether a path or a command line could name something outside the project, where a mount might hang."""
    return bool(_WAY_OUT.search(text))


class GateExecutor:
    """Runs the gate's checks of command lines, whose globs and walks can take seconds.

    Handing a check to a thread costs more than most checks do. So the event loop does it itself for a line that was
    quick before, and for a short new line that stays in the project, unless its caller's last check was slow. A check
    that comes to a glob or a walk always starts again on a thread. Verdicts are never remembered.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(4, "co-gate")
        self._quick: set[int] = set()  # hashes of the lines, and of the callers, whose last check was quick
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def run(self, call: Call, check: Callable[[], T]) -> T:
        caller, command, cwd = call.caller.address, str(call.args.get("command")), call.args.get("cwd")
        line_key, caller_key = keys = hash((command, str(cwd))), hash(caller)
        was_quick = line_key in self._quick and len(command) <= _QUICK_LENGTH
        is_short = caller_key in self._quick and not cwd and len(command) <= _PLAIN_LENGTH
        looks_quick = was_quick or (is_short and not may_leave_project(command))
        timed = _on_the_loop(check) if looks_quick else None
        verdict, seconds = timed or await self._on_a_thread(caller, check)
        if len(self._quick) >= _REMEMBERED:
            self._quick.clear()
        if seconds < _QUICK_SECONDS:
            self._quick.update(keys)
        else:
            self._quick.difference_update(keys)
        return verdict

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def _on_a_thread(self, caller: str, check: Callable[[], T]) -> tuple[T, float]:
        """Run one check at a time for each caller. A thread cannot be stopped, so it keeps the lock to its end."""
        lock = self._locks.setdefault(caller, asyncio.Lock())
        await lock.acquire()
        work = self._pool.submit(_timed, check)
        try:
            return await asyncio.wrap_future(work)
        finally:
            if work.done():
                lock.release()
            else:
                asyncio.wrap_future(work).add_done_callback(lambda _: lock.release())


def _on_the_loop(check: Callable[[], T]) -> tuple[T, float] | None:
    with OnlyQuickWork():
        return _timed(check)
    return None


def _timed(check: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return check(), time.perf_counter() - started
