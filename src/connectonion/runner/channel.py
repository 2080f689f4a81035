"""The host's end of a spawner: send it requests, and await its replies."""

import asyncio
import itertools
import marshal
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

_REPLY = struct.Struct("qii")
NOT_STARTED, SPAWNER_LOST = -1, -2


class Reply(NamedTuple):
    """A spawner's answer to one request."""

    code: int  # an exit code, NOT_STARTED or SPAWNER_LOST
    detail: int = 0  # the pid, or the errno of NOT_STARTED


class SpawnerChannel:
    """The socket to one spawner. `far_end` is for the spawner to inherit."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sock, self.far_end = socket.socketpair()
        self._sock.setblocking(False)
        self._request_ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._received = b""
        self._users = 0
        self._retired = False
        self.closed = False
        self._loop.add_reader(self._sock.fileno(), self._read)

    def ask(self, verb: str, *fields: object, fds: Sequence[int] = ()) -> tuple[int, asyncio.Future[Reply]]:
        """The request's id and its reply. The caller may close `fds` at once."""
        request_id, reply = next(self._request_ids), self._loop.create_future()
        if self.closed:
            reply.set_result(Reply(SPAWNER_LOST))
        else:
            self._waiting[request_id] = reply
            self.tell((verb, request_id, *fields), fds)
        return request_id, reply

    def tell(self, request: tuple[Any, ...], fds: Sequence[int]) -> None:
        body = marshal.dumps(request)
        data = len(body).to_bytes(4) + body
        sent = 0 if self._outbox else self._send(data, fds)
        if sent < len(data) and not self.closed:
            self._outbox.append((data[sent:], [] if sent else [os.dup(fd) for fd in fds]))
            self._loop.add_writer(self._sock.fileno(), self._flush)

    def hold(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if self._retired and not self._users:
            self.close()

    def retire(self) -> None:
        """Close once the calls that use it have ended."""
        self._retired = True
        if not self._users:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        while self._outbox:
            _close_all(self._outbox.pop()[1])
        while self._waiting:
            self._resolve(next(iter(self._waiting)), Reply(SPAWNER_LOST))

    def _send(self, data: bytes, fds: Sequence[int]) -> int:
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        try:
            return self._sock.sendmsg([data], control)
        except ConnectionError:
            self.close()
        except OSError:
            pass  # full, or too many descriptors on their way: it clears as the spawner reads
        return 0

    def _flush(self) -> None:
        while self._outbox:
            data, fds = self._outbox[0]
            sent = self._send(data, fds)
            if not sent:
                return
            self._outbox.popleft()
            _close_all(fds)
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))
        self._loop.remove_writer(self._sock.fileno())

    def _read(self) -> None:
        try:
            data = self._sock.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        data = self._received + data
        whole = len(data) - len(data) % _REPLY.size
        self._received = data[whole:]
        for request_id, code, detail in _REPLY.iter_unpack(data[:whole]):
            self._resolve(request_id, Reply(code, detail))

    def _resolve(self, request_id: int, reply: Reply) -> None:
        waiting = self._waiting.pop(request_id)
        if not waiting.done():
            waiting.set_result(reply)


def _close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
