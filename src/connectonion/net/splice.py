"""Join a socket to a channel, both ways, with no thread or task. Both ends of a forwarded connection use it."""

import socket
import struct
from abc import ABC, abstractmethod
from contextlib import suppress

SMALL_READ = 64 << 10  # a larger buffer is asked for only while reads fill this one, since it costs more to allocate
_BULK_READ = 512 << 10  # as a chunk on the wire
_RESET_ON_CLOSE, _END_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


class Splice(ABC):
    """The socket's side of one connection. A subclass is the channel's side, and calls `read` and `write`.

    Neither side is read faster than the other takes it, so a stalled connection holds at most a window of data.
    """

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            with suppress(OSError):  # its peer has reset it already, which the first read will show
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)  # even if this process is killed
        self.sock = sock
        self.has_read_all = self.has_written_all = False
        self.error: OSError | None = None
        self.unsent: bytes | memoryview = b""  # `write` should be called again once the socket has room
        self._read_bytes = SMALL_READ

    @abstractmethod
    def _send(self, data: bytes) -> None:
        """Pass on what the socket gave, or with no bytes, the end of its stream."""

    @abstractmethod
    def _next_piece(self) -> bytes | None:
        """What to write next: empty at the end of the stream, and None if it has not come yet."""

    @property
    def is_done(self) -> bool:
        return self.has_read_all and self.has_written_all

    def read(self, room: int = _BULK_READ) -> None:
        """Pass on up to `room` bytes from the socket. A reset is never passed on as the end of the stream."""
        try:
            data = self.sock.recv(min(room, self._read_bytes))
        except BlockingIOError:
            return
        except OSError as error:
            self.error, self.has_read_all, self.has_written_all, self.unsent = error, True, True, b""
            return
        self._read_bytes = _BULK_READ if len(data) >= SMALL_READ else SMALL_READ
        self.has_read_all = not data
        if data or not isinstance(self.error, ConnectionResetError):  # a write has taken the reset, so reads just end
            self._send(data)

    def write(self) -> None:
        """Write what has come, as far as the socket takes it. If that fails, what its peer had sent is still read."""
        try:
            while not self.has_written_all and (data := self.unsent or self._next_piece()) is not None:
                if not data:
                    self.has_written_all = True
                    self.sock.shutdown(socket.SHUT_WR)
                    return
                self.unsent = data
                if (sent := self.sock.send(data)) < len(data):
                    self.unsent = memoryview(data)[sent:]
                    return
                self.unsent = b""
        except BlockingIOError:
            pass
        except OSError as error:
            self.error, self.has_written_all, self.unsent = error, True, b""

    def close_socket(self) -> None:
        """If the stream to it was cut short, its peer gets a reset, so that it cannot take a part for the whole."""
        if self.has_written_all:
            with suppress(OSError):
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _END_ON_CLOSE)
        self.sock.close()


def reset(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    sock.close()
