"""Frames: JSON objects with a `type`, and the binary chunks that carry a call's bytes between our own ends."""

import json
from typing import Any, NamedTuple

from connectonion.core.errors import ProtocolError

Frame = dict[str, Any]
Message = str | bytes  # one WebSocket message: text or binary

# The streams of one call. IMAGE is the part of stdout that holds an image's data URL; NOTE is the host speaking.
STDIN, STDOUT, STDERR, IMAGE, NOTE = range(5)

_BUNDLE = 5  # the first byte of several frames in one, which only our hosts send

CHUNK_BYTES = 512 << 10  # in base64 it still fits the 1 MiB of a relay that forwards only JSON
STDIN_WINDOW = 2 << 20
MAX_WINDOW = 16 << 20
_MAX_ID_LENGTH = 200

_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Chunk(NamedTuple):
    stream: int
    exec_id: str
    data: bytes  # empty on STDIN: end of file


def to_text(frame: Frame) -> str:
    return _to_json(frame)


def encode(frame: Frame | Chunk) -> bytes:
    if isinstance(frame, Chunk):
        exec_id = frame.exec_id.encode()
        return b"".join((bytes((frame.stream, len(exec_id))), exec_id, frame.data))
    return _to_json(frame).encode()


def decode(plain: bytes) -> Frame | Chunk:
    """No JSON text starts with a stream's number, so the first byte tells the two apart."""
    if len(plain) < 2 or plain[0] > NOTE:
        return parse(plain)
    end = 2 + plain[1]
    return Chunk(plain[0], plain[2:end].decode("latin-1"), plain[end:])


def bundle(encoded: list[bytes]) -> bytes:
    if len(encoded) == 1:
        return encoded[0]
    return bytes([_BUNDLE]) + b"".join([len(plain).to_bytes(2) + plain for plain in encoded])


def unbundle(plain: bytes) -> list[bytes]:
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
        frame = json.loads(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"Invalid JSON: {error}") from None
    if not isinstance(frame, dict) or not isinstance(frame.get("type"), str):
        raise ProtocolError("Invalid JSON: a frame is an object with a type")
    return frame


def error(message: str, code: str | None = None) -> Frame:
    return {"type": "ERROR", "message": message} | ({"code": code} if code else {})


def error_text(frame: Frame) -> str:
    """Upstream's relay says `error` where its hosts say `message`."""
    return str(frame.get("message") or frame.get("error") or "the host sent an error without a message")


def exec_id_of(frame: Frame) -> str:
    exec_id = frame.get("exec_id")
    if not isinstance(exec_id, str) or not exec_id.isascii() or len(exec_id) > _MAX_ID_LENGTH:
        raise ProtocolError(f"exec_id must be ASCII text of at most {_MAX_ID_LENGTH} characters")
    return exec_id


def positive(value: object) -> float | None:
    """A field as a finite number above zero, if it is one."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e18:
        return None
    return value


class Exec(NamedTuple):
    """EXEC. A plain peer sends only the first three fields."""

    exec_id: str
    tool: str
    args: dict[str, Any]
    timeout: float | None = None
    window: int | None = None  # how much output may be on its way; None: the caller holds all of it
    stdin: bool = False
    ask: bool = False
    as_typed: dict[str, str] | None = None  # command-line text of arguments, for parameters that take text

    def to_frame(self, *, extended: bool) -> Frame:
        frame: Frame = {"type": "EXEC", "exec_id": self.exec_id, "tool": self.tool, "args": self.args}
        if extended:
            for name in self._fields[3:]:
                if value := getattr(self, name):
                    frame[name] = value
        return frame

    @classmethod
    def from_frame(cls, frame: Frame, *, extended: bool) -> "Exec":
        exec_id, tool, args = exec_id_of(frame), frame.get("tool"), frame.get("args")
        if not tool or not isinstance(tool, str):
            raise ProtocolError("tool required")
        if not isinstance(args, dict | None):
            raise ProtocolError("args must be an object")
        if not extended:
            return cls(exec_id, tool, args or {})
        window, as_typed = positive(frame.get("window")), frame.get("as_typed")
        return cls(
            exec_id,
            tool,
            args or {},
            positive(frame.get("timeout")),
            min(int(window) or 1, MAX_WINDOW) if window else None,
            frame.get("stdin") is True,
            frame.get("ask") is True,
            as_typed if isinstance(as_typed, dict) else None,
        )


def too_large(size: int, limit: int) -> str:
    return f"limit: the request is {size} bytes, over the host's {limit} (request_bytes). Send large data on stdin."
