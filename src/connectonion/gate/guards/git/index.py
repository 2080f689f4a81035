"""List the files in git's index (see gitformat-index), for what pathspecs cannot narrow."""

import os
import struct
from collections.abc import Iterator
from functools import lru_cache

from connectonion.gate.secrets.rules import entries

_MAX_BYTES = 4 << 20
_HEADER = struct.Struct(">4sII")
_STAT_BYTES = 40
_HAS_MORE_FLAGS = 0x40


def tracked_files(git_folder: str, id_bytes: int) -> tuple[tuple[str, str], ...] | None:
    """Each path with its object id. None if the index is too large, split or damaged."""
    try:
        with open(f"{git_folder}/index", "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES or any(entry.name.startswith("sharedindex.") for entry in entries(git_folder)):
            return None
        return _parse(data, id_bytes)
    except FileNotFoundError:
        return ()
    except (OSError, ValueError, IndexError, struct.error):
        return None


@lru_cache(maxsize=1)
def _parse(data: bytes, id_bytes: int) -> tuple[tuple[str, str], ...]:
    return tuple(_files(data, id_bytes))


def _files(data: bytes, id_bytes: int) -> Iterator[tuple[str, str]]:
    signature, version, count = _HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    position, path = _HEADER.size, b""
    for _ in range(count):
        flags = position + _STAT_BYTES + id_bytes
        start = flags + (4 if data[flags] & _HAS_MORE_FLAGS else 2)
        shared = b""
        if version == 4:  # a path is given as a change to the one before
            dropped, start = _varint(data, start)
            shared = path[: len(path) - dropped]
        end = data.index(0, start)
        path = shared + data[start:end]
        position = end + 1 if version == 4 else position + (end - position + 8) // 8 * 8
        yield os.fsdecode(path), data[flags - id_bytes : flags].hex()


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = data[position] & 0x7F
    while data[position] & 0x80:
        position += 1
        value = (value + 1) << 7 | data[position] & 0x7F
    return value, position + 1
