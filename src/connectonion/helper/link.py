"""How the host starts a helper process, and the helper's end of the socket between them.

A request is a marshalled tuple behind a four-byte length: a verb, an id and the verb's fields. A reply is a fixed
header and some bytes, so that the host unmarshals nothing that comes from beside a caller's commands. Either may carry
descriptors.
"""

import _socket
import marshal
import os
import struct

TYPE_CHECKING = False  # importing `typing` would cost each helper a megabyte
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

# The request's id, a code, a pid or an errno, how many descriptors and bytes follow, and the inodes of the two pipes
# that a spawner has ready for a `run`, or zeros.
REPLY = struct.Struct("qiiIIQQ")
FAILED, LOST, STARTED = -1, -2, -3  # the codes that are not a result; a result follows STARTED

_CLOSE_ON_EXEC = getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
_FD_SPACE = _socket.CMSG_SPACE(3 * 4)


def environment() -> dict[str, str]:
    """A helper's variables: none but the one that some builds of Python need to start."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


def send(sock: _socket.socket, data: bytes, fds: "Sequence[int]") -> int:
    control = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    return sock.sendmsg([data], control)


def receive(sock: _socket.socket, size: int) -> tuple[bytes, list[int]]:
    data, control, _, _ = sock.recvmsg(size, _FD_SPACE, _CLOSE_ON_EXEC)
    if not control:
        return data, []
    fds = [fd for _, _, packed in control for (fd,) in struct.iter_unpack("i", packed)]
    for fd in () if _CLOSE_ON_EXEC else fds:
        os.set_inheritable(fd, False)
    return data, fds


def close_all(fds: "Iterable[int]") -> None:
    for fd in fds:
        os.close(fd)


def join_output(stdout: bytes, stderr: bytes) -> bytes:
    """A command's two streams, as the body of one reply."""
    return len(stdout).to_bytes(4) + stdout + stderr


def split_output(body: bytes) -> tuple[bytes, bytes]:
    end = 4 + int.from_bytes(body[:4])
    return body[4:end], body[end:]


class HostSocket:
    """The socket to the host, which is a helper's stdin. Raises EOFError or ConnectionError once the host is gone."""

    def __init__(self) -> None:
        self._sock = _socket.socket(fileno=0)
        self._sock.setblocking(True)
        self.offer = 0, 0  # the next reply tells the host of these pipes

    def request(self) -> tuple["Any", list[int]]:
        head, fds = receive(self._sock, 4)
        size = int.from_bytes(head + self._read(4 - len(head)))
        return marshal.loads(self._read(size)), fds

    def reply(
        self, request_id: int, code: int = 0, number: int = 0, text: str | bytes = b"", fds: "Sequence[int]" = ()
    ) -> None:
        body, offer, self.offer = os.fsencode(text), self.offer, (0, 0)
        data = REPLY.pack(request_id, code, number, len(fds), len(body), *offer) + body
        if (sent := send(self._sock, data, fds)) < len(data):
            self._sock.sendall(data[sent:])

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece = self._sock.recv(size - len(data))
            if not piece:
                raise EOFError
            data += piece
        return data
