"""Signed frames: `payload`, `from` and `signature`, with a clock that must be nearly right outside our seal."""

import json
import os
import time

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol.frames import Frame, positive

CLOCK_WINDOW = 300


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def signature(keys: address.Keys, value: object) -> str:
    return address.sign(keys, canonical(value)).hex()


def is_signed_by(signer: object, text: bytes, signature: object) -> bool:
    if not isinstance(signer, str) or not isinstance(signature, str):
        return False
    try:
        return address.verify(signer, text, bytes.fromhex(signature.removeprefix("0x")))
    except ValueError:
        return False


def check_clock(timestamp: object) -> None:
    sent = positive(timestamp)
    if sent is None:
        raise ProtocolError("timestamp required in payload")
    skew = sent - time.time()
    if abs(skew) > CLOCK_WINDOW:
        raise ProtocolError(
            f"signature expired: the sender's clock is {abs(skew):.0f} s ({abs(skew) / 60:.0f} min) "
            f"{'ahead of' if skew > 0 else 'behind'} the receiver's, and at most {CLOCK_WINDOW} s is allowed. "
            "Set the clock on both machines (NTP).",
            "CLOCK_SKEW",
        )


def nonce() -> str:
    return os.urandom(16).hex()


def envelope(keys: address.Keys, payload: Frame) -> Frame:
    return {"payload": payload, "from": keys["address"], "signature": signature(keys, payload)}


def open_envelope(frame: Frame, *, is_fresh: bool = False) -> tuple[str, Frame]:
    """The signer and the payload of a frame that is well signed, and either recent or known to be fresh."""
    payload, signer, signed = frame.get("payload"), frame.get("from"), frame.get("signature")
    if not isinstance(payload, dict) or not isinstance(signer, str) or not signed:
        raise ProtocolError("signed request required")
    try:
        valid = is_signed_by(signer, canonical(payload), signed) or is_signed_by(signer, _unescaped(payload), signed)
    except RecursionError:
        valid = False
    if not valid:
        raise ProtocolError("invalid signature")
    if not is_fresh:
        check_clock(payload.get("timestamp"))
    return address.parse(signer), payload


def _unescaped(payload: Frame) -> bytes:
    """The form that a JavaScript client signs."""
    return json.dumps(payload, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def sign_command(keys: address.Keys, host: str, command: Frame) -> Frame:
    """Doubled, because upstream 1.9 acts on the payload and 1.3 on the top level."""
    payload = {**command, "timestamp": int(time.time()), "nonce": nonce(), "to": host}
    return {**payload, **envelope(keys, payload)}


def open_command(frame: Frame, caller: str, host: str) -> Frame:
    if "signature" not in frame:
        raise ProtocolError("signed command required")
    signer, payload = open_envelope(frame)
    if signer != caller:
        raise ProtocolError("command signer does not own this connection")
    check_recipient(payload, host)
    if payload.get("type") != frame["type"]:
        raise ProtocolError("signed command type mismatch")
    if not payload.get("nonce"):
        raise ProtocolError("signed command nonce required")
    return payload


def check_recipient(signed: Frame, host: str) -> None:
    if str(signed.get("to")).lower() != host:
        raise ProtocolError(f"wrong recipient: the host here is {host}", "WRONG_HOST")


class ReplayCache:
    """Signatures seen outside a seal, kept for as long as their timestamps could pass."""

    _CAPACITY = 100_000

    def __init__(self) -> None:
        self._seen: dict[str, float] = {}  # oldest first

    def is_replay(self, signature: str, *, tolerance: float = 0) -> bool:
        """`tolerance` is for upstream 1.3, whose honest CONNECTs within one second are identical."""
        now = time.monotonic()
        while self._seen and now - self._seen[oldest := next(iter(self._seen))] > 2 * CLOCK_WINDOW:
            del self._seen[oldest]
        key = bytes.fromhex(signature.removeprefix("0x")).hex()  # one signature has many spellings
        if key in self._seen:
            return now - self._seen[key] >= tolerance
        if len(self._seen) >= self._CAPACITY:
            return True  # forgetting one would let it be replayed
        self._seen[key] = now
        return False
