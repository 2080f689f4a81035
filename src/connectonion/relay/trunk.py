"""A trunk: an ordered stream of packets between two nodes, over messages that NATS may drop.

Every chunk is numbered, heartbeats included, so a lost one shows within a beat and ends the trunk's sessions. Nothing
is sent again, since a call must run at most once. The window keeps a sender from outrunning the other node, which
NATS would punish as a slow consumer.
"""

import asyncio
import struct
import time
from collections.abc import Callable

from connectonion.core.errors import ProtocolError
from connectonion.protocol import packets
from connectonion.relay.ends import PacketLine, offline
from connectonion.relay.routes import Routes

WINDOW = 4 << 20
_CHUNK_BYTES = 256 << 10
_HEAD = struct.Struct("!QQ")  # this chunk's number, and how many bytes its sender has received
_LENGTH = struct.Struct("!I")


class NodeLink:
    """The node that holds the clients opens it; the other one holds the hosts."""

    def __init__(self, publish: Callable[[bytes], None], max_payload: int, routes: Routes) -> None:
        self._publish = publish
        self._chunk_bytes = min(_CHUNK_BYTES, max_payload - _HEAD.size)
        self._routes = routes
        self._unsent, self._unread = bytearray(), bytearray()
        self._chunks_sent = self._chunks_received = 0
        self._sent = self._acknowledged = self._received = self._reported = 0
        self._flush_due: asyncio.Handle | None = None
        self._room = asyncio.Event()
        self._room.set()
        self.line = PacketLine(self._send, self._room, routes.budget)
        self.heard_at = time.monotonic()

    def receive(self, chunk: bytes) -> None:
        """Raises ProtocolError after a gap."""
        if len(chunk) < _HEAD.size or _HEAD.unpack_from(chunk)[0] != self._chunks_received:
            raise ProtocolError("a chunk is missing")
        self.heard_at = time.monotonic()
        self._chunks_received += 1
        self._acknowledged = _HEAD.unpack_from(chunk)[1]
        self._received += len(chunk) - _HEAD.size
        unread = self._unread
        unread += memoryview(chunk)[_HEAD.size :]
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            packet = packets.decode(bytes(memoryview(unread)[_LENGTH.size : end]))
            del unread[:end]
            self._packet_received(packet)
        self._flush()
        if self._received - self._reported >= WINDOW // 4:
            self.beat()

    def beat(self) -> None:
        self._send_chunk(b"")

    def close(self) -> None:
        self._unsent.clear()
        self.line.close()

    def _packet_received(self, packet: packets.Packet) -> None:
        if packet.kind != packets.OPEN:
            self.line.dispatch(packet)
            return
        end = self.line.accept(packet.connection, packet.text)
        if host := self._routes.hosts.get(packet.text):
            end.join(host.route.open(packet.text))
        else:
            end.drop("host_offline", offline(packet.text))

    def _send(self, packet: bytes) -> None:
        self._unsent += _LENGTH.pack(len(packet))
        self._unsent += packet
        if len(self._unsent) >= _CHUNK_BYTES:
            self._flush()
        elif self._flush_due is None:
            self._flush_due = asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = None
        while self._unsent and self._sent - self._acknowledged < WINDOW:
            data = self._unsent[: self._chunk_bytes]
            del self._unsent[: len(data)]
            self._send_chunk(data)
        if self._unsent:
            self._room.clear()
        else:
            self._room.set()

    def _send_chunk(self, data: bytes | bytearray) -> None:
        self._publish(_HEAD.pack(self._chunks_sent, self._received) + data)
        self._chunks_sent += 1
        self._sent += len(data)
        self._reported = self._received
