"""The stream that carries files in a `copy/1` call, the same in both directions.

It is a series of records, each a type, a length and a body:

    stream = [TOTAL] entry* END
    entry  = FILE DATA* (DIGEST | END) | FOLDER (entry | LINK)* END

An entry has a name and never a path, so no stream can name a place outside the folder that it is unpacked in. Links
are made last, once the receiver has judged them. END in place of a digest withdraws a file that could not be read.

The digest is XXH3-128, as in rsync. It is there to catch faults: the connection's cipher is what stops tampering, and
SHA-256 at both ends would add half again to the processor time of a copy.
"""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from connectonion.core.errors import ProtocolError
from connectonion.core.text import printable
from connectonion.protocol.frames import CHUNK_BYTES

if TYPE_CHECKING:
    from xxhash import xxh3_128

COPY = "copy"  # the kind of call
DOWNLOAD, UPLOAD = "read", "write"  # its `tool`: the one that it is judged and logged as
DEEPEST = 200  # folders inside one another

_TOTAL, _FILE, _DATA, _DIGEST, _FOLDER, _LINK, _END = b"TFDSOLE"
_HEAD = struct.Struct(">BI")  # a record's type and length
_STATUS = struct.Struct(">HqI")  # an entry's mode, seconds and nanoseconds; its name follows
_LONGEST_BODY = 8192  # of any record but DATA

# The host's stderr has a line for each reason for which it left something out. Only this reason loses nothing.
LEFT_OUT, HOSTS_OWN = "left out", ".co, which holds a host's keys"
_LOSS = re.compile(rf"^{LEFT_OUT} \d+ (?!{re.escape(HOSTS_OWN)}: )".encode(), re.MULTILINE)

BLOCK_BYTES = CHUNK_BYTES - _HEAD.size  # so that a full DATA record is one chunk
END = _HEAD.pack(_END, 0)


class FileWithdrawn(ProtocolError):
    """The sender could not read the whole file. The stream goes on with the next entry."""


class FileEntry(NamedTuple):
    """A file or a folder. Only an outermost folder may have an empty name, which stands for its contents."""

    name: str
    is_folder: bool
    mode: int  # permissions alone: no set-user-ID bit or the like
    modified_ns: int

    def record(self) -> bytes:
        status = _STATUS.pack(self.mode & 0o777, *divmod(self.modified_ns, 10**9))
        return _record(_FOLDER if self.is_folder else _FILE, status + os.fsencode(self.name))


class LinkEntry(NamedTuple):
    """A symbolic link inside a folder."""

    name: str
    text: str

    def record(self) -> bytes:
        return _record(_LINK, os.fsencode(f"{self.name}\0{self.text}"))


def reports_a_loss(notes: bytes) -> bool:
    """Whether a copy's notes say that it left out anything but a `.co/`."""
    return _LOSS.search(notes) is not None


def is_name(name: str) -> bool:
    """Whether it can only mean something directly inside a folder."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def total_record(size: int) -> bytes:
    return _record(_TOTAL, size.to_bytes(8))


def content_records(blocks: Iterable[bytes], digest: "xxh3_128 | None" = None) -> Iterator[bytes]:
    """What follows a file's entry. An empty block is passed on, as a sign of life."""
    digest = digest or new_digest()
    for block in blocks:
        digest.update(block)
        yield block and _record(_DATA, block)
    yield _record(_DIGEST, digest.digest())


def in_chunks(records: Iterable[bytes]) -> Iterator[bytes]:
    """Join small records, so that many files share a chunk. An empty record is passed on, as a sign of life."""
    batch: list[bytes] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record)
        if size >= CHUNK_BYTES // 4:
            yield b"".join(batch)
            batch, size = [], 0
        elif not record:
            yield batch.pop()
    yield b"".join(batch)


class StreamReader:
    """Parses a stream that comes in pieces of any size, and holds one piece at a time. Raises ProtocolError."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.total: int | None = None  # the bytes in all its files, if the sender has said
        self._pieces = iter(pieces)
        self._unread = memoryview(b"")
        self._depth = 0
        self._is_before_content = False

    def next_entry(self) -> FileEntry | LinkEntry | None:
        """The next entry of the open folder, or None at its end. After a file, read all of its `content`."""
        kind, size = self._head()
        if (kind, size, self._depth, self.total) == (_TOTAL, 8, 0, None):
            self.total = int.from_bytes(self._take(size))
            kind, size = self._head()
        if (kind, size) == (_END, 0):
            self._depth -= 1
            return None
        if kind == _LINK and self._depth and size <= _LONGEST_BODY:
            name, _, text = os.fsdecode(self._take(size)).partition("\0")
            if not is_name(name) or not text or "\0" in text:
                raise _malformed(f"`{printable(name)}` is not a link")
            return LinkEntry(name, text)
        if kind not in (_FILE, _FOLDER) or not _STATUS.size <= size <= _LONGEST_BODY:
            raise _malformed("a record is out of place")
        body = self._take(size)
        mode, seconds, nanoseconds = _STATUS.unpack_from(body)
        name = os.fsdecode(body[_STATUS.size :])
        if not is_name(name) and (name or kind == _FILE or self._depth):
            raise _malformed(f"`{printable(name)}` is not a file's name")
        if nanoseconds >= 10**9:
            raise _malformed("a time is out of range")
        self._is_before_content = kind == _FILE
        if kind == _FOLDER:
            self._depth += 1
            if self._depth > DEEPEST:
                raise _malformed(f"it is over {DEEPEST} folders deep")
        return FileEntry(name, kind == _FOLDER, mode & 0o777, seconds * 10**9 + nanoseconds)

    def content(self) -> Iterator[memoryview]:
        """The bytes of the file that was just named. They are known to be right only once this has ended."""
        digest, self._is_before_content = new_digest(), False
        kind, size = self._head()
        while kind == _DATA:
            for part in self._parts(size):
                digest.update(part)
                yield part
            kind, size = self._head()
        if (kind, size) == (_END, 0):
            raise FileWithdrawn("the other end could not read the file")
        if (kind, size) != (_DIGEST, digest.digest_size):
            raise _malformed("a file has no digest")
        if self._take(size) != digest.digest():
            raise ProtocolError("a file does not match its digest, so it was not kept. Try again.")

    def skip(self, entry: FileEntry | LinkEntry) -> None:
        """Pass over the entry that was just named, with all that it holds. A file may have been read already."""
        if isinstance(entry, LinkEntry):
            return
        if entry.is_folder:
            for inner in iter(self.next_entry, None):
                self.skip(inner)
        elif self._is_before_content:
            with suppress(FileWithdrawn):
                for _ in self.content():
                    pass

    def _head(self) -> tuple[int, int]:
        return _HEAD.unpack(self._take(_HEAD.size))

    def _take(self, size: int) -> bytes:
        if size > len(self._unread):
            return b"".join(self._parts(size))
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken.tobytes()

    def _parts(self, size: int) -> Iterator[memoryview]:
        while size:
            while not self._unread:
                if (piece := next(self._pieces, None)) is None:
                    raise _malformed("it was cut short")
                self._unread = memoryview(piece)
            part, self._unread = self._unread[:size], self._unread[size:]
            size -= len(part)
            yield part


def new_digest() -> "xxh3_128":
    import xxhash  # here, so that a host which copies nothing never loads it

    return xxhash.xxh3_128()


def _record(kind: int, body: bytes) -> bytes:
    return _HEAD.pack(kind, len(body)) + body


def _malformed(why: str) -> ProtocolError:
    return ProtocolError(f"the other end's stream of files is malformed: {why}")
