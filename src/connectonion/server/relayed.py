"""A caller who came through a relay, as the `Link` that a session needs."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from connectonion.net.outbox import SendQueue
from connectonion.net.websocket import Handler, WebSocket
from connectonion.protocol import frames, packets
from connectonion.protocol.announce import PLAIN_MESSAGE_BYTES
from connectonion.protocol.frames import Frame, Message
from connectonion.server.link import OpenSession

_MAX_QUEUED = 256 << 20  # output waits for `writable`, so only a caller who asks without ever reading gets here
_STAMP_BYTES = 4096


class RelayedLink(ABC):
    source = "relay"
    carries_binary: bool

    def __init__(self, socket: WebSocket, max_message_bytes: int, window: float, forget: Callable[[], object]) -> None:
        self._socket = socket
        self._outbox = SendQueue(socket.writable, self._transmit, window)
        self._forget = forget
        self._session: Handler | None = None
        self._limit = math.inf
        self._closing = False
        self.max_message_bytes = max_message_bytes
        self.heard_at = socket.heard_at
        self.writable = self._outbox.empty

    def limit_messages(self, size: int) -> None:
        self._limit = size

    def send(self, message: Message) -> None:
        if self._closing:
            return
        self._outbox.put(message)
        if self._outbox.queued > _MAX_QUEUED:
            self._outbox.discard()
            self._refuse("limit: too much output waits for this caller")

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self._outbox.close(self._finish)

    def start(self, open_session: OpenSession) -> None:
        self._session = open_session(self)

    def receive(self, message: Message) -> None:
        if self._closing or self._session is None:
            return
        self.heard_at = self._socket.heard_at
        if len(message) > self._limit:
            self._refuse(f"limit: a message of {len(message)} bytes is over the {self._limit} that this host takes")
            return
        try:
            self._session.receive(message)
        except Exception as error:  # on a socket of its own this would end one caller; here it must not end them all
            asyncio.get_running_loop().call_exception_handler({"message": "a session failed", "exception": error})
            self.close()

    def lost(self) -> None:
        """The caller has left, or the relay has."""
        self._closing = True
        self._outbox.discard()
        self._end_session()

    def _refuse(self, reason: str) -> None:
        self.send(frames.to_text(frames.error(reason)))
        self.close()

    def _finish(self) -> None:
        self._hang_up()
        self._end_session()

    def _end_session(self) -> None:
        self._forget()
        asyncio.get_running_loop().call_soon(self._tell_session)  # as a socket would: never from inside its `close`

    def _tell_session(self) -> None:
        session, self._session = self._session, None
        if session:
            session.closed()

    @abstractmethod
    def _transmit(self, message: Message) -> None: ...

    @abstractmethod
    def _hang_up(self) -> None: ...


class PacketLink(RelayedLink):
    """Through our own relay."""

    carries_binary = True

    def __init__(self, socket: WebSocket, connection: int, max_bytes: int, forget: Callable[[], object]) -> None:
        super().__init__(socket, max_bytes, packets.WINDOW, forget)
        self._connection = connection
        self._receipts = packets.ReceiveWindow()

    def receive_packet(self, packet: packets.Packet) -> None:
        if packet.kind == packets.CLOSE:
            self.lost()
        elif packet.kind == packets.CREDIT:
            self.heard_at = self._socket.heard_at  # it is reading, though our PING may wait behind its output
            self._outbox.grant(packet.amount)
        else:
            message = packet.message
            if amount := self._receipts.add(message):
                self._socket.send(packets.credit(self._connection, amount))
            self.receive(message)

    def _transmit(self, message: Message) -> None:
        self._socket.send(packets.carrying(self._connection, message))

    def _hang_up(self) -> None:
        self._socket.send(packets.encode(packets.CLOSE, self._connection))


class PlainLink(RelayedLink):
    """Through a relay that speaks only upstream's protocol: JSON frames, each stamped with whose it is."""

    carries_binary = False

    def __init__(self, socket: WebSocket, stamp: dict[str, str], forget: Callable[[], object]) -> None:
        super().__init__(socket, PLAIN_MESSAGE_BYTES - _STAMP_BYTES, math.inf, forget)
        self._stamp = stamp

    def _transmit(self, message: Message) -> None:
        self._socket.send(_stamped(frames.parse(message), self._stamp))

    def _hang_up(self) -> None:
        self._socket.send(goodbye(self._stamp))


def goodbye(stamp: dict[str, str]) -> str:
    """A plain relay cannot be told to close a client's socket, but every client gives up on a clear ERROR."""
    return _stamped(frames.error("the host closed the connection"), stamp)


def _stamped(frame: Frame, stamp: dict[str, str]) -> str:
    # Where the relay routes by conn_id, a frame's own session_id is its conversation's and must stay.
    return frames.to_text(stamp | frame if "conn_id" in stamp else frame | stamp)
