"""One connection's queue in front of a link that it shares with others."""

import asyncio
from collections import deque
from collections.abc import Callable

from connectonion.protocol.frames import Message
from connectonion.protocol.packets import cost

_CLOSE_SECONDS = 5


class SendQueue:
    """Sends at once while the link has room and the window has credit. Otherwise it queues and takes turns."""

    def __init__(self, room: asyncio.Event, send: Callable[[Message], None], window: float) -> None:
        self._room = room
        self._send = send
        self._credit = window
        self._queue: deque[Message] = deque()
        self._draining: asyncio.Task[None] | None = None
        self._closing: tuple[asyncio.TimerHandle, Callable[[], None]] | None = None
        self.queued = 0
        self.empty = asyncio.Event()
        self.empty.set()

    def put(self, message: Message) -> None:
        if not self._queue and self._credit > 0 and self._room.is_set():
            self._credit -= cost(message)
            self._send(message)
            return
        self._queue.append(message)
        self.queued += cost(message)
        self.empty.clear()
        self._start_draining()

    def grant(self, amount: float) -> None:
        self._credit += amount
        self._start_draining()

    def close(self, hang_up: Callable[[], None]) -> None:
        """Call `hang_up` once the queue has left, or has been given up on."""
        if self._queue:
            self._closing = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self.discard), hang_up
        else:
            hang_up()

    def discard(self) -> None:
        self._queue.clear()
        self.queued = 0
        if self._draining:
            self._draining.cancel()
            self._draining = None
        self._emptied()

    def _start_draining(self) -> None:
        if self._queue and self._credit > 0 and self._draining is None:
            self._draining = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        while self._queue and self._credit > 0:
            while not self._room.is_set():
                await self._room.wait()
            message = self._queue.popleft()
            self.queued -= cost(message)
            self._credit -= cost(message)
            self._send(message)
            await asyncio.sleep(0)  # to the back of the line
        self._draining = None
        if not self._queue:
            self._emptied()

    def _emptied(self) -> None:
        self.empty.set()
        if self._closing:
            (deadline, hang_up), self._closing = self._closing, None
            deadline.cancel()
            hang_up()
