"""Have another process of this user's make a connection, and hand it over. Linux only, as sandboxes are.

A guest's browser gets its connections to the guest's sandbox this way, since only the host can make a socket there.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from connectonion.net.listen import SocketAcceptor
from connectonion.net.readiness import until_ready
from connectonion.net.tcp import describe

Connect = Callable[[str], Awaitable[socket.socket]]  # takes the text of a request; raises OSError

_MESSAGE_BYTES = 1024
_SECONDS = 40


async def serve_connections(path: str, connect: Connect) -> None:
    """Answer `ask_for_connection` at a path in a private folder, until cancelled. Raises OSError."""
    serving: set[asyncio.Task[None]] = set()

    def take(client: socket.socket) -> None:
        task = asyncio.create_task(_answer(client, connect))
        serving.add(task)
        task.add_done_callback(serving.discard)

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with suppress(FileNotFoundError):
            os.unlink(path)
        with _short(path) as name:
            listener.bind(name)
        os.chmod(path, 0o600)
        listener.listen(1024)
        acceptor = SocketAcceptor(listener, take)
        try:
            await asyncio.Event().wait()
        finally:
            acceptor.close()
            with suppress(OSError):
                os.unlink(path)


async def ask_for_connection(path: str, request: str) -> socket.socket:
    """Raises OSError."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.setblocking(False)
        with _short(path) as name:
            server.connect(name)
        server.send(request.encode())
        said, fds = await _receive(server)
    if not fds:
        raise OSError(said or "no answer")
    return socket.socket(fileno=fds[0])


async def _answer(client: socket.socket, connect: Connect) -> None:
    with client, suppress(OSError):
        try:
            made = await connect((await _receive(client))[0])
        except OSError as error:
            client.send(describe(error).encode()[:_MESSAGE_BYTES])
        else:
            with made:
                socket.send_fds(client, [b"."], [made.fileno()])


async def _receive(sock: socket.socket) -> tuple[str, list[int]]:
    await until_ready(sock.fileno(), seconds=_SECONDS)
    data, fds, *_ = socket.recv_fds(sock, _MESSAGE_BYTES, 1)
    for fd in fds:
        os.set_inheritable(fd, False)
    return data.decode(errors="replace"), fds


@contextmanager
def _short(path: str) -> Iterator[str]:
    """A name for the path that fits a socket's address, however long its folder's is."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
