"""The server's half of a SOCKS 4, 4a or 5 handshake, without I/O. It takes CONNECT alone, and no login."""

from collections.abc import Generator
from ipaddress import ip_address
from typing import NamedTuple

from connectonion.core.errors import ProtocolError

# SOCKS5's replies. SOCKS4 has only yes and no.
CONNECTED, FAILED, NOT_PERMITTED, REFUSED, _NO_SUCH_COMMAND, _NO_SUCH_ADDRESS_TYPE = 0, 1, 2, 5, 7, 8
_CONNECT = 1
_LONGEST_TEXT = 255

# A handshake yields a number to be sent exactly that many of the client's bytes, or bytes to have them written.
Handshake = Generator[int | bytes, bytes, "SocksRequest"]


class SocksRequest(NamedTuple):
    """Where a client asks to be connected."""

    version: int
    host: str
    port: int

    def reply(self, code: int) -> bytes:
        return _reply(self.version, code)


def handshake() -> Handshake:
    """Read a client's request, and no byte past it. Raises ProtocolError."""
    version, second = yield 2
    if version == 4:
        return (yield from _version_4(command=second))
    if version != 5:
        raise ProtocolError("not SOCKS")
    if not second or 0 not in (yield second):
        yield b"\5\xff"
        raise ProtocolError("it insists on a login")
    yield b"\5\0"
    version, command, _, kind = yield 4
    if version != 5 or kind not in (1, 3, 4):
        yield _reply(5, _NO_SUCH_ADDRESS_TYPE)
        raise ProtocolError("no such type of address")
    size = (yield 1)[0] if kind == 3 else 4 if kind == 1 else 16
    target = yield size + 2
    if command != _CONNECT:
        yield _reply(5, _NO_SUCH_COMMAND)
        raise ProtocolError("not a request to connect")
    host = target[:size].decode("latin-1") if kind == 3 else str(ip_address(target[:size]))
    return SocksRequest(5, host, int.from_bytes(target[size:]))


def _version_4(command: int) -> Handshake:
    target = yield 6
    yield from _text()  # the user's name
    has_name = target[2:5] == bytes(3) and target[5] != 0
    host = (yield from _text()) if has_name else str(ip_address(target[2:]))
    if command != _CONNECT:
        yield _reply(4, FAILED)
        raise ProtocolError("not a request to connect")
    return SocksRequest(4, host, int.from_bytes(target[:2]))


def _text() -> Generator[int | bytes, bytes, str]:
    """Text that ends with a NUL."""
    text = b""
    while (byte := (yield 1)) != b"\0":
        text += byte
        if len(text) > _LONGEST_TEXT:
            raise ProtocolError("a name is too long")
    return text.decode("latin-1")


def _reply(version: int, code: int) -> bytes:
    return bytes((5, code, 0, 1, *bytes(6)) if version == 5 else (0, 91 if code else 90, *bytes(6)))
