"""A call's output and stdin on the wire, each with a window of its own so that one slow call delays no other."""

import asyncio
import math
from collections import deque
from typing import TYPE_CHECKING

from connectonion.core.errors import ProtocolError
from connectonion.core.output import too_much_output
from connectonion.protocol.frames import STDIN_WINDOW, Chunk

if TYPE_CHECKING:
    from connectonion.server.session import Session


class StreamedOutput:
    """With no window the caller holds all the output, so `output_bytes` applies instead."""

    def __init__(self, session: "Session", exec_id: str, window: int | None) -> None:
        self._session, self._exec_id, self._is_held = session, exec_id, window is None
        self._credit = window or math.inf
        self._written = 0
        self._credited = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self._credit > 0 and self._session.link.writable.is_set()

    async def wait_ready(self) -> None:
        while self._credit <= 0:
            self._credited.clear()
            await self._credited.wait()
        await self._session.link.writable.wait()

    def write(self, stream: int, data: bytes) -> None:
        self._credit -= len(data)
        self._written += len(data)
        if self._is_held and self._written > (limit := self._session.host.settings.limits.output_bytes):
            raise too_much_output(limit)
        self._session.send(Chunk(stream, self._exec_id, data))

    def grant(self, size: float) -> None:
        self._credit += size
        self._credited.set()


class StreamedInput:
    def __init__(self, session: "Session", exec_id: str) -> None:
        self._session, self._exec_id = session, exec_id
        self._pieces: deque[bytes] = deque()
        self._arrived = asyncio.Event()
        self._ended = False
        self._unacknowledged = self._consumed = 0

    def feed(self, data: bytes) -> None:
        self._unacknowledged += len(data)
        if self._unacknowledged > STDIN_WINDOW or self._ended:
            raise ProtocolError("stdin was sent past its window or its end")
        if data:
            self._pieces.append(data)
        self._ended = not data
        self._arrived.set()

    async def read(self) -> bytes:
        while not self._pieces:
            if self._ended:
                return b""
            self._arrived.clear()
            await self._arrived.wait()
        data = self._pieces.popleft()
        self._consumed += len(data)
        if self._consumed >= STDIN_WINDOW // 4:
            self._session.send({"type": "CREDIT", "exec_id": self._exec_id, "bytes": self._consumed})
            self._unacknowledged -= self._consumed
            self._consumed = 0
        return data
