"""One caller's wait for a turn: how long it may last, and whom to ask."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from connectonion.client.conversation.onboarding import OnOnboard
from connectonion.core.errors import UsageError
from connectonion.protocol.frames import Frame

TICK_SECONDS = 0.1  # how soon a waiting caller sees that it was cancelled


@dataclass
class Handlers:
    timeout: float | None
    on_onboard: OnOnboard | None = None
    on_approval: Callable[[Frame], object] | None = None
    on_ask: Callable[[Frame], object] | None = None
    on_event: Callable[[Frame], object] | None = None
    cancelled: bool = False
    deadline: float = field(init=False)

    def __post_init__(self) -> None:
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout >= 0):
            raise UsageError(f"timeout must be a number of seconds, or None or 0 for no limit: not {self.timeout!r}")
        self.deadline = time.monotonic() + (self.timeout or math.inf)

    def wait(self, until: Callable[[float], object]) -> None:
        """`until(seconds)` blocks for at most that long, and says whether the wait is over."""
        while not self.cancelled:
            if until(max(0.0, min(TICK_SECONDS, self.deadline - time.monotonic()))):
                return
            if time.monotonic() >= self.deadline:
                raise TimeoutError(f"input timed out after {self.timeout:g}s")
        raise InterruptedError("cancelled")

    def ask(self, person: Callable[..., Any], *args: object) -> Any:
        """The time that a person takes does not count against the timeout."""
        started = time.monotonic()
        try:
            return person(*args)
        finally:
            self.deadline += time.monotonic() - started

    def sleep(self, seconds: float) -> None:
        wake_at = time.monotonic() + seconds

        def is_time(longest: float) -> bool:
            time.sleep(max(0.0, min(longest, wake_at - time.monotonic())))
            return time.monotonic() >= wake_at

        self.wait(is_time)
