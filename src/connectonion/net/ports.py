"""Connect to a port and listen on loopback, from an event loop. A host may do either on a sandbox's network."""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack

from connectonion.net.readiness import until_ready

NewSocket = Callable[[int], Awaitable[socket.socket]]  # makes a non-blocking TCP socket of this family

_CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 3
_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)  # as for ::1 on a machine without IPv6
_TRIES_FOR_A_FREE_PORT = 20


async def own_socket(family: int) -> socket.socket:
    made = socket.socket(family)
    made.setblocking(False)
    return made


async def look_up(host: str) -> list[str]:
    """A name's addresses. Raises OSError."""
    found = await asyncio.get_running_loop().getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def dial(addresses: Sequence[str], port: int, new_socket: NewSocket = own_socket) -> socket.socket:
    """A connection to the first of these addresses that answers. Raises the OSError of the first that failed."""
    failures = []
    for address in addresses:
        try:
            sock = await new_socket(_family(address))
            try:
                await _connect(
                    sock, address, port, _CONNECT_SECONDS if address == addresses[-1] else _NEXT_ADDRESS_SECONDS
                )
            except BaseException:
                sock.close()
                raise
            return sock
        except OSError as error:
            failures.append(error)
    raise failures[0]


async def listen_on(addresses: Sequence[str], port: int, new_socket: NewSocket = own_socket) -> list[socket.socket]:
    """Listeners on one port, or with 0 on any, at each of these addresses that the machine has. Raises OSError.

    The port must be free at all of them, or `localhost` would lead some programs to another's server.
    """
    for _ in range(0 if port else _TRIES_FOR_A_FREE_PORT):
        try:
            return await _listen(addresses, 0, new_socket)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return await _listen(addresses, port, new_socket)


async def join(one: socket.socket, other: socket.socket) -> None:
    """Copy both ways between two sockets, until both directions have ended or either fails."""
    loop = asyncio.get_running_loop()

    async def copy(source: socket.socket, sink: socket.socket) -> None:
        while data := await loop.sock_recv(source, 1 << 16):
            await loop.sock_sendall(sink, data)
        sink.shutdown(socket.SHUT_WR)

    try:
        async with asyncio.TaskGroup() as copying:
            copying.create_task(copy(one, other))
            copying.create_task(copy(other, one))
    except* OSError:
        pass


async def _listen(addresses: Sequence[str], port: int, new_socket: NewSocket) -> list[socket.socket]:
    listeners: list[socket.socket] = []
    with ExitStack() as on_failure:
        for address in addresses:
            try:
                listener = on_failure.enter_context(await new_socket(_family(address)))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    listener.bind((address, port))
                except OSError:
                    listener.close()
                    raise
            except OSError as error:
                if listeners and error.errno in _NO_SUCH_FAMILY:
                    continue
                raise
            listener.listen(4096)
            listeners.append(listener)
            port = listener.getsockname()[1]
        on_failure.pop_all()
    return listeners


async def _connect(sock: socket.socket, address: str, port: int, seconds: float) -> None:
    # On loopback the first call has finished the handshake, so a second one spares a turn of the loop.
    code = sock.connect_ex((address, port))
    if code == errno.EINPROGRESS:
        code = sock.connect_ex((address, port))
    if code == errno.EALREADY:
        await until_ready(sock.fileno(), to_write=True, seconds=seconds)
        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if code not in (0, errno.EISCONN):
        raise OSError(code, os.strerror(code))


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
