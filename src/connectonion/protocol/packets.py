"""Packets: many clients' connections on one link, between our own host and relay, or between two relays.

A packet is a kind, a connection's id and a body. Each side may have WINDOW outstanding on a connection and then
waits for CREDIT, so a slow client holds up nobody else.
"""

import struct
from typing import NamedTuple

from connectonion.core.errors import ProtocolError
from connectonion.protocol.frames import Message

OPEN, TEXT, BINARY, CREDIT, CLOSE = range(5)
WINDOW = 2 << 20

_HEAD = struct.Struct("!BQ")
_OVERHEAD = 16  # or empty messages would be free


class Packet(NamedTuple):
    kind: int
    connection: int
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def message(self) -> Message:
        return self.text if self.kind == TEXT else self.body

    @property
    def amount(self) -> int:
        return int.from_bytes(self.body[:8])


def encode(kind: int, connection: int, body: bytes = b"") -> bytes:
    return _HEAD.pack(kind, connection) + body


def carrying(connection: int, message: Message) -> bytes:
    if isinstance(message, str):
        return encode(TEXT, connection, message.encode())
    return encode(BINARY, connection, message)


def credit(connection: int, amount: int) -> bytes:
    return encode(CREDIT, connection, amount.to_bytes(8))


def decode(data: bytes) -> Packet:
    if len(data) < _HEAD.size or data[0] > CLOSE:
        raise ProtocolError("malformed packet")
    kind, connection = _HEAD.unpack_from(data)
    return Packet(kind, connection, data[_HEAD.size :])


def cost(message: Message) -> int:
    """How much of a window a message takes."""
    return len(message) + _OVERHEAD


class ReceiveWindow:
    """Adds up what a receiver has dealt with, so that small calls cause no CREDIT of their own."""

    def __init__(self) -> None:
        self._owed = 0

    def add(self, message: Message) -> int:
        """The credit to give now, which is mostly none."""
        self._owed += cost(message)
        if self._owed < WINDOW // 4:
            return 0
        owed, self._owed = self._owed, 0
        return owed
