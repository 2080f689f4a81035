"""Where the gate's work is done. Globs and walks can take seconds, and must not stall other callers."""

import asyncio
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from connectonion.core.calls import Call

T = TypeVar("T")

_QUICK_SECONDS = 0.002
_REMEMBERED = 4096


class Checks:
    """A line is checked on a thread, until it has been seen to be quick. Verdicts are never remembered."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(4, "co-gate")
        self._quick: set[int] = set()
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def run(self, call: Call, check: Callable[[], T]) -> T:
        if call.tool != "bash":
            return check()
        line = hash((str(call.args.get("command")), str(call.args.get("cwd"))))
        if line in self._quick:
            verdict, seconds = _timed(check)
        else:
            verdict, seconds = await self._on_a_thread(call.caller.address, check)
        if seconds >= _QUICK_SECONDS:
            self._quick.discard(line)
        elif line not in self._quick:
            if len(self._quick) >= _REMEMBERED:
                self._quick.clear()
            self._quick.add(line)
        return verdict

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def _on_a_thread(self, caller: str, check: Callable[[], T]) -> tuple[T, float]:
        """One for each caller. A thread cannot be stopped, so the turn of a call that ends early outlasts it."""
        turn = self._turns.setdefault(caller, asyncio.Lock())
        await turn.acquire()
        work = self._pool.submit(_timed, check)
        try:
            return await asyncio.wrap_future(work)
        finally:
            if work.done():
                turn.release()
            else:
                asyncio.wrap_future(work).add_done_callback(lambda _: turn.release())


def _timed(check: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return check(), time.perf_counter() - started
