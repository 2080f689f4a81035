"""An ordered link between two relay nodes, over messages that NATS may drop.

Every chunk is numbered, heartbeats included, so a lost one shows within a beat and ends the link's sessions. Nothing
is sent again, since a call must run at most once. The window keeps a sender from outrunning the other node, which
NATS would then disconnect as a slow consumer.
"""

import asyncio
import struct
import time
from collections.abc import Callable

from connectonion.core.errors import ProtocolError
from connectonion.net.multiplexer import Multiplexer, PacketStream
from connectonion.protocol.relay import offline
from connectonion.relay.clients import join
from connectonion.relay.state import RelayState

WINDOW = 4 << 20
_CHUNK_BYTES = 256 << 10
_HEAD = struct.Struct("!QQ")  # this chunk's number, and how many bytes its sender has received
_LENGTH = struct.Struct("!I")


class NodeLink:
    """Carries packets from the node that holds the clients, which opens it, to the node that holds their hosts."""

    def __init__(self, publish: Callable[[bytes], None], max_payload: int, state: RelayState) -> None:
        self._publish = publish
        self._chunk_bytes = min(_CHUNK_BYTES, max_payload - _HEAD.size)
        self._state = state
        self._unsent, self._unread = bytearray(), bytearray()
        self._chunks_sent = self._chunks_received = 0
        self._sent = self._acknowledged = self._received = self._reported = 0
        self._flush_due: asyncio.Handle | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self.streams = Multiplexer(self._send, self._writable, self._accept)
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
            packet = bytes(memoryview(unread)[_LENGTH.size : end])
            del unread[:end]
            self.streams.receive(packet)
        self._flush()
        if self._received - self._reported >= WINDOW // 4:
            self.beat()

    def beat(self) -> None:
        self._send_chunk(b"")

    def close(self) -> None:
        self._unsent.clear()
        self.streams.lost()

    def _accept(self, stream: PacketStream) -> None:
        if host := self._state.hosts.get(stream.host):
            join(stream, host.route.open(stream.host), self._state)
        else:
            stream.abort(self._state.metrics.refusal("host_offline", offline(stream.host).message))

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
            self._writable.clear()
        else:
            self._writable.set()

    def _send_chunk(self, data: bytes | bytearray) -> None:
        self._publish(_HEAD.pack(self._chunks_sent, self._received) + data)
        self._chunks_sent += 1
        self._sent += len(data)
        self._reported = self._received
