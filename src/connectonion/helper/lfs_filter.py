"""Stand in for Git LFS where git may write nothing, so that an unchanged large file does not show as modified.

git compares a large file with its commit by turning it into a pointer: its checksum and size. The real filter also
stores a copy in `.git`, and fails if it cannot. This one only works out the pointer. It speaks git's protocol for a
long-running filter (gitattributes(5)), in which each packet starts with its length in four hex digits.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial

_VERSION = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER_BYTES = 1024  # a pointer is shorter than this
_PACKET_BYTES = 65516


def main(*, may_run_lfs: bool = False) -> None:
    """With `may_run_lfs`, the real program takes over in a repository that is writable, and reads stored files."""
    program = shutil.which("git-lfs") if may_run_lfs else None
    if program and _repository_is_writable():
        os.execv(program, [program, "filter-process"])
    list(_packets())
    _send([b"git-filter-server\n", b"version=2\n"])
    list(_packets())
    _send([b"capability=clean\n", *([b"capability=smudge\n"] if program else [])])
    while request := list(_packets()):
        if program and b"command=smudge\n" in request:
            _smudge(program, b"".join(_packets()))
        else:
            _reply(_cleaned(_packets()))
            _send([])


def _repository_is_writable() -> bool:
    asked = subprocess.run(["git", "rev-parse", "--git-common-dir"], stdin=subprocess.DEVNULL, capture_output=True)
    return os.access(asked.stdout.removesuffix(b"\n"), os.W_OK)


def _cleaned(pieces: Iterable[bytes]) -> list[bytes]:
    """The pointer to a file. An empty file, and one that is a pointer already, stay as they are."""
    checksum, size, start = hashlib.sha256(), 0, b""
    for piece in pieces:
        checksum.update(piece)
        size, start = size + len(piece), start + piece[: _POINTER_BYTES - len(start)]
    if not size or _is_pointer(start):
        return [start] if size else []
    return [b"%boid sha256:%b\nsize %d\n" % (_VERSION, checksum.hexdigest().encode(), size)]


def _is_pointer(data: bytes) -> bool:
    return len(data) < _POINTER_BYTES and data.startswith(_VERSION)


def _smudge(program: str, data: bytes) -> None:
    """Reply with the file that a pointer stands for, as `git archive` needs."""
    if not _is_pointer(data):
        _reply(data[start : start + _PACKET_BYTES] for start in range(0, len(data), _PACKET_BYTES))
        _send([])
        return
    with subprocess.Popen([program, "smudge"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lfs:
        assert lfs.stdin and lfs.stdout
        with lfs.stdin:
            lfs.stdin.write(data)
        _reply(iter(partial(lfs.stdout.read, _PACKET_BYTES), b""))
    _send([b"status=error\n"] if lfs.returncode else [])


def _reply(contents: Iterable[bytes]) -> None:
    """Send a file. One more list must follow, which is empty unless the status has changed."""
    _send([b"status=success\n"])
    _send(contents)


def _packets() -> Iterator[bytes]:
    """The packets of git's next list, which ends at a length of 0."""
    while size := int(sys.stdin.buffer.read(4) or b"0", 16):
        yield sys.stdin.buffer.read(size - 4)


def _send(packets: Iterable[bytes]) -> None:
    for packet in packets:
        sys.stdout.buffer.write(b"%04x%b" % (len(packet) + 4, packet))
    sys.stdout.buffer.write(b"0000")
    sys.stdout.buffer.flush()
