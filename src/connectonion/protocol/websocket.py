"""The client's half of RFC 6455, without I/O.

It is written here only because importing a WebSocket library would add half again to a cold `co call`. Hosts and relays
use `websockets`, and the tests run this against it.
"""

import binascii
import os

from connectonion import __version__
from connectonion.core.errors import ProtocolError
from connectonion.protocol.frames import Binary, Message

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
MAX_MESSAGE = 256 << 20
OURS = "x-co-server"  # a header on our servers' 101: only a hint, which spares a busy one a request for /info
_ACCEPT_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_MASKED = 0x80
_SMALL = 32 << 10
_LARGEST_IN_PLACE = 1 << 20  # a longer payload gets no `gap`, so that a mere header cannot claim much memory
USER_AGENT = f"connectonion-exec/{__version__}"  # some firewalls, AWS WAF among them, refuse a request with none

_NO_UPGRADES = (
    "a proxy in between does not pass WebSockets on. It needs HTTP/1.1, and the Upgrade and Connection headers"
)
_LIKELY_CAUSES = {
    **dict.fromkeys(
        (301, 302, 303, 307, 308), "a redirect, which is not followed. Use its URL, with wss:// for https://"
    ),
    **dict.fromkeys((400, 426, 505), _NO_UPGRADES),
    **dict.fromkeys((401, 403, 407), "a proxy or a firewall in between wants a login, or blocks this caller"),
    **dict.fromkeys(
        (502, 503, 504), "a proxy answered, but cannot reach the host or relay behind it. Is that running?"
    ),
    429: "a proxy in between limits how often this caller may connect",
}


class UpgradeError(ProtocolError):
    """A server answered in HTTP, but did not open a WebSocket. The message gives the status and its likely cause."""

    def __init__(self, status: int, location: str | None = None) -> None:
        cause = _LIKELY_CAUSES.get(status, "it is not a host or a relay")
        target = f" to {location[:200]!r}" if location else ""
        super().__init__(f"it answered HTTP {status}{target}: {cause}")
        self.is_from_a_proxy = status in _LIKELY_CAUSES


class Upgrade:
    """The opening handshake: send `request`, then pass the response's head to `check`."""

    def __init__(self, authority: str, path: str) -> None:
        key = self._key = binascii.b2a_base64(os.urandom(16), newline=False)
        self.request = (
            f"GET {path} HTTP/1.1\r\nHost: {authority}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            f"Sec-WebSocket-Key: {key.decode()}\r\nSec-WebSocket-Version: 13\r\nUser-Agent: {USER_AGENT}\r\n\r\n"
        ).encode()

    def expected_accept(self) -> str:
        """The header that `check` wants. Loading OpenSSL is slow, so ask while the request is on its way."""
        from hashlib import sha1

        return binascii.b2a_base64(sha1(self._key + _ACCEPT_SUFFIX).digest(), newline=False).decode()

    def check(self, head: bytes, accept: str) -> bool:
        """Whether the server says that it is one of ours."""
        status, *lines = head.decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        code = status.partition(" ")[2][:3]
        if code.isdecimal() and code != "101":
            raise UpgradeError(int(code), headers.get("location"))
        if code != "101" or headers.get("sec-websocket-accept") != accept:
            raise ProtocolError(f"it is not a host or a relay: it answered {status[:80]!r}")
        return OURS in headers


def encode(opcode: int, payload: bytes) -> bytes:
    mask = os.urandom(4)
    return b"".join((frame_head(opcode, len(payload), _MASKED), mask, _masked(payload, mask)))


def encode_message(message: Message) -> tuple[Binary, ...]:
    """The parts of a message's frame. A binary message gets a mask of zeros, which changes nothing.

    A mask stops whoever chooses the payload from choosing the bytes that a proxy sees. Ours are ciphertext already.
    """
    if isinstance(message, str):
        return (encode(TEXT, message.encode()),)
    return frame_head(BINARY, len(message), _MASKED) + b"\0\0\0\0", message


