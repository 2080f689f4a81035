"""ANNOUNCE: a host tells a relay, under its signature, that it can be reached on this socket."""

import json
import time
from typing import NamedTuple

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol import signing
from connectonion.protocol.frames import Frame

CONN_ID = "conn_id"  # upstream 1.9: the relay stamps an id of its own on each client's frames
PACKETS = "packets/1"  # ours: a challenge, and then the link carries wire/packets.py

# The most that upstream 1.3 accepts in a frame, and so the most that an unknown relay can be trusted to carry.
PLAIN_MESSAGE_BYTES = 1 << 20

_MAX_ENDPOINTS = 32
_MAX_ENDPOINT_LENGTH = 300


class Announcement(NamedTuple):
    address: str
    timestamp: float
    signature: str  # in one spelling
    relay: str  # the URL that the host dialled, if it said
    endpoints: list[str]
    features: frozenset[str]
    challenge: object


def build(keys: address.Keys, relay: str, endpoints: list[str], name: str, challenge: str | None = None) -> Frame:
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
    return sign(keys, frame)


def sign(keys: address.Keys, frame: Frame) -> Frame:
    return {**frame, "signature": address.sign(keys, _signed_text(frame)).hex()}


def verify(frame: Frame) -> Announcement:
    """What a fresh and well signed ANNOUNCE says."""
    if frame["type"] != "ANNOUNCE":
        raise ProtocolError("send ANNOUNCE first")
    if not signing.is_signed_by(frame.get("address"), _signed_text(frame), frame.get("signature")):
        raise ProtocolError("invalid signature")
    signing.check_clock(frame.get("timestamp"))
    endpoints = [url for url in _texts(frame.get("endpoints")) if len(url) <= _MAX_ENDPOINT_LENGTH]
    return Announcement(
        address.parse(frame["address"]),
        frame["timestamp"],
        bytes.fromhex(frame["signature"].removeprefix("0x")).hex(),
        str(frame.get("relay") or ""),
        endpoints[:_MAX_ENDPOINTS],
        frozenset(_texts(frame.get("relay_features"))) & {CONN_ID, PACKETS},
        frame.get("challenge"),
    )


def _signed_text(frame: Frame) -> bytes:
    """Unlike every other frame, this one is signed with spaces after its separators."""
    try:
        return json.dumps({name: frame[name] for name in frame if name != "signature"}, sort_keys=True).encode()
    except RecursionError:
        raise ProtocolError("Invalid JSON: nested too deeply") from None


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
