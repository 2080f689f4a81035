"""Frames: JSON objects with a `type`, and the binary chunks that carry a call's bytes between our own ends."""

import json
from typing import Any, NamedTuple

from connectonion.core.errors import ProtocolError

Frame = dict[str, Any]
Binary = bytes | bytearray
Message = str | Binary  # one WebSocket message

# The streams of one call. IMAGE is the part of stdout that holds an image's data URL; NOTE is the host speaking.
STDIN, STDOUT, STDERR, IMAGE, NOTE = range(5)

_BUNDLE = 5  # the first byte of several frames in one, which only our hosts send

CHUNK_BYTES = 512 << 10  # in base64 it still fits the 1 MiB of a relay that forwards only JSON
# Smaller messages leave together, since each costs a system call and a wake-up. A longer one leaves alone, uncopied.
GATHERED_BYTES = 16 << 10

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder().decode


class Data(NamedTuple):
    """A piece of one of a call's streams."""

    stream: int
    exec_id: str
    data: bytes  # empty on STDIN: end of file


def to_text(frame: Frame) -> str:
    return _to_json(frame)


def encode(frame: Frame | Data) -> Binary:
    if isinstance(frame, Data):
        exec_id = frame.exec_id.encode()
        return bytearray().join((bytes((frame.stream, len(exec_id))), exec_id, frame.data))
    return _to_json(frame).encode()


def decode(plain: Binary) -> Frame | Data:
    """A JSON frame or a chunk. No JSON text starts with a stream's number, so the first byte tells the two apart."""
    if len(plain) < 2 or plain[0] > NOTE:
        return parse(plain)
    end = 2 + plain[1]
    return Data(plain[0], plain[2:end].decode("latin-1"), bytes(memoryview(plain)[end:]))


def bundle(encoded: list[Binary]) -> Binary:
    """Several small frames as one, each behind its length."""
    if len(encoded) == 1:
        return encoded[0]
    return bytes([_BUNDLE]) + b"".join([len(plain).to_bytes(2) + plain for plain in encoded])


def unbundle(plain: Binary) -> list[Binary]:
    if not plain or plain[0] != _BUNDLE:
        return [plain]
    encoded, end = [], 1
    while end < len(plain):
        start = end + 2
        end = start + int.from_bytes(plain[end:start])
        encoded.append(plain[start:end])
    return encoded


def parse(text: Message) -> Frame:
    try:
        frame = _from_json(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"Invalid JSON: {error}") from None
    if not isinstance(frame, dict) or not isinstance(frame.get("type"), str):
        raise ProtocolError("Invalid JSON: a frame is an object with a type")
    return frame


def error(message: str, code: str | None = None) -> Frame:
    return {"type": "ERROR", "message": message} | ({"code": code} if code else {})


def error_text(frame: Frame) -> str:
    """An ERROR's words. Upstream's relay says `error` where its hosts say `message`."""
    return str(frame.get("message") or frame.get("error") or "the host sent an error without a message")


def positive(value: object) -> float | None:
    """A field as a finite number above zero, if it is one."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e18:
        return None
    return value


def too_large(size: int, limit: int) -> str:
    return f"limit: the request is {size} bytes, over the host's {limit} (request_bytes). Send large data on stdin."
