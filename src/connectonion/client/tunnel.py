"""One TCP connection through a host, joined to a socket on the caller's machine."""

import asyncio
import os
import select
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from connectonion.client.call import Driver, Transport
from connectonion.core.errors import FAILED, ConnectError, UserError
from connectonion.core.result import ExecResult, exit_status
from connectonion.core.text import printable
from connectonion.net.splice import Splice
from connectonion.protocol.channel import ClientChannel
from connectonion.protocol.forward import BROKEN, CONNECT, TunnelChannel
from connectonion.protocol.messages import FORWARD, Request

T = TypeVar("T")

_background: asyncio.AbstractEventLoop | None = None
_background_lock = threading.Lock()


class Tunnel(Splice):
    """Carries a socket, which it owns, until both directions have ended. Make it and call it on an event loop.

    The loop reads the socket, and the transport's own thread writes to it, so no byte waits for a change of thread.
    Every step is taken under the driver's lock.

    Bytes leave before the host has connected, which saves a round trip. With `on_connected` they do not: that is
    called first, once the host has connected, and may write to the socket. `on_end` is called before the socket
    is closed, with the failure if the host refused or could not connect.
    """

    def __init__(
        self,
        transport: Transport,
        action: str,
        args: dict[str, Any],
        sock: socket.socket,
        on_end: Callable[["Tunnel", UserError | ConnectError | None], object],
        on_connected: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(sock)
        self._on_end, self._on_connected = on_end, on_connected
        self._loop, self._thread, self._fd = asyncio.get_running_loop(), threading.get_ident(), sock.fileno()
        self._watched = (False, False)  # whether the loop waits to read, and to write
        self._is_sync_due = True
        self._is_closed = self._is_aborted = False
        self._driver: Driver | None = None
        args = {**args, "confirm": True} if on_connected else args
        request = Request(os.urandom(8).hex(), action, args, stdin=True, kind=FORWARD)
        self._channel = TunnelChannel(request, self._write)
        try:
            self._driver = transport.open(self._channel)
        except ConnectError as failure:
            self._channel.lose(failure)
        self._loop.call_soon(self._step, self._start)

    @property
    def is_delivering(self) -> bool:
        """Whether its local peer has sent bytes, or its last, that may not have reached the far socket yet."""
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        return self.has_read_all or bool(poller.poll(0))

    def abort(self) -> None:
        self._is_aborted = True
        self._step(self._sync)

    def _send(self, data: bytes) -> None:
        self._channel.write(data)

    def _next_piece(self) -> bytes | None:
        return self._channel.read()

    def _step(self, step: Callable[[], None]) -> None:
        if self._driver:
            self._driver.run(step)
        else:
            step()

    def _start(self) -> None:
        self._read()  # a client's first bytes are usually there already
        self._sync()

    def _read(self) -> None:
        if not self._is_closed and self._wanted()[0]:
            self.read(self._channel.room)
        self._sync_soon()

    def _write(self) -> None:
        if self._on_connected and self._channel.is_connected and not self._is_closed:
            on_connected, self._on_connected = self._on_connected, None
            on_connected()
        if not self._is_closed:
            self.write()
        self._sync_soon()

    def _wanted(self) -> tuple[bool, bool]:
        return bool(self._channel.room) and not (self.has_read_all or self._on_connected), bool(self.unsent)

    def _is_over(self) -> bool:
        """A finished channel's bytes are still written if they are the whole stream."""
        if self._is_aborted or (self.error and self.is_done):
            return True
        channel = self._channel
        return channel.is_finished and (self.has_written_all or not channel.has_output_ended)

    def _sync_soon(self) -> None:
        """Have the loop catch up with a change. Only its own thread may tell it what to watch."""
        if self._is_sync_due or self._is_closed or (self._wanted() == self._watched and not self._is_over()):
            return
        self._is_sync_due = True
        if threading.get_ident() == self._thread:
            self._loop.call_soon(self._step, self._sync)
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._step, self._sync)

    def _sync(self) -> None:
        self._is_sync_due = False
        if self._is_closed:
            return
        is_over = self._is_over()
        (reads, writes), loop = (False, False) if is_over else self._wanted(), self._loop
        if reads and not self._watched[0]:
            loop.add_reader(self._fd, self._step, self._read)
        elif self._watched[0] and not reads:
            loop.remove_reader(self._fd)
        if writes and not self._watched[1]:
            loop.add_writer(self._fd, self._step, self._write)
        elif self._watched[1] and not writes:
            loop.remove_writer(self._fd)
        self._watched = reads, writes
        if is_over:
            self._is_closed = True
            result = self._channel.result
            self._channel.cancel()
            loop.call_soon(self._close, result)  # outside the driver's lock

    def _close(self, result: ExecResult | None) -> None:
        has_failed = result and not (result.ok or result.exit_code == BROKEN or self._channel.is_connected)
        try:
            self._on_end(self, failure_of(self._channel, result) if result and has_failed else None)
        finally:
            self.close_socket()


async def open_connection(
    transport: Transport, host: str, port: int, on_end: Callable[[], object] = lambda: None
) -> socket.socket:
    """A socket that leads to a port which the host can reach. Raises UserError or ConnectError."""
    loop = asyncio.get_running_loop()
    connected: asyncio.Future[UserError | ConnectError | None] = loop.create_future()

    def settle(failure: UserError | ConnectError | None) -> None:
        if not connected.done():
            connected.set_result(failure)

    def ended(_: Tunnel, failure: UserError | ConnectError | None) -> None:
        settle(failure)
        on_end()

    near, far = socket.socketpair()
    args = {"host": host, "port": port}
    tunnel = Tunnel(transport, CONNECT, args, far, ended, lambda: loop.call_soon_threadsafe(settle, None))
    try:
        if failure := await connected:
            raise failure
    except BaseException:
        tunnel.abort()
        near.close()
        raise
    return near


def failure_of(channel: ClientChannel, result: ExecResult) -> UserError | ConnectError:
    """Why a forward or one of its connections has ended, as the exception to raise."""
    message = printable(result.error or "the host ended the forward")
    if channel.failure:
        return ConnectError(printable(str(channel.failure)), channel.failure.code)
    if result.error_kind in ("transport", "auth"):
        return ConnectError(message, "REVOKED" if result.error_kind == "auth" else None)
    error = UserError(message.replace("the call was not sent", "cannot forward", 1), exit_status(result) or FAILED)
    error.code = {"blocked": "NOT_FORWARDED", "limit": "LIMIT"}.get(str(result.error_kind))
    return error


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine on the one thread that carries the forwards of callers who have no event loop to spare."""
    global _background
    with _background_lock:
        if _background is None:
            import uvloop

            _background = uvloop.new_event_loop()
            threading.Thread(target=_background.run_forever, name="co-forward", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work, _background)


def _after_fork() -> None:
    global _background, _background_lock
    _background, _background_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
