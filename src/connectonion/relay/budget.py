"""One bound on all that a relay holds, since each connection's own limit times their number is no bound at all."""

import asyncio
from typing import Protocol

from connectonion.relay.limits import Limits
from connectonion.relay.metrics import Metrics

_CHECK_SECONDS = 0.2


class Holder(Protocol):
    @property
    def held_bytes(self) -> int: ...

    def shed(self) -> None: ...


class Budget:
    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.metrics = metrics
        self._holders: set[Holder] = set()

    def watch(self, holder: Holder) -> None:
        """It may have begun to hold something. Idle connections are never looked at."""
        if not self._holders:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)
        self._holders.add(holder)

    def _check(self) -> None:
        held = {holder: size for holder in self._holders if (size := holder.held_bytes)}
        self._holders = set()
        excess = sum(held.values()) - self.limits.total_buffer_bytes
        for holder in sorted(held, key=held.__getitem__, reverse=True):
            if excess > 0:
                excess -= held[holder]
                holder.shed()
            else:
                self.watch(holder)
