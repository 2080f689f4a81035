"""Gather a session's small frames into one sealed message: each message costs both ends a cipher call and a wake-up."""

import asyncio
from collections.abc import Callable

from connectonion.protocol import frames

_SMALL_BYTES = 16 << 10


class Bundler:
    def __init__(self, transmit: Callable[[bytes], None]) -> None:
        self._transmit = transmit
        self._loop = asyncio.get_running_loop()
        self._held: list[bytes] = []
        self._size = 0

    def add(self, plain: bytes) -> None:
        """It leaves at the end of this turn of the loop, if not before."""
        if self._size + len(plain) > _SMALL_BYTES:
            self.flush()
            self._transmit(plain)
            return
        if not self._held:
            self._loop.call_soon(self.flush)
        self._held.append(plain)
        self._size += len(plain)

    def flush(self) -> None:
        if self._held:
            held, self._held, self._size = self._held, [], 0
            self._transmit(frames.bundle(held))
