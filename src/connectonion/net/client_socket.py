"""A client's WebSocket. Sending never blocks, so a stalled peer cannot hold a caller past its timeout."""

import select
import socket
import time
from collections import deque
from contextlib import suppress

from connectonion.core.url import Url
from connectonion.net.dial import OpenTcp, open_socket, open_tcp
from connectonion.protocol import websocket
from connectonion.protocol.frames import GATHERED_BYTES, Message

_READ_BYTES = 32 << 10  # more than a TLS record, since `poll` would not report the unread rest of one
_MAX_HEAD = 32 << 10


class ClientSocket:
    """An open WebSocket that its owner polls. Not thread-safe: the owner serialises `queue`, `flush` and `read`."""

    def __init__(self, url: Url, timeout: float, dial: OpenTcp = open_tcp) -> None:
        self._decoder = websocket.Decoder()
        self._unsent: deque[memoryview] = deque()
        self._not_ready: tuple[type[OSError], ...] = (BlockingIOError,)
        if url.tls:
            import ssl

            self._not_ready += (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        self._sock = open_socket(url, timeout, dial)
        try:
            upgrade = websocket.Upgrade(url.host_header, url.path or "/")
            self._sock.sendall(upgrade.request)
            accept = upgrade.expected_accept()
            head, rest = _read_head(self._sock)
            self.is_ours = upgrade.check(head, accept)
        except BaseException:
            self._sock.close()
            raise
        self._decoder.feed(rest)
        self._sock.setblocking(False)
        self.fileno = self._sock.fileno

    @property
    def backlogged(self) -> bool:
        return bool(self._unsent or self._decoder.pings)

    def queue(self, message: Message) -> None:
        for data in websocket.encode_message(message):
            is_gathered = self._unsent and len(self._unsent[-1]) + len(data) <= GATHERED_BYTES
            self._unsent.append(memoryview(b"".join((self._unsent.pop(), data)) if is_gathered else data))

    def flush(self) -> None:
        while self._decoder.pings:
            self._unsent.append(memoryview(websocket.encode(websocket.PONG, self._decoder.pings.pop())))
        try:
            while self._unsent:
                data = self._unsent[0]
                sent = self._sock.send(data)
                if sent < len(data):
                    self._unsent[0] = data[sent:]
                else:
                    self._unsent.popleft()
        except self._not_ready:
            pass

    def read(self) -> None:
        """Take in what has arrived, for `next_message`."""
        decoder = self._decoder
        try:
            while decoder.gap and (size := self._sock.recv_into(decoder.gap)):
                decoder.fill(size)
            data = self._sock.recv(_READ_BYTES)
        except self._not_ready:
            return
        if data:
            decoder.feed(data)
        elif not decoder.has_filled:  # a message that has just become whole is taken first. The next read then raises.
            raise ConnectionError("the other end closed the connection")

    def next_message(self) -> Message | None:
        message = self._decoder.next_message()
        if self._decoder.closed is not None:
            raise ConnectionError(self._decoder.closed or "the other end closed the connection")
        return message

    def receive(self, timeout: float) -> Message:
        """Wait for one message, as a handshake does."""
        deadline = time.monotonic() + timeout
        poller = select.poll()
        while (message := self.next_message()) is None:
            self.flush()
            poller.register(self, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            remaining = deadline - time.monotonic()
            if remaining <= 0 or not poller.poll(remaining * 1000):
                raise TimeoutError
            self.read()
        return message

    def stop_reading(self) -> None:
        """Give readers the end of the stream. TLS is left as it is, so that `close` can still say goodbye."""
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RD)

    def close(self, *, goodbye: bool = True) -> None:
        if goodbye and not self._unsent:
            with suppress(OSError):
                self._sock.send(websocket.encode(websocket.CLOSE, (1000).to_bytes(2)))
        self._sock.close()


def _read_head(sock: socket.socket) -> tuple[bytes, bytes]:
    """An HTTP response's head, and whatever came behind it."""
    received = b""
    while b"\r\n\r\n" not in received:
        data = sock.recv(4096)
        if not data or len(received) > _MAX_HEAD:
            raise ConnectionError("it did not answer in HTTP")
        received += data
    head, _, rest = received.partition(b"\r\n\r\n")
    return head, rest
