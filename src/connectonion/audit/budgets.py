"""How much each caller may add to the log. Records are kept by age, so these are what bound its size."""

import time
from collections import Counter

from connectonion.audit.arguments import ARGUMENT_CHARS

SHORT_CHARS = 200
_REFUSAL_BURST_BYTES = 8 << 20
_REFUSAL_BYTES_A_SECOND = 16
_LONG_RECORD_BYTES = 4 << 10
_CONNECTIONS_A_MINUTE = 10


class _Bucket:
    """A token bucket of bytes, which starts full."""

    def __init__(self) -> None:
        self._spent = 0.0
        self._filled_at = time.monotonic()

    def spent(self, bytes_a_second: float) -> float:
        now = time.monotonic()
        self._spent = max(self._spent - (now - self._filled_at) * bytes_a_second, 0)
        self._filled_at = now
        return self._spent

    def charge(self, line: str) -> str:
        self._spent += len(line)
        return line


class RefusalBudget(_Bucket):
    """What one caller's refusals may take. Past half of it each is cut down, and past all of it only counted."""

    omitted = 0  # refusals that were only counted, since the last one that was written

    def chars(self) -> int:
        """How much of the next refused call's arguments to keep. 0 means that it is only counted."""
        spent = self.spent(_REFUSAL_BYTES_A_SECOND)
        if spent < _REFUSAL_BURST_BYTES / 2:
            return ARGUMENT_CHARS
        return SHORT_CHARS if spent < _REFUSAL_BURST_BYTES else 0


class CallBudget(_Bucket):
    """What one guest's allowed calls may take. Their records are never cut, so past it the calls are refused."""

    def has_room(self, line: str, bytes_a_day: int) -> bool:
        """Long records get only half, so that a caller who has flooded the log can still make ordinary calls."""
        limit = bytes_a_day / 2 if len(line) > _LONG_RECORD_BYTES else bytes_a_day
        return self.spent(bytes_a_day / 86400) + len(line) <= limit


class SourceBudget:
    """How many refused connections are logged from each source, so that one noisy source cannot crowd out the rest."""

    def __init__(self) -> None:
        self._minute = 0.0
        self._counts: Counter[str] = Counter()

    def take(self, source: str) -> bool:
        if (minute := time.monotonic() // 60) != self._minute:
            self._minute, self._counts = minute, Counter()
        self._counts[source] += 1
        return self._counts[source] <= _CONNECTIONS_A_MINUTE
