"""How a frame becomes a WebSocket message: upstream's Box in JSON, our binary cipher, or (by opt-in) clear text."""

import binascii
from functools import cache
from typing import Protocol

from nacl import bindings as sodium
from nacl._sodium import ffi, lib  # type: ignore[import-not-found]
from nacl.exceptions import CryptoError, UnavailableError

from connectonion.core.errors import ProtocolError
from connectonion.protocol.frames import Binary, Message, error_text, parse, to_text

TO_HOST, TO_CLIENT = b"c2h", b"h2c"
# libsodium's two functions, and the bytes in a nonce and in a tag
_AEGIS = lib.crypto_aead_aegis256_encrypt, lib.crypto_aead_aegis256_decrypt, 32, 32
_XCHACHA = lib.crypto_aead_xchacha20poly1305_ietf_encrypt, lib.crypto_aead_xchacha20poly1305_ietf_decrypt, 24, 16
_KEY_BYTES = 32
_NULL, _pointer = ffi.NULL, ffi.from_buffer
_ALTERED = "sealed frame rejected: it was altered, replayed or reordered on the way"


class Cipher(Protocol):
    """Encrypts one end's frames, and decrypts the other's. Either may use up a bytearray that it is given."""

    def encrypt(self, plain: Binary) -> Message: ...

    def decrypt(self, message: Message) -> Binary | None:
        """The frame inside, or None for a relay's clear PING. After a ProtocolError the connection must end."""


class NoCipher:
    """Clear text: the handshake itself, and all that a peer too old to seal says."""

    def encrypt(self, plain: Binary) -> Message:
        return plain.decode()

    def decrypt(self, message: Message) -> Binary | None:
        return message.encode() if isinstance(message, str) else message


class _Counted:
    """A key and its two counters. Nonces rise by exactly one, so a frame that was dropped is noticed."""

    def __init__(self, key: bytes, *, is_host: bool) -> None:
        self._key = key
        self._outward, self._inward = (TO_CLIENT, TO_HOST) if is_host else (TO_HOST, TO_CLIENT)
        self._sent = self._received = 0

    def _next_outward(self, size: int) -> bytes:
        self._sent += 1
        return self._outward + self._sent.to_bytes(size - 3)

    def _next_inward(self, size: int) -> bytes:
        self._received += 1
        return self._inward + self._received.to_bytes(size - 3)


class BoxCipher(_Counted):
    """Upstream's cipher: NaCl's Box, as base64 in a SEALED frame."""

    def encrypt(self, plain: Binary) -> Message:
        sealed = sodium.crypto_box_afternm(bytes(plain), self._next_outward(24), self._key)
        return to_text({"type": "SEALED", "n": self._sent, "c": binascii.b2a_base64(sealed, newline=False).decode()})

    def decrypt(self, message: Message) -> bytes | None:
        frame = parse(message)
        if frame["type"] != "SEALED":
            return _clear_frame(message)
        nonce = self._next_inward(24)
        try:
            if frame["n"] == self._received:
                return sodium.crypto_box_open_afternm(binascii.a2b_base64(frame["c"]), nonce, self._key)
        except (CryptoError, KeyError, TypeError, ValueError):
            pass
        raise ProtocolError(_ALTERED)


class BinaryCipher(_Counted):
    """AEGIS-256 in binary messages, or XChaCha20-Poly1305 for an end without AES instructions.

    It calls libsodium without PyNaCl's wrappers, which take ten times as long as a small frame's encryption, and copy
    a large one once more. So the sizes that they would check are fixed here. It works in place, as libsodium allows.
    """

    def __init__(self, key: bytes, *, is_host: bool, xchacha: bool) -> None:
        super().__init__(key, is_host=is_host)
        if len(key) != _KEY_BYTES:
            raise ValueError(f"a key has {_KEY_BYTES} bytes")
        self._encrypt, self._decrypt, self._nonce_bytes, self._tag_bytes = _XCHACHA if xchacha else _AEGIS

    def encrypt(self, plain: Binary) -> Message:
        data, size = plain if isinstance(plain, bytearray) else bytearray(plain), len(plain)
        data += bytes(self._tag_bytes)
        start, nonce = _pointer(data), self._next_outward(self._nonce_bytes)
        if self._encrypt(start, _NULL, start, size, _NULL, 0, _NULL, nonce, self._key):
            raise ProtocolError("a frame could not be sealed")
        return data

    def decrypt(self, message: Message) -> Binary | None:
        if isinstance(message, str):
            return _clear_frame(message)
        if (size := len(message)) < self._tag_bytes:
            raise ProtocolError(_ALTERED)
        data, nonce = (
            message if isinstance(message, bytearray) else bytearray(message),
            self._next_inward(self._nonce_bytes),
        )
        with _pointer(data) as start:
            if self._decrypt(start, _NULL, _NULL, start, size, _NULL, 0, nonce, self._key):
                raise ProtocolError(_ALTERED)
        del data[-self._tag_bytes :]
        return data


@cache
def has_aes_instructions() -> bool:
    """Without them, AEGIS is slow and not constant-time. libsodium offers AES-GCM only where they exist."""
    try:
        sodium.crypto_aead_aes256gcm_encrypt(b"", None, bytes(12), bytes(32))
    except UnavailableError:
        return False
    return True


def _clear_frame(message: Message) -> bytes | None:
    """Pass over a relay's PING. Any other clear frame on a sealed connection ends it."""
    frame = parse(message)
    if frame["type"] == "PING":
        return None
    if frame["type"] == "ERROR":  # from a relay, so not to be trusted further than ending the connection
        raise ProtocolError(error_text(frame)[:500])
    raise ProtocolError("sealed frame rejected: a frame came without the seal")
