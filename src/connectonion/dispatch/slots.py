"""Each caller's share of the host, so that a noisy one slows only itself."""

import asyncio
from collections import Counter, deque

from connectonion.config.settings import Limits
from connectonion.core.errors import CallError

_LARGEST_WAITING = 16  # the requests that wait may hold as much as this many of the largest


class Slots:
    def __init__(self) -> None:
        self._running: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        self._waiting_bytes: Counter[str] = Counter()

    async def take(self, caller: str, limits: Limits, size: int) -> bool:
        """Says whether it had to wait."""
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
        if self._waiting_bytes[caller] + size > _LARGEST_WAITING * limits.request_bytes:
            raise CallError(
                "limit",
                f"limit: your waiting calls hold {self._waiting_bytes[caller]} bytes, and may hold "
                f"{_LARGEST_WAITING} times request_bytes. This one did not run; send fewer at once.",
            )
        turn = asyncio.get_running_loop().create_future()
        queue.append(turn)
        self._waiting_bytes[caller] += size
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back(caller)  # it was handed over in the same instant
            elif turn in queue:
                queue.remove(turn)
            raise
        finally:
            self._waiting_bytes[caller] -= size
            if not self._waiting_bytes[caller]:
                del self._waiting_bytes[caller]
        return True

    def give_back(self, caller: str) -> None:
        queue = self._waiting.get(caller)
        while queue:
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
                return
        self._waiting.pop(caller, None)
        self._running[caller] -= 1
        if not self._running[caller]:
            del self._running[caller]
