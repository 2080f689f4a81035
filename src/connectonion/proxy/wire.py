"""HTTP/1.1 over a blocking socket, on h11: read where a request wants to go, and copy what the proxy need not read."""

import fcntl
import os
import re
import socket
import ssl
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from connectonion.access.network import authority, canonical, is_address
from connectonion.core.errors import ConnectOnionError

Headers = list[tuple[bytes, bytes]]

_READ_BYTES = 1 << 16
_TLS_RECORD_BYTES, _MOST_RECORDS = 1 << 14, 16
_HEAD_BYTES = 1 << 17
_PIPE_BYTES = 1 << 20
_LINGER_SECONDS = 30
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_HOP_HEADERS = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"upgrade")
# Large pipes count against a quota that all of the user's programs share, so only a few transfers get one.
_large_pipes = threading.Semaphore(4)


class RefusedError(ConnectOnionError):
    """Why the proxy will not pass a request on. The client gets it with `status`."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


class Target(NamedTuple):
    """Where a client wants to go."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int) -> "Target":
        """Reads `host` or `host:port`. Raises ValueError."""
        url = urlsplit(f"//{text}")
        host = canonical(url.hostname or "")
        is_plain = (_NAME.fullmatch(host) and len(host) < 254) or (is_address(host) and "%" not in host)
        if url.netloc != text or not is_plain or url.port == 0:
            raise ValueError(text)
        return cls(host, url.port or default_port)

    def __str__(self) -> str:
        return authority(*self)


def read_target(request: h11.Request) -> tuple[Target, bytes]:
    """The target and the path of `CONNECT host:port` or `METHOD http://host/path`. Raises ValueError for all else."""
    text = request.target.decode("ascii")
    if request.method == b"CONNECT":
        return Target.parse(text, 443), b""
    url = urlsplit(text)
    if url.scheme != "http":
        raise ValueError(text)
    return Target.parse(url.netloc, 80), (url.path or "/").encode() + (f"?{url.query}".encode() if url.query else b"")


def without(headers: Iterable[tuple[bytes, bytes]], *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def values_of(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> list[bytes]:
    return [value for each, value in headers if each.lower() == name]


def onward_headers(message: h11.Request | h11.Response) -> Headers:
    """A message's headers, less those that are about one connection. It keeps one way to say where its body ends."""
    headers = without(message.headers.raw_items(), *_HOP_HEADERS)
    return without(headers, b"content-length") if values_of(headers, b"transfer-encoding") else headers


class Peer:
    """One HTTP connection. Its methods raise OSError or h11.ProtocolError."""

    def __init__(self, sock: socket.socket, *, is_client: bool) -> None:
        self.sock = sock
        self.state = h11.Connection(h11.SERVER if is_client else h11.CLIENT, _HEAD_BYTES)

    def next(self) -> object:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(self._read())
        return event

    def _read(self) -> bytes:
        """The next bytes. TLS gives one record at a time, which is slow, so after a full one take all that wait."""
        pieces = [self.sock.recv(_READ_BYTES)]
        if len(pieces[0]) == _TLS_RECORD_BYTES:
            timeout = self.sock.gettimeout()
            self.sock.setblocking(False)
            with suppress(BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                while pieces[-1] and len(pieces) < _MOST_RECORDS:
                    pieces.append(self.sock.recv(_TLS_RECORD_BYTES))
            self.sock.settimeout(timeout)
        return b"".join(pieces)

    def body(self) -> Iterator[bytes]:
        """The rest of the message whose head was read last. Trailers are dropped."""
        while isinstance(event := self.next(), h11.Data):
            yield bytes(event.data)

    def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            self.sock.sendall(data)

    def can_go_on(self) -> bool:
        """Whether another request may follow on this connection."""
        if self.state.our_state is h11.DONE and self.state.their_state is h11.DONE:
            self.state.start_next_cycle()
        return self.state.our_state is h11.IDLE

    def refuse(self, refusal: RefusedError) -> None:
        """Answer with the reason, unless a reply has begun. The connection then ends."""
        if self.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        body = f"co: {refusal}\n".encode(errors="replace")
        headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
        headers += [("Proxy-Authenticate", 'Basic realm="co"')] if refusal.status == 407 else []
        # Many clients show only the status line of a CONNECT that failed, so that has the reason too.
        phrase = re.sub(b"[^ -~]", b"?", HTTPStatus(refusal.status).phrase.encode() + b" (" + body[:-1][:400] + b")")
        self.send(h11.Response(status_code=refusal.status, headers=headers, reason=phrase))
        self.sock.sendall(body)
        # Closing with unread data would reset the connection, and a client that is still sending would miss the reason.
        self.sock.shutdown(socket.SHUT_WR)
        self.sock.settimeout(1)
        while self.sock.recv(_READ_BYTES):
            pass


def join(client: socket.socket, server: socket.socket) -> None:
    """Copy both ways until the server has finished."""

    def one_way(source: socket.socket, sink: socket.socket) -> None:
        try:
            copy(source, sink)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            hang_up()

    def hang_up() -> None:
        for sock in (client, server):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    client.setblocking(True)
    server.setblocking(True)
    upload = threading.Thread(target=one_way, args=(client, server), daemon=True)
    upload.start()
    one_way(server, client)
    upload.join(_LINGER_SECONDS)
    hang_up()
    upload.join()


def copy(source: socket.socket, sink: socket.socket, size: int = 1 << 62) -> None:
    """Copy between blocking sockets, up to `size` bytes or the source's end. The kernel takes over a large transfer."""
    end_of_small = size - _PIPE_BYTES
    while size > 0 and (data := source.recv(min(size, _READ_BYTES))):
        sink.sendall(data)
        size -= len(data)
        if size < end_of_small and _large_pipes.acquire(blocking=False):
            try:
                return _splice(source.fileno(), sink.fileno(), size)
            finally:
                _large_pipes.release()
    return None


def _splice(source: int, sink: int, size: int) -> None:
    out, into = os.pipe()
    try:
        with suppress(PermissionError):  # the quota is used up, and a small pipe works too
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while size > 0 and (waiting := os.splice(source, into, min(size, _PIPE_BYTES))):
            size -= waiting
            while waiting:
                waiting -= os.splice(out, sink, waiting)
    finally:
        os.close(out)
        os.close(into)
