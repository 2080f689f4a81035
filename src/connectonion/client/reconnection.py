"""When to try again, for a job, a terminal or a turn whose connection was lost."""

import time

from connectonion.core.errors import ConnectError
from connectonion.net.backoff import backoff

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
# The host was reached before, so a bad network is the likely cause of these.
_BROKEN_HANDSHAKE = ("WRONG_HOST", "UNAUTHORIZED", "UNSEALED", "CLOCK_SKEW")


class Reconnection:
    """One outage, from its first failure. It is given up after `patience` seconds; a laptop's sleep does not count."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._began = time.monotonic()

    def next_pause(self) -> float | None:
        """How long to wait before the next attempt, or None if it is time to give up."""
        outage = time.monotonic() - self._began
        return backoff(outage, _FIRST_PAUSE, _LONGEST_PAUSE) if outage < self.patience else None


def may_pass(failure: ConnectError, *, was_let_in: bool) -> bool:
    """Whether another connection may go better: the link broke, or the host is busy."""
    if failure.code in _BROKEN_HANDSHAKE:
        return was_let_in
    return failure.kind in ("transport", "limit") and failure.code != "CLOSED"
