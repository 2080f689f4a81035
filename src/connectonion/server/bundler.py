"""Gather a session's small frames into one sealed message: each message costs both ends a cipher call and a wake-up."""

import asyncio
from collections.abc import Callable

from connectonion.wire import frames

_SMALL_BYTES = 16 << 10
_OUTPUT_WAIT_SECONDS = 0.002  # a quick command's output and its result then travel together


class Bundler:
    def __init__(self, transmit: Callable[[bytes], None]) -> None:
        self._transmit = transmit
        self._loop = asyncio.get_running_loop()
        self._held: list[bytes] = []
        self._size = 0
        self._due: asyncio.Handle | None = None
        self._is_urgent = False

    def add(self, plain: bytes, *, may_wait: bool) -> None:
        """Without `may_wait` it leaves at the end of this turn of the loop."""
        if self._size + len(plain) > _SMALL_BYTES:
            self.flush()
            self._transmit(plain)
            return
        self._held.append(plain)
        self._size += len(plain)
        if may_wait:
            self._due = self._due or self._loop.call_later(_OUTPUT_WAIT_SECONDS, self.flush)
        elif not self._is_urgent:
            self._cancel()
            self._due, self._is_urgent = self._loop.call_soon(self.flush), True

    def flush(self) -> None:
        self._cancel()
        held, self._held, self._size = self._held, [], 0
        if held:
            self._transmit(frames.bundle(held))

    def _cancel(self) -> None:
        if self._due:
            self._due.cancel()
            self._due, self._is_urgent = None, False
