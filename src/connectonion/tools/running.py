"""Run one call of a tool from the event loop, on a thread if it blocks, and pass its result on as it comes."""

import asyncio
import inspect
import queue
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from connectonion.tools.results import render, render_item
from connectonion.tools.threads import in_thread
from connectonion.tools.tool import Tool

_STOP_SECONDS = 1


class ToolRun:
    """One call of a tool. It hands the result to `write`: in one piece, or item by item if the tool yields."""

    def __init__(self, tool: Tool, write: Callable[[bytes], Awaitable[None]]) -> None:
        self._tool, self._write = tool, write
        self._loop = asyncio.get_running_loop()
        self._piece: asyncio.Future[bytes | None]  # the next one from the thread; None once it has ended
        self._written: queue.SimpleQueue[None]  # the thread waits on it before it hands a piece over
        self._has_ended = False
        self.thread: asyncio.Future[Any] | None = None  # a blocking tool's, which may outlive the call

    async def run(self, work: Callable[[], Any]) -> None:
        """Cancelling it closes a generator at its next item. Other blocking code cannot be stopped."""
        value = work() if self._tool.is_async else await self._on_thread(work)
        if isinstance(value, bytes):
            return await self._write(value)
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, Iterator):
            value = await self._on_thread(lambda: value)
        if not isinstance(value, AsyncIterator):
            return await self._write(render(value))
        try:
            async for item in value:
                await self._write(render_item(item))
                await asyncio.sleep(0)  # one that never waits must not keep the event loop
        finally:
            if inspect.isasyncgen(value):
                await value.aclose()
        return None

    async def _on_thread(self, work: Callable[[], Any]) -> object:
        self._has_ended, self._written = False, queue.SimpleQueue()
        self._written.put(None)
        self._piece = self._loop.create_future()
        self.thread = in_thread(self._produce, work)
        self.thread.add_done_callback(self._note_end)
        try:
            while (piece := await self._piece) is not None:
                self._piece = self._loop.create_future()
                await self._write(piece)
                self._written.put(None)
                if self.thread.done():
                    break
        finally:
            self._has_ended = True
            self._written.put(None)
            if self._tool.is_built_in and not self.thread.done():  # it is about to stop, and then frees its slot
                await asyncio.wait([self.thread], timeout=_STOP_SECONDS)
        return self.thread.result()

    def _note_end(self, thread: asyncio.Future[Any]) -> None:
        thread.exception()  # asyncio would log one that nobody asked for
        self._hand_over(None)

    def _hand_over(self, piece: bytes | None) -> None:
        if not self._piece.done():  # it is cancelled with the call
            self._piece.set_result(piece)

    def _produce(self, work: Callable[[], Any]) -> object:
        """A generator runs on this one thread from start to end, since what it opens may be bound to the thread."""
        value = work()
        if isinstance(value, str | bytes):
            return render(value)
        if not isinstance(value, Iterator):
            return value if inspect.isawaitable(value) or isinstance(value, AsyncIterator) else render(value)
        try:
            for piece in map(render_item, value):
                if piece:  # it was made while the last one was written
                    self._written.get()
                    self._loop.call_soon_threadsafe(self._hand_over, piece)
                if self._has_ended:
                    break
        finally:
            if inspect.isgenerator(value):
                value.close()
        return b""
