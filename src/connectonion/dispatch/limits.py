"""Each caller's share of the host, so that a noisy caller slows only itself."""

import asyncio
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from connectonion.config.settings import Limits
from connectonion.core.calls import Call
from connectonion.core.errors import CallError
from connectonion.core.output import Input
from connectonion.shell.expand import NeedsThread, on_event_loop

_LARGEST_WAITING = 16  # the requests that wait may hold as much as this many of the largest
_TOO_MUCH_WAITING = (
    f"limit: your waiting calls and their stdin may hold {_LARGEST_WAITING} times request_bytes. "
    "This one did not run; send fewer at once."
)


class CallLimiter:
    """Counts each caller's running calls, and queues those past `running_calls`."""

    def __init__(self) -> None:
        self._running: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._waiting_bytes: Counter[str] = Counter()

    async def take(self, caller: str, limits: Limits, size: int, stdin: Input | None) -> bool:
        """Take a slot for a request of `size` bytes and its stdin, and say whether that meant waiting."""
        running = self._running.get(caller, 0)
        if running < limits.running_calls:
            self._running[caller] = running + 1
            return False
        queue = self._waiting.setdefault(caller, deque())
        if len(queue) >= limits.waiting_calls:
            raise CallError(
                "limit",
                f"limit: you have {running} calls running (running_calls) and {len(queue)} waiting (waiting_calls). "
                "This one did not run; send fewer at once.",
            )
        slot, held = asyncio.get_running_loop().create_future(), 0

        def hold(stdin_bytes: int) -> None:
            nonlocal held
            self._waiting_bytes[caller] += size + stdin_bytes - held
            held = size + stdin_bytes
            if self._waiting_bytes[caller] > _LARGEST_WAITING * limits.request_bytes and not slot.done():
                self._waiting_bytes[caller] -= held  # now, so that the calls behind it are not refused for its sake
                held = 0
                queue.remove(slot)
                slot.set_exception(CallError("limit", _TOO_MUCH_WAITING))
                if stdin:
                    stdin.watch(None)

        queue.append(slot)
        try:
            if stdin:
                stdin.watch(hold)
            else:
                hold(0)
            await slot
        except asyncio.CancelledError:
            if not slot.cancelled() and not slot.exception():
                self.give_back(caller)  # it was handed over in the same instant
            elif slot in queue:
                queue.remove(slot)
            raise
        finally:
            if stdin:
                stdin.watch(None)
            self._waiting_bytes -= Counter({caller: held})
        return True

    def give_back(self, caller: str) -> None:
        queue = self._waiting.get(caller)
        while queue:
            if not (slot := queue.popleft()).done():
                slot.set_result(None)
                return
        self._waiting.pop(caller, None)
        self._running[caller] -= 1
        if not self._running[caller]:
            del self._running[caller]


T = TypeVar("T")

_QUICK_SECONDS = 0.002
_QUICK_LENGTH = 1024  # a longer line can name enough files to be slow with no glob
_REMEMBERED = 4096


class GateExecutor:
    """Runs the gate's checks of command lines, whose globs and walks can take seconds.

    A line is checked on a thread until it has been seen to be quick, which saves later calls the hand-off. What was
    quick once may not be so again, so a check that comes to a glob or a walk goes back to a thread. Verdicts are never
    remembered.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(4, "co-gate")
        self._quick: set[int] = set()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def run(self, call: Call, check: Callable[[], T]) -> T:
        command = str(call.args.get("command"))
        line = hash((command, str(call.args.get("cwd"))))
        timed = _on_the_loop(check) if line in self._quick and len(command) <= _QUICK_LENGTH else None
        verdict, seconds = timed or await self._on_a_thread(call.caller.address, check)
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
    token = on_event_loop.set(True)
    try:
        return _timed(check)
    except NeedsThread:
        return None
    finally:
        on_event_loop.reset(token)


def _timed(check: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return check(), time.perf_counter() - started
