"""Streams at the caller's end of a copy: `/dev/stdin`, `/dev/stdout`, a shell's `<(...)`, a named pipe."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from connectonion.core.errors import UserError
from connectonion.core.text import printable
from connectonion.protocol.files import BLOCK_BYTES

_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_STANDARD |= {f"/{folder}/fd/{fd}": fd for folder in ("dev", "proc/self") for fd in range(3)}
_LONGEST_CHAIN = 40  # of links that lead to one another, as in Linux
_NUMBERED = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")


def is_source(path: str) -> bool:
    """Whether a source is read as a stream. Other devices are not, since `/dev/zero` would fill the host's disk."""
    return _descriptor(path) is not None or path == os.devnull or stat.S_ISFIFO(_mode(path))


def is_target(path: str) -> bool:
    return is_source(path) or stat.S_ISCHR(_mode(path))


def blocks(path: str, readers: int) -> Iterable[bytes]:
    """A source's bytes. A stream can be read only once, so for several readers it is first saved. Raises UserError."""
    if readers == 1:
        return _read(path)
    try:
        return _Saved(_read(path))
    except OSError as error:
        raise UserError(f"cannot keep `{printable(path)}` for several hosts: {error.strerror}") from None


def open_target(path: str) -> BinaryIO:
    return open(_open(path, os.O_WRONLY), "wb")


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A target, open for writing. Raises UserError."""
    try:
        with open_target(path) as output:
            yield output
    except OSError as error:
        raise UserError(f"cannot write `{printable(path)}`: {error.strerror}") from None


class _Saved:
    """Bytes in a temporary file, which several threads may each read from the start."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        import tempfile  # here, since most copies never need it

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.writelines(blocks)
        self._file.flush()

    def __iter__(self) -> Iterator[bytes]:
        offset = 0
        while block := os.pread(self._file.fileno(), BLOCK_BYTES, offset):
            offset += len(block)
            yield block

    def __del__(self) -> None:
        self._file.close()


def _read(path: str) -> Iterator[bytes]:
    fd = _open(path, os.O_RDONLY)
    try:
        yield from iter(partial(os.read, fd, BLOCK_BYTES), b"")
    finally:
        os.close(fd)


def _open(path: str, flags: int) -> int:
    """One of this process's descriptors is used as it is. Opening it anew would lose its offset, and a shell's `>>`."""
    own = _descriptor(path)
    return os.open(path, flags | os.O_NOCTTY) if own is None else os.dup(own)


def _descriptor(path: str) -> int | None:
    """The descriptor that a path names. A link to a standard stream counts too, as a container's log often is."""
    if numbered := _NUMBERED.fullmatch(path):
        return int(numbered[1])
    with suppress(OSError, ValueError):  # it is no link
        for _ in range(_LONGEST_CHAIN):
            if path in _STANDARD:
                return _STANDARD[path]
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return None


def _mode(path: str) -> int:
    with suppress(OSError, ValueError):
        return os.stat(path).st_mode
    return 0
