"""What a host and a relay say to each other.

A host sends a signed ANNOUNCE. Our relay challenges it to sign again, and from then on the link carries packets: a
kind, a stream's id and a body. Two relay nodes exchange the same packets.

A "plain" peer speaks only upstream's protocol. There is no challenge, and the link carries the callers' own JSON
frames, each stamped with whose it is.
"""

import json
import struct
import time
from typing import NamedTuple

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol import frames, signing
from connectonion.protocol.frames import Binary, Frame, Message

# The features that an ANNOUNCE can offer.
CONN_ID = "conn_id"  # upstream's: the relay stamps an id of its own on each caller's frames
PACKETS = "packets/1"

OPEN, TEXT, BINARY, CREDIT, CLOSE = range(5)
WINDOW = 2 << 20  # what each side may send on one stream before it waits for CREDIT

# The most that a peer of unknown make can be trusted to take in one frame.
PLAIN_MESSAGE_BYTES = 1 << 20

_HEAD = struct.Struct("!BQ")
_MAX_ENDPOINTS = 32
_MAX_ENDPOINT_LENGTH = 300
_MAX_ID_LENGTH = 256


class Announcement(NamedTuple):
    """ANNOUNCE: a host says, under its signature, that it can be reached on this socket."""

    address: str
    timestamp: float
    signature: str  # in one spelling, so that a copy can be recognised
    relay: str  # the URL that the host dialled, if it said
    endpoints: list[str]
    features: frozenset[str]
    challenge: object

    @classmethod
    def verify(cls, frame: Frame) -> "Announcement":
        """Raises ProtocolError unless the frame is well signed. Whether it is fresh is for its reader to check."""
        if frame["type"] != "ANNOUNCE":
            raise ProtocolError("send ANNOUNCE first")
        if not signing.is_signed_by(frame.get("address"), _signed_text(frame), frame.get("signature")):
            raise ProtocolError("invalid signature", "UNAUTHORIZED")
        if (timestamp := frames.positive(frame.get("timestamp"))) is None:
            raise ProtocolError("timestamp required in payload")
        endpoints = [url for url in _texts(frame.get("endpoints")) if len(url) <= _MAX_ENDPOINT_LENGTH]
        return cls(
            address.parse(frame["address"]),
            timestamp,
            bytes.fromhex(frame["signature"].removeprefix("0x")).hex(),
            str(frame.get("relay") or ""),
            endpoints[:_MAX_ENDPOINTS],
            frozenset(_texts(frame.get("relay_features"))) & {CONN_ID, PACKETS},
            frame.get("challenge"),
        )


def announce(keys: address.Keys, relay: str, endpoints: list[str], name: str, challenge: str | None = None) -> Frame:
    frame: Frame = {
        "type": "ANNOUNCE",
        "address": keys["address"],
        "timestamp": int(time.time()),
        "summary": name,
        "endpoints": endpoints,
        "relay": relay,
        "relay_features": [CONN_ID, PACKETS],
    }
    if challenge is not None:
        frame["challenge"] = challenge
    return sign_announce(keys, frame)


def sign_announce(keys: address.Keys, frame: Frame) -> Frame:
    return {**frame, "signature": address.sign(keys, _signed_text(frame)).hex()}


def _signed_text(frame: Frame) -> bytes:
    """Unlike every other frame, ANNOUNCE is signed with spaces after its separators."""
    try:
        return json.dumps({name: frame[name] for name in frame if name != "signature"}, sort_keys=True).encode()
    except RecursionError:
        raise ProtocolError("Invalid JSON: nested too deeply") from None


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


class Challenge(NamedTuple):
    """ANNOUNCE_CHALLENGE: the relay wants a second ANNOUNCE that signs this nonce."""

    nonce: str

    def encode(self) -> str:
        return frames.to_text({"type": "ANNOUNCE_CHALLENGE", "challenge": self.nonce})


class Welcome(NamedTuple):
    """ANNOUNCE_OK: the host is registered."""

    max_message_bytes: int | None  # None: the link stays plain

    def encode(self) -> str:
        packets = {"relay_features": [PACKETS], "max_message_bytes": self.max_message_bytes}
        return frames.to_text({"type": "ANNOUNCE_OK"} | (packets if self.max_message_bytes else {}))


class RelayRefusal(NamedTuple):
    """ERROR: why the relay refuses a connection or ends it."""

    message: str
    code: str | None = None

    def encode(self) -> str:
        """The text is there twice: upstream's hosts read `error`, and its clients `message`."""
        return frames.to_text(frames.error(self.message, self.code) | {"error": self.message})


def offline(host: str) -> RelayRefusal:
    return RelayRefusal(f"Agent not connected: {host}", "HOST_OFFLINE")  # upstream's clients match on these words


class RoutedFrame(NamedTuple):
    """A caller's frame, as a plain relay passes it on."""

    type: str
    stamp: dict[str, str]  # its session_id, its conn_id or both


def read_relay_frame(text: str) -> Challenge | Welcome | RelayRefusal | RoutedFrame | None:
    """What a relay has said to a host. None for a frame that the host should ignore."""
    frame = frames.parse(text)
    if stamp := {name: frame[name] for name in ("session_id", "conn_id") if isinstance(frame.get(name), str)}:
        fits = all(len(frames.to_text({name: stamp[name]})) <= _MAX_ID_LENGTH for name in stamp)
        return RoutedFrame(frame["type"], stamp) if fits else None
    match frame["type"], frame.get("max_message_bytes"):
        case "ANNOUNCE_CHALLENGE", _:
            return Challenge(str(frame.get("challenge"))[:_MAX_ID_LENGTH])
        case "ANNOUNCE_OK", limit if PACKETS in _texts(frame.get("relay_features")):
            return Welcome(limit if isinstance(limit, int) and limit > 0 else PLAIN_MESSAGE_BYTES)
        case "ANNOUNCE_OK", _:
            return Welcome(None)
        case "ERROR", _:
            return RelayRefusal(frames.error_text(frame))
    return None


class Packet(NamedTuple):
    """One step of one stream. OPEN holds the host's address, CREDIT an amount, and CLOSE a refusal or nothing."""

    kind: int
    stream: int
    body: Binary = b""

    @classmethod
    def decode(cls, data: Binary) -> "Packet":
        if len(data) < _HEAD.size or data[0] > CLOSE:
            raise ProtocolError("malformed packet")
        kind, stream = _HEAD.unpack_from(data)
        return cls(kind, stream, data[_HEAD.size :])

    @classmethod
    def carrying(cls, stream: int, message: Message) -> "Packet":
        return cls(TEXT, stream, message.encode()) if isinstance(message, str) else cls(BINARY, stream, message)

    @classmethod
    def credit(cls, stream: int, amount: int) -> "Packet":
        return cls(CREDIT, stream, amount.to_bytes(8))

    @classmethod
    def closing(cls, stream: int, refusal: RelayRefusal | None) -> "Packet":
        """A refusal's code follows its message, on a second line."""
        return cls(CLOSE, stream, "\n".join(filter(None, refusal or ())).encode(errors="replace"))

    def encode(self) -> bytes:
        return _HEAD.pack(self.kind, self.stream) + self.body

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def message(self) -> Message:
        return self.text if self.kind == TEXT else self.body

    @property
    def amount(self) -> int:
        return int.from_bytes(self.body[:8])

    @property
    def refusal(self) -> RelayRefusal | None:
        return RelayRefusal(*self.text[:500].split("\n", 1)) if self.body else None


def cost(message: Message) -> int:
    """How much of a window a message takes. An empty one is not free."""
    return len(message) + 16