def frame_head(opcode: int, size: int, masked: int = 0) -> bytes:
    """What comes before the mask of a client's frame, or before the payload of a server's."""
    if size < 126:
        return bytes((0x80 | opcode, masked | size))
    if size < 1 << 16:
        return bytes((0x80 | opcode, masked | 126)) + size.to_bytes(2)
    return bytes((0x80 | opcode, masked | 127)) + size.to_bytes(8)


def _masked(payload: bytes, mask: bytes) -> bytes:
    size = len(payload)
    if size <= _SMALL:
        return (int.from_bytes(payload) ^ int.from_bytes((mask * (size // 4 + 1))[:size])).to_bytes(size)
    from websockets.frames import apply_mask  # type: ignore[attr-defined]  # in C, and worth its import for bulk

    return apply_mask(payload, mask)


class Decoder:
    """Bytes from a server in; whole messages out.

    While `gap` is not empty, the next bytes belong there: receive them into it, and call `fill`. That spares a large
    message two copies. Otherwise call `feed`.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._fragments = bytearray()
        self._fragmented: int | None = None
        self._large: tuple[bool, int, bytearray] | None = None  # the frame whose payload ends with `gap`
        self.gap = memoryview(b"")
        self.pings: list[bytes] = []  # each wants a PONG
        self.closed: str | None = None  # the reason, once the server has said goodbye

    @property
    def has_filled(self) -> bool:
        """Whether the gap has been filled, and its frame is still to be taken by `next_message`."""
        return self._large is not None and not self.gap

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def fill(self, size: int) -> None:
        """Note that this many bytes were received into `gap`."""
        self.gap = self.gap[size:]

    def next_message(self) -> Message | None:
        while (self._buffer or self._large) and self.closed is None and (frame := self._next_frame()):
            final, opcode, payload = frame
            if opcode == PING:
                self.pings.append(bytes(payload))
            elif opcode == CLOSE:
                self.closed = payload[2:].decode(errors="replace")
            elif opcode != PONG and (message := self._assemble(final, opcode, payload)) is not None:
                return message
        return None

    def _assemble(self, final: bool, opcode: int, payload: Binary) -> Message | None:
        if opcode > BINARY or (opcode == CONTINUATION) != (self._fragmented is not None):
            raise ProtocolError("the other end broke the WebSocket protocol")
        opcode = self._fragmented or opcode
        if not final:
            self._fragmented = opcode
            self._fragments += payload
            return None
        if self._fragmented:
            payload, self._fragments, self._fragmented = self._fragments + payload, bytearray(), None
        return payload if opcode == BINARY else payload.decode(errors="replace")

    def _next_frame(self) -> tuple[bool, int, bytearray] | None:
        if large := self._large:
            if self.gap:
                return None
            self._large, self.gap = None, memoryview(b"")
            return large
        buffer = self._buffer
        if len(buffer) < 2:
            return None
        first, size, start = buffer[0], buffer[1], 2
        if first & 0x70 or size & 0x80:
            raise ProtocolError("the other end broke the WebSocket protocol")
        if size >= 126:
            start = 4 if size == 126 else 10
            if len(buffer) < start:
                return None
            size = int.from_bytes(buffer[2:start])
        if size + len(self._fragments) > MAX_MESSAGE:
            raise ProtocolError(f"the other end sent a message of more than {MAX_MESSAGE} bytes")
        if (arrived := len(buffer) - start) >= size:
            payload = buffer[start : start + size]
            del buffer[: start + size]
            return bool(first & 0x80), first & 0x0F, payload
        if _SMALL < size <= _LARGEST_IN_PLACE:
            self._large = bool(first & 0x80), first & 0x0F, (payload := bytearray(size))
            payload[:arrived] = memoryview(buffer)[start:]
            self.gap = memoryview(payload)[arrived:]
            buffer.clear()
        return None
