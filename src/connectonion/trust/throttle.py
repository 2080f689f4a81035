"""Bound how often strangers may try something. Identities are free, so an address's own count is not enough."""

import threading
import time
from collections import deque

WINDOW_SECONDS = 60
PER_ADDRESS = 5
PER_SOURCE = 15
IN_ALL = 30


class Throttle:
    """The attempts of the last minute. It never holds more than `IN_ALL`, however many callers try."""

    def __init__(self) -> None:
        self._attempts: deque[tuple[float, str, str]] = deque()
        self._lock = threading.RLock()

    def has_used_up(self, address: str) -> bool:
        with self._lock:
            while self._attempts and self._attempts[0][0] <= time.monotonic() - WINDOW_SECONDS:
                self._attempts.popleft()
            return sum(who == address for _, who, _ in self._attempts) >= PER_ADDRESS

    def take(self, address: str, source: str) -> bool:
        """Count an attempt before it is made, so that a burst of them cannot outrun the limit."""
        with self._lock:
            if self.has_used_up(address) or len(self._attempts) >= IN_ALL:
                return False
            if sum(where == source for _, _, where in self._attempts) >= PER_SOURCE:
                return False
            self._attempts.append((time.monotonic(), address, source))
            return True

    def refund(self, address: str) -> None:
        """Take back the address's latest attempt, which succeeded."""
        with self._lock:
            for attempt in reversed(self._attempts):
                if attempt[1] == address:
                    self._attempts.remove(attempt)
                    return
