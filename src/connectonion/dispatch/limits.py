"""Each caller's share of the host, so that a noisy caller slows only itself."""

import asyncio
import re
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
        self._waiting: dict[str, deque[asyncio.Future[bool]]] = {}  # each is told whether it got a slot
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
                slot.set_result(False)
                if stdin:
                    stdin.watch(None)

        queue.append(slot)
        try:
            if stdin:
                stdin.watch(hold)
            else:
                hold(0)
            if not await slot:
                raise CallError("limit", _TOO_MUCH_WAITING)
        except asyncio.CancelledError:
            if not slot.cancelled() and slot.result():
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
                slot.set_result(True)
                return
        self._waiting.pop(caller, None)
        self._running[caller] -= 1
        if not self._running[caller]:
            del self._running[caller]


T = TypeVar("T")

_QUICK_SECONDS = 0.002
_QUICK_LENGTH = 1024  # a longer line can name enough files to be slow with no glob
# A short line with no braces, and no way to name a path outside the project, which might be on a mount that hangs.
_PLAIN_LINE = re.compile(r"(?:(?!\.\.|(?<![\w.])/)[^~${]){0,200}")
_REMEMBERED = 4096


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
        keys = hash((command, str(cwd))), hash(caller)
        was_quick = keys[0] in self._quick and len(command) <= _QUICK_LENGTH
        looks_quick = was_quick or (keys[1] in self._quick and not cwd and _PLAIN_LINE.fullmatch(command))
        verdict, seconds = (looks_quick and _on_the_loop(check)) or await self._on_a_thread(caller, check)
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
