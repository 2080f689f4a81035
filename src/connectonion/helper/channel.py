"""The host's end of the socket to a helper process: send it requests, and await its replies."""

import asyncio
import itertools
import marshal
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from connectonion.helper import link
from connectonion.helper.link import LOST, REPLY, STARTED, close_all


class SpawnerReply(NamedTuple):
    """A helper's answer to one request."""

    code: int  # a result such as an exit code, or FAILED or LOST
    number: int = 0  # a command's pid, or the errno of FAILED
    body: bytes = b""
    fds: Sequence[int] = ()  # whoever asked closes them

    @property
    def text(self) -> str:
        return os.fsdecode(self.body)


OnStarted = Callable[[Sequence[int]], None]


class HelperChannel:
    """The socket to one spawner or keeper. `far_end` is for that process to inherit."""

    def __init__(self, *, has_own_pids: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self._sock, self.far_end = socket.socketpair()
        self._sock.setblocking(False)
        self._request_ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[SpawnerReply]] = {}
        self._on_started: dict[int, OnStarted] = {}
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._received = b""
        self._received_fds: deque[int] = deque()
        self._retired = False
        self.has_own_pids = has_own_pids  # it lives in a PID namespace, so its pids mean nothing to the host
        self.running: dict[int, int] = {}  # the pids of its commands, by request id
        self.offer: Sequence[int] = ()  # the inodes of the pipes that it has ready for one `run`
        self.users = 0
        self.closed = False
        self.why_closed = "the host lost the process that starts its commands"
        self.on_hold: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None
        self._loop.add_reader(self._sock.fileno(), self._read)

    def ask(
        self, verb: str, *fields: Any, fds: Sequence[int] = (), on_started: OnStarted | None = None
    ) -> tuple[int, asyncio.Future[SpawnerReply]]:
        """The request's id and its reply. The caller may close `fds` at once.

        `on_started` is called if a command is still running a few milliseconds after it started. After a
        `run` it is given the reading ends of the command's pipes, which it must close.
        """
        request_id, reply = next(self._request_ids), self._loop.create_future()
        if self.closed:
            reply.set_result(SpawnerReply(LOST))
            return request_id, reply
        self._waiting[request_id] = reply
        if on_started:
            self._on_started[request_id] = on_started
        body = marshal.dumps((verb, request_id, *fields))
        data = len(body).to_bytes(4) + body
        sent = 0 if self._unsent else self._send(data, fds)
        if sent < len(data) and not self.closed:
            self._unsent.append((data[sent:], [] if sent else [os.dup(fd) for fd in fds]))
            self._loop.add_writer(self._sock.fileno(), self._flush)
        return request_id, reply

    def take_replies(self) -> None:
        """Read the replies that have arrived. Call it before `close`, which would lose them."""
        if not self.closed:
            self._read()

    def hold(self) -> None:
        self.users += 1
        self.on_hold()

    def release(self) -> None:
        self.users -= 1
        if self._retired and not self.users:
            self.close()

    def retire(self) -> None:
        """Close once the calls that use it have ended."""
        self._retired = True
        if not self.users:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self.far_end.close()
        close_all(self._received_fds)
        while self._unsent:
            close_all(self._unsent.pop()[1])
        while self._waiting:
            self._resolve(next(iter(self._waiting)), SpawnerReply(LOST))
        self.on_close()

    def _send(self, data: bytes, fds: Sequence[int]) -> int:
        try:
            return link.send(self._sock, data, fds)
        except ConnectionError:
            self.close()
        except OSError:
            pass  # the socket is full of bytes or descriptors, and clears as the helper reads
        return 0

    def _flush(self) -> None:
        while self._unsent:
            data, fds = self._unsent[0]
            sent = self._send(data, fds)
            if not sent:
                return
            self._unsent.popleft()
            close_all(fds)
            if sent < len(data):
                self._unsent.appendleft((data[sent:], []))
        self._loop.remove_writer(self._sock.fileno())

    def _read(self) -> None:
        try:
            data, fds = link.receive(self._sock, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        if not data:
            self.close()
            return
        self._received += data
        self._received_fds += fds
        while len(self._received) >= REPLY.size:
            request_id, code, number, fd_count, size, *offer = REPLY.unpack_from(self._received)
            if len(self._received) < (end := REPLY.size + size):
                return
            body, self._received, fds = self._received[REPLY.size : end], self._received[end:], []
            while self._received_fds and len(fds) < fd_count:
                fds.append(self._received_fds.popleft())
            if offer[0]:
                self.offer = offer
            if code == STARTED:
                self.running[request_id] = number
                on_started = self._on_started.pop(request_id, None)
                (on_started if on_started and not self._waiting[request_id].done() else close_all)(fds)
            else:
                self.running.pop(request_id, None)
                self._resolve(request_id, SpawnerReply(code, number, body, fds))

    def _resolve(self, request_id: int, reply: SpawnerReply) -> None:
        waiting = self._waiting.pop(request_id)
        self._on_started.pop(request_id, None)
        if waiting.done():
            close_all(reply.fds)
        else:
            waiting.set_result(reply)
