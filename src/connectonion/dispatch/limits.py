"""Each caller's share of the host, so that a noisy caller slows only itself."""

import asyncio
import time
from collections import Counter, deque

from connectonion.config.settings import Limits
from connectonion.core.calls import Caller
from connectonion.core.errors import CallError
from connectonion.core.output import Input

_DAY_SECONDS = 86400
_LARGEST_WAITING = 16  # the requests that wait may hold as much as this many of the largest
_TOO_MUCH_WAITING = (
    f"limit: your waiting calls and their stdin may hold {_LARGEST_WAITING} times request_bytes. "
    "This one did not run; send fewer at once."
)


class TurnLimiter:
    """Counts the `input()` turns of callers whom the owner never chose, since each turn spends the owner's money."""

    def __init__(self) -> None:
        self._started: dict[str, deque[float]] = {}

    def take(self, caller: Caller, limits: Limits) -> None:
        """Count a turn that is about to start, or raise CallError."""
        if not caller.is_stranger and caller.role != "paid":
            return
        # New keys are free, so all strangers count as one.
        started, now = self._started.setdefault("" if caller.is_stranger else caller.address, deque()), time.monotonic()
        while started and now - started[0] >= _DAY_SECONDS:
            started.popleft()
        if len(started) >= limits.turns_per_day:
            who = "strangers have" if caller.is_stranger else "you have"
            hours = (started[-limits.turns_per_day] + _DAY_SECONDS - now) / 3600
            raise CallError(
                "limit", f"limit: {who} had {len(started)} turns in 24 h (turns_per_day). Try again in {hours:.1f} h."
            )
        started.append(now)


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
