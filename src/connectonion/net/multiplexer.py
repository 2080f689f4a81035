"""Many callers' streams on one link, between a host and a relay or between two relay nodes.

Each stream has its own queue and its own window, so a slow caller holds up nobody else.
"""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Protocol

from connectonion.protocol.frames import Binary, Message
from connectonion.protocol.relay import CLOSE, CREDIT, OPEN, WINDOW, Packet, RelayRefusal, cost, offline

_CLOSE_SECONDS = 5


class StreamHandler(Protocol):
    """What uses a stream: a host's session, or the relay's forwarding to another stream."""

    def receive(self, message: Message) -> None:
        """Call the stream's `acknowledge` once the message has been dealt with."""

    def sent(self, message: Message) -> None:
        """A message has left the stream's queue."""

    def on_closed(self, refusal: RelayRefusal | None) -> None: ...


class Stream(ABC):
    """One caller's messages, in both directions, with flow control. A subclass says how they go on the wire."""

    def __init__(self, link_writable: asyncio.Event, window: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._link_writable = link_writable
        self._credit = window
        self._queue: deque[Message] = deque()
        self._draining: asyncio.Task[None] | None = None
        self._close_timer: asyncio.TimerHandle | None = None
        self._refusal: RelayRefusal | None = None
        self._credit_owed = 0
        self.handler: StreamHandler | None = None
        self.closing = False
        self.queued = 0
        self.unacknowledged = 0  # received, and not yet credited to its sender
        self.heard_at = self._loop.time()
        self.empty = asyncio.Event()
        self.empty.set()

    def send(self, message: Message) -> None:
        """Send at once if the link has room and the window has credit, and otherwise queue."""
        if self.closing:
            return
        if not self._queue and self._credit > 0 and self._link_writable.is_set():
            self._send_now(message)
            return
        self._queue.append(message)
        self.queued += cost(message)
        self.empty.clear()
        self._start_draining()

    def deliver(self, message: Message) -> None:
        """Pass a message from the wire to the handler."""
        if self.handler and not self.closing:
            self.heard_at = self._loop.time()
            self.unacknowledged += cost(message)
            self.handler.receive(message)

    def acknowledge(self, message: Message) -> None:
        """Let the other side send more. Credit is given in batches, so that small calls cause none."""
        self._credit_owed += cost(message)
        if self._credit_owed >= WINDOW // 4 and not self.closing:
            amount, self._credit_owed = self._credit_owed, 0
            self.unacknowledged -= amount
            self._give_credit(amount)

    def add_credit(self, amount: float) -> None:
        self.heard_at = self._loop.time()  # the other side is reading, though a PING may wait behind its output
        self._credit += amount
        self._start_draining()

    def close(self, refusal: RelayRefusal | None = None) -> None:
        """Send what is queued, for a few seconds at most, and then hang up."""
        if self.closing:
            return
        self.closing, self._refusal = True, refusal
        self._close_timer = self._loop.call_later(_CLOSE_SECONDS, self.abort)
        if not self._queue:
            self._emptied()

    def abort(self, refusal: RelayRefusal | None = None) -> None:
        """Drop what is queued, and hang up now."""
        self.close(refusal)
        self._queue.clear()
        self.queued = 0
        if self._draining:
            self._draining.cancel()
        self._emptied()

    def _send_now(self, message: Message) -> None:
        self._credit -= cost(message)
        self._transmit(message)
        if self.handler:
            self.handler.sent(message)

    def _start_draining(self) -> None:
        if self._queue and self._credit > 0 and self._draining is None:
            self._draining = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        while self._queue and self._credit > 0:
            while not self._link_writable.is_set():
                await self._link_writable.wait()
            message = self._queue.popleft()
            self.queued -= cost(message)
            self._send_now(message)
            await asyncio.sleep(0)  # the link's other streams get a turn
        self._draining = None
        if not self._queue:
            self._emptied()

    def _emptied(self) -> None:
        self.empty.set()
        if self._close_timer:
            self._close_timer.cancel()
            handler, self.handler, self._close_timer = self.handler, None, None
            self._hang_up(self._refusal)
            if handler:
                handler.on_closed(self._refusal)

    @abstractmethod
    def _transmit(self, message: Message) -> None: ...

    @abstractmethod
    def _hang_up(self, refusal: RelayRefusal | None) -> None: ...

    def _give_credit(self, amount: int) -> None:  # noqa: B027
        """Does nothing on a wire that has no flow control."""


class PacketStream(Stream):
    """A stream of a `Multiplexer`."""

    def __init__(self, link: "Multiplexer", number: int, host: str) -> None:
        super().__init__(link.writable, WINDOW)
        self._link = link
        self._number = number
        self.host = host
        link.streams[number] = self

    def _transmit(self, message: Message) -> None:
        self._link.send(Packet.carrying(self._number, message).encode())

    def _give_credit(self, amount: int) -> None:
        self._link.send(Packet.credit(self._number, amount).encode())

    def _hang_up(self, refusal: RelayRefusal | None) -> None:
        if self._link.streams.pop(self._number, None):  # or else the other side closed first
            self._link.send(Packet.closing(self._number, refusal).encode())


class Multiplexer:
    """The streams of one link that carries packets. The side nearer the callers opens them, and the other accepts."""

    def __init__(
        self,
        send: Callable[[bytes], None],
        writable: asyncio.Event,
        accept: Callable[[PacketStream], None] | None = None,
    ) -> None:
        self.send = send
        self.writable = writable
        self.streams: dict[int, PacketStream] = {}
        self._accept = accept
        self._numbers = itertools.count(1)

    def open(self, host: str) -> Stream:
        number = next(self._numbers)
        self.send(Packet(OPEN, number, host.encode()).encode())
        return PacketStream(self, number, host)

    def receive(self, data: Binary) -> None:
        """Raises ProtocolError for what is not a packet."""
        packet = Packet.decode(data)
        stream = self.streams.get(packet.stream)
        if stream is None:
            if packet.kind == OPEN and self._accept:
                self._accept(PacketStream(self, packet.stream, packet.text))
        elif packet.kind == CREDIT:
            stream.add_credit(packet.amount)
        elif packet.kind == CLOSE:
            self.streams.pop(packet.stream).abort(packet.refusal)
        elif packet.kind != OPEN:
            stream.deliver(packet.message)

    def lost(self) -> None:
        """The link has gone, and every stream ends with it."""
        while self.streams:
            _, stream = self.streams.popitem()
            stream.abort(offline(stream.host))
