"""The two thin drivers of a call: one blocks a thread, the other suspends a task. Leaving either cancels the call."""

import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING

from connectonion.client.calls import CallTable
from connectonion.client.connector import Connector
from connectonion.client.pending import VERDICT_SECONDS, Chunk, Event, PendingCall
from connectonion.result import ExecResult
from connectonion.wire.frames import CHUNK_BYTES, Exec

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Stdin = bytes | str | IO[bytes] | IO[str] | Iterable[bytes] | AsyncIterable[bytes]


def events(connector: Connector, request: Exec, stdin: Stdin | None, *, streamed: bool) -> Generator[Event, None, None]:
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
    call = PendingCall(request, inbox.put, streamed=streamed)
    reader = _Reader(connector, call, stdin, None)
    try:
        while True:
            try:
                event = inbox.get(timeout=call.patience())
            except queue.Empty:
                reader.table.give_up(call)
                continue
            yield event
            if isinstance(event, ExecResult):
                return
            reader.took(event)
    finally:
        if not call.finished:
            reader.table.cancel(call)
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
                reader.table.give_up(call)
                continue
            yield event
            if isinstance(event, ExecResult):
                return
            reader.took(event)
    finally:
        reader.table.cancel(call)


class _Reader:
    """What both drivers do besides waiting: start the call and its stdin, and return credit for output."""

    def __init__(
        self, connector: Connector, call: PendingCall, stdin: Stdin | None, loop: "AbstractEventLoop | None"
    ) -> None:
        pieces = None if stdin is None else _pieces(stdin, loop)
        self.table, self._call, self._taken = connector.submit(call).calls, call, 0
        if pieces is not None:
            threading.Thread(target=_feed, args=(self.table, call, pieces), name="co-stdin", daemon=True).start()

    def took(self, chunk: Chunk) -> None:
        self._taken += len(chunk.data)
        if self._call.window and self._taken >= self._call.window // 4:
            self.table.acknowledge(self._call, self._taken)
            self._taken = 0


def _pieces(stdin: Stdin, loop: "AbstractEventLoop | None") -> Iterator[bytes | str]:
    if isinstance(stdin, bytes | bytearray | str):
        return iter([stdin])
    if read := getattr(stdin, "read1", None) or (None if hasattr(stdin, "__aiter__") else getattr(stdin, "read", None)):
        return iter(lambda: read(CHUNK_BYTES) or b"", b"")
    if not isinstance(stdin, AsyncIterable):
        return iter(stdin)
    if loop is None:
        raise TypeError("an async iterable as stdin needs call_async or stream_async")
    import asyncio

    source = aiter(stdin)

    async def following() -> bytes | None:
        return await anext(source, None)

    return iter(lambda: asyncio.run_coroutine_threadsafe(following(), loop).result(), None)


def _feed(table: CallTable, call: PendingCall, pieces: Iterator[bytes | str]) -> None:
    try:
        for piece in pieces:
            if piece and not table.send_stdin(call, piece.encode() if isinstance(piece, str) else piece):
                return
    except Exception as error:  # an end of file here would pass a part off as the whole
        table.cancel(call, ("failed", f"cancelled, because stdin could not be read: {error!r}"))
    else:
        table.send_stdin(call, b"")
