"""Listen on a port, and bound the connections that have not yet shown who they are."""

import asyncio
import errno
import os
import resource
import socket
from collections.abc import Callable, Hashable
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from connectonion.core.errors import UsageError, UserError
from connectonion.core.tuning import keep_chunks_on_the_heap, raise_descriptor_limit
from connectonion.core.url import Url

_MAX_IPV6 = 3  # privacy extensions leave a machine with many, and each lengthens an invite


def listen(bind: str | None, port: int | str) -> socket.socket:
    """A listening socket; on every interface, IPv6 included, if `bind` is None. It tunes the process for serving."""
    if isinstance(port, str) and port.strip().isdecimal():  # as it comes from os.environ
        port = int(port)
    if port not in range(65536):
        raise UsageError(f"{port!r} is not a port: choose one from 0 to 65535")
    if bind and bind.startswith("[") and bind.endswith("]") and ":" in bind:  # an IPv6 address, as a URL spells it
        bind = bind[1:-1]
    raise_descriptor_limit()
    keep_chunks_on_the_heap()
    dual = bind is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in (bind or "") else socket.AF_INET
    try:
        return socket.create_server((bind or "", port), family=family, backlog=4096, dualstack_ipv6=dual)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is already in use. Stop what holds it, or choose another: --port N") from None
        cause = str(error.strerror).partition(" (while")[0]
        raise UserError(f"cannot listen on {bind or 'port'}:{port}: {cause}. Check --bind and --port.") from None


class SocketAcceptor:
    """Accepts connections in batches. uvloop's own server accepts one per loop iteration, too few under load."""

    def __init__(self, listener: socket.socket, take: Callable[[socket.socket], None], batch: int = 256) -> None:
        self._listener, self._take, self._batch = listener, take, batch
        self._loop = asyncio.get_running_loop()
        self._spare: list[int] = []  # a descriptor kept back, to accept and close a connection when none is left
        self._reserve()
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self.accept)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self._release()

    def accept(self) -> None:
        for _ in range(self._batch):
            try:
                sock = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._turn_away()
                continue
            self._take(sock)

    def _turn_away(self) -> None:
        self._release()
        with suppress(OSError):
            self._listener.accept()[0].close()
        self._reserve()

    def _reserve(self) -> None:
        with suppress(OSError):
            self._spare.append(os.open(os.devnull, os.O_RDONLY))

    def _release(self) -> None:
        if self._spare:
            os.close(self._spare.pop())


class Acceptor(SocketAcceptor):
    """Gives each connection a protocol of its own."""

    def __init__(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], batch: int = 256, **tls: Any
    ) -> None:
        super().__init__(listener, self._start, batch)
        self._protocol, self._tls = protocol, tls
        self._opening: set[asyncio.Task[None]] = set()

    def _start(self, sock: socket.socket) -> None:
        task = self._loop.create_task(self._open(sock))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def _open(self, sock: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, sock, **self._tls)
        except OSError:  # it has left already, or failed at TLS
            sock.close()


class UnauthenticatedConnections:
    """Connections that have not authenticated. Each has a deadline, and a crowd pushes out the oldest."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[asyncio.TimerHandle, Callable[[str], object]]] = {}  # oldest first

    def enter(self, connection: Hashable, drop: Callable[[str], object], *, seconds: float, capacity: int) -> None:
        self.leave(connection)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors != resource.RLIM_INFINITY:
            capacity = min(capacity, descriptors // 2)  # the rest are for those who are known
        while self._waiting and len(self._waiting) >= capacity:
            self._drop(next(iter(self._waiting)), f"limit: over {capacity} unauthenticated_connections")
        late = f"limit: not authenticated within {seconds:g} s (handshake_seconds)"
        self._waiting[connection] = asyncio.get_running_loop().call_later(seconds, self._drop, connection, late), drop

    def leave(self, connection: Hashable) -> None:
        if waiting := self._waiting.pop(connection, None):
            waiting[0].cancel()

    def _drop(self, connection: Hashable, reason: str) -> None:
        _, drop = self._waiting[connection]
        self.leave(connection)
        drop(reason)


def urls_of(listener: socket.socket) -> list[str]:
    """The URLs at which a listening socket can be reached: those for other machines first, and loopback last."""
    ip, port = listener.getsockname()[:2]
    ips = [ip]
    if ip == "0.0.0.0":
        ips = [*_interface_addresses(4), "127.0.0.1"]
    elif ip == "::" and listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        ips = [*_interface_addresses(6)[:_MAX_IPV6], "::1"]
    elif ip == "::":
        ips = [*_interface_addresses(4), *_interface_addresses(6)[:_MAX_IPV6], "127.0.0.1"]
    return [str(Url(False, ip, port, "")) for ip in ips]


def _interface_addresses(version: int) -> list[str]:
    """This machine's addresses that another could dial, public ones first."""
    import ifaddr

    found = [ip.ip for adapter in ifaddr.get_adapters() for ip in adapter.ips]
    ips = [ip_address(ip if isinstance(ip, str) else ip[0]) for ip in found]
    usable = [ip for ip in ips if ip.version == version and not ip.is_loopback and not ip.is_link_local]
    return [str(ip) for ip in sorted(usable, key=lambda ip: not ip.is_global)]
