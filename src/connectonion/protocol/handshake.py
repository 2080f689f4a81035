"""SEAL, SEALED_OK and CONNECT, for both sides, and the extensions that they negotiate.

Upstream signs exactly five fields of SEAL and SEALED_OK, so `ext` rides outside those signatures. The client
repeats what it offered and what it was told in its signed CONNECT, and the host refuses any difference.

Our client's CONNECT also signs the host's ephemeral key, which is new for each connection. That shows it to be no
replay, so between our own ends no clock is compared.
"""

import os
import time
from collections.abc import Collection
from typing import NamedTuple

from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol import signing
from connectonion.protocol.cipher import BinaryCipher, BoxCipher, Cipher, NoCipher, has_aes_instructions
from connectonion.protocol.frames import Frame

BINARY = "binary/1"  # binary messages under AEGIS-256
XCHACHA = "xchacha/1"  # XChaCha20-Poly1305 in place of AEGIS; a client that needs it lists it first
STREAM = "stream/1"  # chunks, exit codes, stdin, deadlines, cancellation, flow control
# A kind of call adds `KIND/1`.
EXTENSIONS = (
    BINARY,
    XCHACHA,
    STREAM,
    "job/1",
    "terminal/1",
    "admin/1",
    "copy/1",
    "stdin/1",
    "resume/1",
    "inside/1",
    "forward/1",
    "sftp/1",
)

_HELLO_FIELDS = ("type", "to", "from", "ephemeral", "timestamp")
_REPLY_FIELDS = ("type", "to", "from", "ephemeral", "client_ephemeral")


class Agreement(NamedTuple):
    """What the two ends agreed on."""

    cipher: Cipher
    peer: str | None = None  # the address that the other end proved; None without a seal
    offered: tuple[str, ...] = ()
    accepted: tuple[str, ...] = ()
    challenge: str | None = None  # the host's ephemeral key, if both ends are ours

    @property
    def terms(self) -> list[list[str]]:
        return [list(self.offered), list(self.accepted)]


UNSEALED = Agreement(NoCipher())


class SealOffer:
    """The client's side: send `hello`, then pass the answer to `finish`."""

    def __init__(self, keys: address.Keys, host: str, secret: bytes | None = None) -> None:
        self._secret = secret or os.urandom(32)
        hello = {"type": "SEAL", "to": host, "from": keys["address"], "ephemeral": _public(self._secret)}
        self._offered = EXTENSIONS if has_aes_instructions() else sorted(EXTENSIONS, key=lambda name: name != XCHACHA)
        self.hello: Frame = _signed(keys, {**hello, "timestamp": int(time.time())}) | {"ext": list(self._offered)}

    def finish(self, reply: Frame) -> Agreement:
        host = self.hello["to"]
        expected = ("SEALED_OK", host, self.hello["from"], self.hello["ephemeral"])
        found = tuple(reply.get(name) for name in ("type", "from", "to", "client_ephemeral"))
        if found != expected or not _is_signed(reply, _REPLY_FIELDS):
            raise ProtocolError(
                f"the other end did not prove that it holds the key of {address.short(host)}", "WRONG_HOST"
            )
        accepted = tuple(name for name in _extensions(reply) if name in EXTENSIONS)
        cipher = _make_cipher(self._secret, reply["ephemeral"], accepted, is_host=False)
        return Agreement(
            cipher, host, tuple(self._offered), accepted, reply["ephemeral"] if STREAM in accepted else None
        )


def accept_seal(
    keys: address.Keys, hello: Frame, supported: Collection[str] = EXTENSIONS, secret: bytes | None = None
) -> tuple[Frame, Agreement]:
    """The host's side: the SEALED_OK to send in clear, and the agreement for everything after it."""
    signing.check_recipient(hello, keys["address"])
    if not _is_signed(hello, _HELLO_FIELDS):
        raise ProtocolError("invalid signature")
    secret = secret or os.urandom(32)
    offered = _extensions(hello)
    accepted = tuple(name for name in EXTENSIONS if name in offered and name in supported)
    if STREAM not in accepted:  # otherwise CONNECT must answer the challenge, or have its own time checked
        signing.check_clock(hello["timestamp"])
    if BINARY not in accepted or (has_aes_instructions() and offered[0] != XCHACHA):
        accepted = tuple(name for name in accepted if name != XCHACHA)
    cipher = _make_cipher(secret, hello["ephemeral"], accepted, is_host=True)
    fields = ("SEALED_OK", hello["from"], keys["address"], _public(secret), hello["ephemeral"])
    reply = _signed(keys, dict(zip(_REPLY_FIELDS, fields, strict=True)))
    if accepted:
        reply["ext"] = list(accepted)
    challenge = reply["ephemeral"] if STREAM in accepted else None
    return reply, Agreement(cipher, address.parse(hello["from"]), offered, accepted, challenge)


def connect_frame(keys: address.Keys, host: str, agreement: Agreement, invite_code: object = None) -> Frame:
    payload: Frame = {"to": host, "timestamp": int(time.time()), "nonce": signing.nonce()}
    if invite_code:
        payload["invite_code"] = invite_code
    if agreement.peer:
        payload["ext"] = agreement.terms
    if agreement.challenge:
        payload["challenge"] = agreement.challenge
    else:
        payload["signed_commands"] = 1  # between our own ends the seal already proves who speaks
    return {"type": "CONNECT", "to": host, "timestamp": payload["timestamp"], **signing.envelope(keys, payload)}


def accept_connect(frame: Frame, host: str, agreement: Agreement) -> tuple[str, Frame]:
    """The caller's address and its signed payload."""
    claimed = frame.get("payload")
    answer = claimed.get("challenge") if isinstance(claimed, dict) else None
    if answer not in (None, agreement.challenge):
        raise ProtocolError("this CONNECT was made for another connection")
    caller, payload = signing.open_envelope(frame, is_fresh=answer is not None)
    signing.check_recipient(payload, host)
    if agreement.peer not in (None, caller):
        raise ProtocolError("CONNECT is not signed by the sealed peer")
    if payload.get("ext", [[], []]) != agreement.terms:
        raise ProtocolError("the handshake was altered on the way")
    return caller, payload


def _public(secret: bytes) -> str:
    return sodium.crypto_scalarmult_base(secret).hex()


def _signed(keys: address.Keys, frame: Frame) -> Frame:
    return {**frame, "signature": signing.signature(keys, frame)}


def _is_signed(frame: Frame, fields: tuple[str, ...]) -> bool:
    if not all(isinstance(frame.get(name), str | int | float) for name in fields):
        return False
    text = signing.canonical({name: frame[name] for name in fields})
    return signing.is_signed_by(frame["from"], text, frame.get("signature"))


def _extensions(frame: Frame) -> tuple[str, ...]:
    names = frame.get("ext")
    return tuple(name for name in names if isinstance(name, str)) if isinstance(names, list) else ()


def _make_cipher(secret: bytes, peer_ephemeral: str, accepted: tuple[str, ...], *, is_host: bool) -> Cipher:
    try:
        key = sodium.crypto_box_beforenm(bytes.fromhex(peer_ephemeral), secret)
    except (CryptoError, TypeError, ValueError):
        raise ProtocolError("invalid ephemeral key") from None
    if BINARY not in accepted:
        return BoxCipher(key, is_host=is_host)
    # A key of its own, so that no key ever serves two ciphers.
    name = XCHACHA if XCHACHA in accepted else BINARY
    key = sodium.crypto_generichash_blake2b_salt_personal(name.encode(), key=key)
    return BinaryCipher(key, is_host=is_host, xchacha=name == XCHACHA)
