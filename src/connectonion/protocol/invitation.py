"""The token that `co trust invite` prints and `co join` reads: who the host is, how to reach it, and the code."""

import base64
import json
import re
import zlib
from typing import NamedTuple

from connectonion.core.errors import UsageError
from connectonion.core.url import checked_url

_PREFIX = "co1_"
_LONGEST = 16 << 10
_KEY_BYTES = 32
_CHECK_BYTES = 4


class Invitation(NamedTuple):
    """What an invite token holds: the host, the ways to it, and the code that lets a caller in."""

    address: str
    code: str
    urls: tuple[str, ...] = ()
    relay: str | None = None
    name: str | None = None  # what the host calls itself

    def encode(self) -> str:
        """One word that needs no quoting. Its checksum catches a bad paste; it is no signature."""
        fields = json.dumps([self.code, self.urls, self.relay, self.name], separators=(",", ":"))
        body = bytes.fromhex(self.address[2:]) + fields.encode()
        packed = base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(_CHECK_BYTES))
        return _PREFIX + packed.decode().rstrip("=")


def decode(token: str) -> Invitation:
    """The invitation in a token, which mail or a terminal may have wrapped. Errors never repeat the token."""
    token = "".join(token.split())
    if not re.match(r"co\d+_", token):
        raise UsageError(f"that is not an invite token. One starts with {_PREFIX} and comes from: co trust invite")
    if not token.startswith(_PREFIX):
        raise UsageError("that invite token is from a newer release. Upgrade connectonion-exec.")
    invitation = _unpack(token.removeprefix(_PREFIX)) if len(token) <= _LONGEST else None
    if invitation is None or invitation.encode() != token:  # which also proves the checksum
        raise UsageError("that invite token is cut short or altered. Copy the whole of it again.")
    return invitation


def _unpack(packed: str) -> Invitation | None:
    try:
        body = base64.urlsafe_b64decode(packed + "==")[:-_CHECK_BYTES]
        fields = json.loads(body[_KEY_BYTES:])
    except (ValueError, RecursionError):
        return None
    match fields:
        case [str(code), list(urls), str() | None as relay, str() | None as name]:
            if code and all(map(_is_url, urls)) and (relay is None or _is_url(relay)):
                return Invitation("0x" + body[:_KEY_BYTES].hex(), code, tuple(urls), relay, name)
    return None


def _is_url(value: object) -> bool:
    try:
        return isinstance(value, str) and checked_url(value) == value
    except UsageError:
        return False
