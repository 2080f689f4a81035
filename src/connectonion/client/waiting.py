"""The two thin drivers of a call: one blocks a thread, the other suspends a task. Leaving either cancels the call."""

import queue
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from connectonion.client.connector import Connector
from connectonion.client.pending import VERDICT_SECONDS, Chunk, Event, PendingCall
from connectonion.client.stdin import Stdin, pieces_of, start_feeding
from connectonion.core.result import ExecResult
from connectonion.protocol.frames import Exec

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

_SLICE_SECONDS = 0.2


def take(inbox: queue.SimpleQueue[T], seconds: float | None) -> T:
    """As `inbox.get`, in slices: Python overlooks a Ctrl-C that lands just before a wait until that wait has ended."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    while (left := deadline - time.monotonic()) > _SLICE_SECONDS:
        try:
            return inbox.get(timeout=_SLICE_SECONDS)
        except queue.Empty:
            continue
    return inbox.get(timeout=max(0.0, left))


def events(connector: Connector, request: Exec, stdin: Stdin | None, *, streamed: bool) -> Generator[Event, None, None]:
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
    call = PendingCall(request, inbox.put, streamed=streamed)
    reader = _Reader(connector, call, stdin, None)
    try:
        while True:
            try:
                event = take(inbox, call.patience())
            except queue.Empty:
                reader.give_up()
                continue
            yield event
            if isinstance(event, ExecResult):
                return
            reader.took(event)
    finally:
        if not call.finished:
            reader.cancel()
            with suppress(queue.Empty):  # so that whoever was interrupted knows that the processes are gone
                while not isinstance(inbox.get(timeout=VERDICT_SECONDS), ExecResult):
                    pass


async def events_async(
    connector: Connector, request: Exec, stdin: Stdin | None, *, streamed: bool
) -> AsyncGenerator[Event, None]:
    import asyncio

    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Event] = asyncio.Queue()

    def deliver(event: Event) -> None:
        with suppress(RuntimeError):  # its loop has closed
            loop.call_soon_threadsafe(inbox.put_nowait, event)

    call = PendingCall(request, deliver, streamed=streamed)
    reader = _Reader(connector, call, stdin, loop)
    try:
        while True:
            try:
                async with asyncio.timeout(call.patience() if inbox.empty() else None):
                    event = await inbox.get()
            except TimeoutError:
                reader.give_up()
                continue
            yield event
            if isinstance(event, ExecResult):
                return
            reader.took(event)
    finally:
        reader.cancel()


class _Reader:
    """What both drivers do besides waiting: start the call and its stdin, return credit for output, and end it."""

    def __init__(
        self, connector: Connector, call: PendingCall, stdin: Stdin | None, loop: "AbstractEventLoop | None"
    ) -> None:
        self._call, self._taken = call, 0
        pieces = None if stdin is None else pieces_of(stdin, call, loop)
        try:
            self._connection = connector.submit(call)
        except ConnectionError as error:
            call.finish("transport", str(error))
            return
        if pieces is not None:
            start_feeding(self._connection.calls, call, pieces)

    def took(self, chunk: Chunk) -> None:
        self._taken += len(chunk.data)
        if self._call.window and self._taken >= self._call.window // 4:
            self._connection.calls.acknowledge(self._call, self._taken)
            self._taken = 0

    def give_up(self) -> None:
        if not self._call.finished:
            self._connection.give_up(self._call)

    def cancel(self) -> None:
        if not self._call.finished:
            self._connection.calls.cancel(self._call)
