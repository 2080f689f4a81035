"""The proxy's process: it takes its rules and its listeners from the host, and ends when the host's socket closes."""

import base64
import errno
import json
import os
import queue
import resource
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from connectonion.config.settings import Credential
from connectonion.helper.link import FAILED, HostSocket
from connectonion.proxy.destinations import Rules
from connectonion.proxy.far_end import inode_of_far_end
from connectonion.proxy.server import Proxy
from connectonion.proxy.wire import RefusedError, Target

_MAX_CONNECTIONS = 256  # any more wait for their turn
_LOGGED_SECONDS = 60  # the host keeps the longer memory of what is in the log
_REMEMBERED = 1024


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the credentials
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with suppress(EOFError, ConnectionError):
        _Process().serve()
    os._exit(0)


class _Process:
    """Answers the host, and puts the connections' questions to it.

    Only the host can make a request. So it keeps one `next` open, whose reply is a question, and it sends the answer
    with the `next` that follows.
    """

    def __init__(self) -> None:
        self._socket, self._proxy = HostSocket(), Proxy(self)
        self._replying, self._asking = threading.Lock(), threading.Lock()
        self._nexts: queue.SimpleQueue[tuple[int, str, list[int]]] = queue.SimpleQueue()
        self._open_next: int | None = None
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        self._logged: dict[tuple[Target, str | None], float] = {}

    def serve(self) -> None:
        while True:
            request, fds = self._socket.request()
            match request:
                case ("next", request_id, answer):
                    self._nexts.put((request_id, answer, fds))
                case ("rules", request_id, *settings):
                    try:
                        self._reply(request_id, self._take_rules(*settings))
                    except ImportError:
                        self._reply(request_id, None, FAILED)
                case ("listen", request_id, target):
                    arguments = (socket.socket(fileno=fds[0]), target and Target(*target))
                    threading.Thread(target=self._accept, args=arguments, daemon=True).start()
                    self._reply(request_id, None)

    def log_use(self, target: Target, credential: str | None) -> None:
        if time.monotonic() < self._logged.get((target, credential), 0):
            return
        if problem := self._ask("use", str(target), credential)[0]:
            raise RefusedError(problem, 503)
        if len(self._logged) >= _REMEMBERED:
            self._logged.clear()
        self._logged[target, credential] = time.monotonic() + _LOGGED_SECONDS

    def log_refusal(self, target: Target, reason: str, *, is_unlisted: bool) -> str:
        return self._ask("refusal", str(target), reason, is_unlisted)[0]

    def socket_inside(self) -> socket.socket:
        if not (fds := self._ask("socket")[1]):
            raise OSError(errno.ENETDOWN, "the sandbox has ended")
        return socket.socket(fileno=fds[0])

    def is_from_inside(self, client: socket.socket) -> bool:
        inode = inode_of_far_end(client)
        return bool(inode and self._ask("holds", inode)[0])

    def _take_rules(
        self, network: Any, credentials: Sequence[Any], login: str, tokens: Any, variables: Any, authority: str
    ) -> list[str] | None:
        """`authority` is the one that the sandbox trusts. If it needs a first, returns that and its trust stores."""
        proxy = self._proxy
        proxy.login, proxy.values.variables = login, tokens
        os.environ.update(variables)  # they came by the socket, since the host's own proxy may have a login
        if credentials and not proxy.authority:
            from connectonion.proxy.authority import Authority

            proxy.authority = Authority(authority)
        proxy.rules = Rules(network, tuple(Credential(*fields) for fields in credentials))
        if authority or not proxy.authority:
            return None
        stores = proxy.authority.trust_stores(proxy.verifier)
        return [proxy.authority.pem, *(base64.b64encode(store).decode() for store in stores)]

    def _accept(self, listener: socket.socket, target: Target | None) -> None:
        listener.setblocking(True)
        while True:
            try:
                client, _ = listener.accept()
                self._slots.acquire()
            except OSError:  # out of descriptors for now
                time.sleep(1)
                continue
            try:
                threading.Thread(target=self._serve_client, args=(client, target), daemon=True).start()
            except RuntimeError:  # out of threads for now
                client.close()
                self._slots.release()

    def _serve_client(self, client: socket.socket, target: Target | None) -> None:
        try:
            self._proxy.serve(client, target)
        finally:
            self._slots.release()

    def _ask(self, *question: object) -> tuple[str, list[int]]:
        with self._asking:
            self._reply(self._nexts.get()[0] if self._open_next is None else self._open_next, question)
            self._open_next, answer, fds = self._nexts.get()
            return answer, fds

    def _reply(self, request_id: int, value: object, code: int = 0) -> None:
        with self._replying:
            self._socket.reply(request_id, code, text=json.dumps(value))
