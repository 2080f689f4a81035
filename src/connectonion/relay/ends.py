"""A session is two ends joined back to back: one faces the client, the other the host, maybe through another node."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable

from connectonion.net.outbox import SendQueue
from connectonion.protocol import frames, packets
from connectonion.protocol.frames import Message
from connectonion.relay.budget import Budget
from connectonion.relay.refusal import Reason


def error_frame(message: str) -> str:
    """Upstream's hosts read `error`, and its clients `message`."""
    return frames.to_text({**frames.error(message), "error": message})


def offline(host: str) -> str:
    return f"Agent not connected: {host}"  # upstream's clients match on these words


def too_large(size: int, limit: int) -> str:
    return f"limit: a message of {size} bytes is over the {limit} that the relay can carry on this connection"


class End(ABC):
    """What comes in from this end's side goes to `forward`; what its peer delivers goes out through `_send`."""

    def __init__(self, room: asyncio.Event, window: float, budget: Budget) -> None:
        self._outbox = SendQueue(room, self._pass_on, window)
        self._budget = budget
        self._receipts = packets.ReceiveWindow()
        self._peer: End | None = None
        self._in_flight = 0  # forwarded, and not yet sent on by the peer
        self._ended = False

    def join(self, peer: "End") -> None:
        self._peer, peer._peer = peer, self

    def forward(self, message: Message) -> None:
        if self._peer is None:
            return
        limits = self._budget.limits
        self._in_flight += packets.cost(message)
        if len(message) > limits.message_bytes:
            self.drop("too_large", too_large(len(message), limits.message_bytes))
        elif self._in_flight > limits.buffer_bytes + limits.message_bytes:
            self.drop("slow_reader", f"limit: the relay holds at most {limits.buffer_bytes} bytes for a slow reader")
        else:
            self._budget.metrics.bytes.inc(len(message))
            self._peer.deliver(message)

    def deliver(self, message: Message) -> None:
        self._outbox.put(message)
        if self._outbox.queued:
            self._budget.watch(self)

    @property
    def held_bytes(self) -> int:
        return self._outbox.queued

    def shed(self) -> None:
        self.drop("out_of_buffer", "limit: the relay's buffers are full, and this connection held the most")

    def leave(self, reason: str | None = None) -> None:
        """This end's side has gone. The other side gets what is queued for it, and then the reason."""
        self._ended = True
        peer = self._part()
        self._outbox.discard()
        if peer:
            peer.finish(reason)

    def finish(self, reason: str | None) -> None:
        if not self._ended:
            self._ended = True
            self._outbox.close(lambda: self._hang_up(reason))

    def drop(self, reason: Reason, message: str) -> None:
        """End the session at both ends now. A stream with a hole in it is worth nothing, so no message is skipped."""
        self._budget.metrics.count_drop(reason)
        for end in filter(None, (self, self._part())):
            end.finish(message)
            end._outbox.discard()

    def _part(self) -> "End | None":
        peer, self._peer = self._peer, None
        if peer:
            peer._peer = None
        return peer

    def _pass_on(self, message: Message) -> None:
        self._send(message)
        if (amount := self._receipts.add(message)) and self._peer:
            self._peer._in_flight -= amount
            self._peer._credit(amount)

    @abstractmethod
    def _send(self, message: Message) -> None: ...

    @abstractmethod
    def _credit(self, amount: int) -> None:
        """Let this end's side send that much more."""

    @abstractmethod
    def _hang_up(self, reason: str | None) -> None: ...


class PacketEnd(End):
    def __init__(self, line: "PacketLine", connection: int, host: str) -> None:
        super().__init__(line.room, packets.WINDOW, line.budget)
        self._line = line
        self._connection = connection
        self.host = host

    def receive(self, packet: packets.Packet) -> None:
        if packet.kind == packets.CREDIT:
            self._outbox.grant(packet.amount)
        elif packet.kind == packets.CLOSE:
            del self._line.ends[self._connection]
            self.leave(packet.text[:500] or None)
        elif packet.kind != packets.OPEN:
            self.forward(packet.message)

    def _send(self, message: Message) -> None:
        self._line.send(packets.carrying(self._connection, message))

    def _credit(self, amount: int) -> None:
        self._line.send(packets.credit(self._connection, amount))

    def _hang_up(self, reason: str | None) -> None:
        if self._line.ends.pop(self._connection, None):
            self._line.send(packets.encode(packets.CLOSE, self._connection, (reason or "").encode(errors="replace")))


class PacketLine:
    """The sessions on one link that carries packets: to one of our own hosts, or to another node."""

    def __init__(self, send: Callable[[bytes], None], room: asyncio.Event, budget: Budget) -> None:
        self.send = send
        self.room = room
        self.budget = budget
        self.ends: dict[int, PacketEnd] = {}
        self._ids = itertools.count(1)

    def open(self, host: str) -> End:
        connection = next(self._ids)
        self.send(packets.encode(packets.OPEN, connection, host.encode()))
        return self.accept(connection, host)

    def accept(self, connection: int, host: str) -> End:
        end = self.ends[connection] = PacketEnd(self, connection, host)
        return end

    def dispatch(self, packet: packets.Packet) -> None:
        if end := self.ends.get(packet.connection):
            end.receive(packet)

    def close(self) -> None:
        ends, self.ends = self.ends, {}
        for end in ends.values():
            end.leave(offline(end.host))
