"""SFTP version 3, as OpenSSH speaks it: the packets that a call of the kind `sftp` carries on its stdin and stdout.

AsyncSSH has a server too, but it is an extra of the caller's, and a host must serve a session without it.
"""

import os
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from connectonion.core.errors import ProtocolError

SFTP = "sftp"  # the kind of call, and its tool

LONGEST_PACKET = 256 << 10
LONGEST_DATA = LONGEST_PACKET - 1024

# What a request asks for, by its number. One of the number 200 names an extension instead.
INIT, _EXTENDED = 1, 200
_REQUESTS = "open close read write lstat fstat setstat fsetstat opendir readdir remove mkdir rmdir realpath stat rename"
_NAMES = dict(enumerate([*_REQUESTS.split(), "readlink", "symlink"], start=3))
_EXTENSIONS = {"posix-rename": "1", "hardlink": "1", "fsync": "1", "limits": "1", "statvfs": "2"}
_SUFFIX = "@openssh.com"

READ, WRITE, APPEND, CREATE, TRUNCATE, EXCLUSIVE = (1 << bit for bit in range(6))  # the flags of `open`
_SIZE, _OWNER, _MODE, _TIMES = 1, 2, 4, 8  # which attributes follow
_VERSION, _STATUS, _HANDLE, _DATA, _NAME, _ATTRIBUTES, _EXTENDED_REPLY = 2, 101, 102, 103, 104, 105, 201


class Status(IntEnum):
    OK = 0
    END = 1
    MISSING = 2
    DENIED = 3
    FAILED = 4
    MALFORMED = 5
    UNSUPPORTED = 8


class Attributes(NamedTuple):
    """What a client wants a file to have. None leaves that as it is."""

    size: int | None
    owner: tuple[int, int] | None
    mode: int | None
    times: tuple[int, int] | None  # read, and modified


class Reply(NamedTuple):
    kind: int
    body: bytes

    def packet(self, request_id: int) -> bytes:
        return struct.pack(">IBI", len(self.body) + 5, self.kind, request_id) + self.body


class Packet:
    """A request, whose fields are taken in order. Taking one that is not there raises ProtocolError."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 1
        self.kind = data[0]
        self.id = self.number()  # for INIT, the client's version

    def name(self) -> str | None:
        """What it asks for, or None if that is unknown."""
        if self.kind != _EXTENDED:
            return _NAMES.get(self.kind)
        name, _, rest = self.string().decode(errors="replace").partition(_SUFFIX)
        return name if name in _EXTENSIONS and not rest else None

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self._take(size), "big")

    def string(self) -> bytes:
        return self._take(self.number())

    def path(self) -> str:
        return os.fsdecode(self.string()) or "."

    def attributes(self) -> Attributes:
        """They are a request's last field, so what some clients add after them is left unread."""
        present = self.number()
        return Attributes(
            self.number(8) if present & _SIZE else None,
            (self.number(), self.number()) if present & _OWNER else None,
            self.number() if present & _MODE else None,
            (self.number(), self.number()) if present & _TIMES else None,
        )

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise ProtocolError("an SFTP request is cut short")
        return self._data[start : self._at]


class PacketReader:
    """Cuts a stream into packets."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Packet]:
        """Raises ProtocolError."""
        self._buffer += data
        while len(self._buffer) >= 4:
            size = int.from_bytes(self._buffer[:4], "big")
            if not 5 <= size <= LONGEST_PACKET:
                raise ProtocolError(f"this is not SFTP: a packet has from 5 to {LONGEST_PACKET} bytes, and not {size}")
            if len(self._buffer) < 4 + size:
                return
            packet = Packet(bytes(self._buffer[4 : 4 + size]))
            del self._buffer[: 4 + size]
            yield packet


def greeting() -> bytes:
    """The answer to INIT."""
    offers = (_string(f"{name}{_SUFFIX}".encode()) + _string(level.encode()) for name, level in _EXTENSIONS.items())
    return Reply(_VERSION, b"".join(offers)).packet(3)


def status(code: Status, message: str = "") -> Reply:
    return Reply(_STATUS, struct.pack(">I", code) + _string(message.encode(errors="replace")) + _string(b""))


def handle(name: bytes) -> Reply:
    return Reply(_HANDLE, _string(name))


def data(content: bytes) -> Reply:
    return Reply(_DATA, _string(content)) if content else status(Status.END)


def attributes(found: os.stat_result) -> Reply:
    times = (min(max(int(seconds), 0), 0xFFFFFFFF) for seconds in (found.st_atime, found.st_mtime))
    fields = found.st_size, found.st_uid, found.st_gid, found.st_mode, *times
    return Reply(_ATTRIBUTES, struct.pack(">IQ5I", _SIZE | _OWNER | _MODE | _TIMES, *fields))


def path(text: str) -> Reply:
    return Reply(_NAME, struct.pack(">I", 1) + 2 * _string(os.fsencode(text)) + bytes(4))


def listing(entries: Iterable[tuple[str, os.stat_result]]) -> Reply:
    rows = [
        _string(os.fsencode(name)) + _string(os.fsencode(_long_line(name, found))) + attributes(found).body
        for name, found in entries
    ]
    return Reply(_NAME, struct.pack(">I", len(rows)) + b"".join(rows)) if rows else status(Status.END)


def limits(handles: int) -> Reply:
    return Reply(_EXTENDED_REPLY, struct.pack(">4Q", LONGEST_PACKET, LONGEST_DATA, LONGEST_DATA, handles))


def disk(found: os.statvfs_result) -> Reply:
    return Reply(_EXTENDED_REPLY, struct.pack(">11Q", *found[:8], 0, found.f_flag & os.ST_RDONLY, found.f_namemax))


def _long_line(name: str, found: os.stat_result) -> str:
    """What a client shows for `ls -l`."""
    when = time.strftime("%b %e %H:%M", time.localtime(min(max(found.st_mtime, 0), 0xFFFFFFFF)))
    owner = f"{found.st_uid:<8} {found.st_gid:<8}"
    return f"{stat.filemode(found.st_mode)} {found.st_nlink:3} {owner} {found.st_size:8} {when} {name}"


def _string(content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + content
