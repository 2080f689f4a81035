"""Each caller's share of the host, so that a noisy caller slows only itself."""

import asyncio
from collections import Counter, deque

from connectonion.config.settings import Limits
from connectonion.core.errors import CallError
from connectonion.core.output import Input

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
