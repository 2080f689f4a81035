"""Forwards, as ssh's -L, -R and -D: each listens on a port, and gives every connection that comes a `Tunnel`."""

import asyncio
import errno
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

from connectonion.access.network import authority, is_address, is_host, own_addresses
from connectonion.client.call import CallHandle, Transport, new_request
from connectonion.client.forward_spec import Spec
from connectonion.client.reconnection import Reconnection, may_pass
from connectonion.client.tunnel import Tunnel, failure_of, in_background
from connectonion.core.errors import BLOCKED, FAILED, ConnectError, ProtocolError, UserError
from connectonion.core.result import ExecResult
from connectonion.core.text import printable
from connectonion.net.listen import SocketAcceptor
from connectonion.net.ports import dial, join, listen_on, look_up
from connectonion.net.tcp import describe
from connectonion.protocol import socks
from connectonion.protocol.forward import ACCEPT, CONNECT, LISTEN, OPEN
from connectonion.protocol.messages import FORWARD

Report = Callable[[str], object]  # takes a line about a connection that failed, or about the link
Failure = UserError | ConnectError

_SOCKS_SECONDS = 30
_DELIVERY_SECONDS = 2
_REPEAT_SECONDS = 10  # a browser retries a dead port many times a second, so the same line is not reported sooner
_LONGEST_LINE = 64


class Forward(ABC):
    """One forward, on the running event loop.

    It keeps a call open on the host, by which it hears of a refusal at once, of a lost link, and of a lost permission.
    """

    def __init__(self, transport: Transport, port: int, report: Report) -> None:
        self.port = port  # the one that it listens on, once it has started
        self._transport, self._report = transport, report
        self._tunnels: set[Tunnel] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._keeping: asyncio.Task[None] | None = None
        self._accepted = asyncio.Event()
        self._outage: Reconnection | None = None
        self._last_report = ("", 0.0)

    async def start(self) -> int:
        """Return the port, once the host has permitted the forward. Raises UserError or ConnectError."""
        self._keeping = asyncio.create_task(self._keep())
        self._keeping.add_done_callback(lambda _: self._accepted.set())
        try:
            await self._accepted.wait()
            if self._keeping.done():
                self._keeping.result()
        except BaseException:
            await self.close()
            raise
        return self.port

    async def wait(self) -> None:
        """Raise why the forward was lost for good, when it is."""
        assert self._keeping
        await asyncio.shield(self._keeping)

    def stop_listening(self) -> None:
        """Take no more connections. Those that are open go on."""
        if self._keeping and not self._keeping.cancel() and not self._keeping.cancelled():
            self._keeping.exception()  # or asyncio would log that nobody asked for it

    async def close(self) -> None:
        """End it and its connections, after a moment for what local programs have sent to arrive."""
        self.stop_listening()
        for task in self._tasks:
            task.cancel()
        deadline = time.monotonic() + _DELIVERY_SECONDS
        try:
            while time.monotonic() < deadline and any(tunnel.is_delivering for tunnel in self._tunnels):
                await asyncio.sleep(0.005)
        finally:
            for tunnel in self._tunnels:
                tunnel.abort()
        if waiting := [*self._tasks, *filter(None, [self._keeping])]:
            await asyncio.wait(waiting)

    @abstractmethod
    def _request(self) -> tuple[str, dict[str, Any]]:
        """The action and the arguments of the call that it keeps open."""

    def _take_line(self, line: str, *, is_first: bool) -> None:  # noqa: B027
        """Act on a line of that call's output."""

    async def _keep(self) -> None:
        while True:
            failure = await self._hold()
            if isinstance(failure, ConnectError):
                is_passing = may_pass(failure, was_let_in=True)
            else:  # after an outage, another program may hold the host's port for a while
                is_passing = self._outage is not None and failure.exit_code == FAILED
            if not (is_passing and self._accepted.is_set()):
                raise failure
            if self._outage is None:
                self._outage = Reconnection(float("inf"))
                self._report(f"{failure}. Reconnecting")
            elif isinstance(failure, UserError):
                self._report_once(str(failure))
            await asyncio.sleep(self._outage.next_pause() or 0)

    async def _hold(self) -> Failure:
        """Make the call, follow it, and return why it ended."""
        action, args = self._request()
        call = CallHandle(self._transport, new_request(action, args, None, kind=FORWARD), streamed=True)
        unfinished, is_first = b"", True
        async with aclosing(call.events_async()) as events:
            async for event in events:
                if isinstance(event, ExecResult):
                    return failure_of(call.channel, event)
                *lines, unfinished = (unfinished + event.data).split(b"\n")
                if len(unfinished) > _LONGEST_LINE or (is_first and lines and not lines[0][:5].isdigit()):
                    break
                for line in lines:
                    self._take_line(line.decode("latin-1"), is_first=is_first)
                    is_first = False
                if lines and self._outage:
                    self._outage = None
                    self._report("reconnected")
                if lines:
                    self._accepted.set()
        return UserError("the host's answer is malformed")

    def _carry(self, action: str, args: dict[str, Any], sock: socket.socket) -> None:
        self._tunnels.add(Tunnel(self._transport, action, args, sock, self._on_end))

    def _on_end(self, tunnel: Tunnel, failure: Failure | None) -> None:
        self._tunnels.discard(tunnel)
        if isinstance(failure, UserError):  # a lost link is reported once, and not for each connection
            self._report_once(str(failure))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _report_once(self, line: str) -> None:
        if line != self._last_report[0] or time.monotonic() - self._last_report[1] > _REPEAT_SECONDS:
            self._last_report = line, time.monotonic()
            self._report(line)


class LocalForward(Forward):
    """Listens here. Each connection goes to the spec's destination, or with none, to where it asks in SOCKS."""

    def __init__(self, transport: Transport, spec: Spec, report: Report = lambda _: None) -> None:
        super().__init__(transport, spec.port, report)
        self._spec = spec
        self._destination = {"host": spec.host, "port": spec.host_port} if spec.host else {}
        self._acceptors: list[SocketAcceptor] = []

    async def start(self) -> int:
        await super().start()  # first, so that no program connects to a port which is about to be refused
        try:
            listeners = await listen_on(own_addresses(self._spec.bind), self.port)
        except OSError as error:
            await self.close()
            raise UserError(self._why_not_listening(error)) from None
        self.port = int(listeners[0].getsockname()[1])
        self._acceptors = [SocketAcceptor(listener, self._take) for listener in listeners]
        assert self._keeping
        self._keeping.add_done_callback(lambda _: self.stop_listening())
        return self.port

    def stop_listening(self) -> None:
        while self._acceptors:
            acceptor = self._acceptors.pop()
            acceptor.accept()  # those that have connected already
            acceptor.close()
        super().stop_listening()

    def _request(self) -> tuple[str, dict[str, Any]]:
        return OPEN, self._destination

    def _why_not_listening(self, error: OSError) -> str:
        other = f"-L 0:{authority(self._spec.host, self._spec.host_port)}" if self._spec.host else "-D 0"
        cause = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({describe(error)})"
        return f"port {self.port} {cause} on this machine. Choose another, or let `{other}` pick a free one."

    def _take(self, sock: socket.socket) -> None:
        if self._destination:
            self._carry(CONNECT, self._destination, sock)
        else:
            self._spawn(self._serve_socks(sock))

    async def _serve_socks(self, sock: socket.socket) -> None:
        try:
            request = await _read_socks_request(sock)
        except (OSError, ProtocolError, asyncio.CancelledError):
            sock.close()
            return

        def answer(code: int) -> None:
            with suppress(OSError):
                sock.send(request.reply(code))

        def ended(tunnel: Tunnel, failure: Failure | None) -> None:
            if failure:
                answer({BLOCKED: socks.NOT_PERMITTED, FAILED: socks.REFUSED}.get(failure.exit_code, socks.FAILED))
                tunnel.has_written_all = True  # so that no reset overtakes the answer
            self._on_end(tunnel, failure)

        args = {"host": request.host, "port": request.port}
        self._tunnels.add(Tunnel(self._transport, CONNECT, args, sock, ended, partial(answer, socks.CONNECTED)))


class RemoteForward(Forward):
    """Listens on the host. For each connection there, `connect` gives a connected socket or raises OSError."""

    def __init__(
        self,
        transport: Transport,
        port: int,
        connect: Callable[[], Awaitable[socket.socket]],
        report: Report = lambda _: None,
        bind: str = "localhost",
    ) -> None:
        super().__init__(transport, port, report)
        self._connect, self._bind = connect, bind
        self._id = os.urandom(8).hex()  # by which the host knows this listener again after a lost link

    def _request(self) -> tuple[str, dict[str, Any]]:
        return LISTEN, {"host": self._bind, "port": self.port, "id": self._id}

    def _take_line(self, line: str, *, is_first: bool) -> None:
        if is_first:
            self.port = self.port or int(line[:5])
        else:
            self._spawn(self._accept({"id": line, "port": self.port}))

    async def _accept(self, args: dict[str, Any]) -> None:
        try:
            sock = await self._connect()
        except OSError as error:
            self._report_once(str(error))
            call = CallHandle(
                self._transport, new_request(ACCEPT, {**args, "refuse": True}, None, kind=FORWARD), streamed=True
            )
            await call.wait_async()
        else:
            self._carry(ACCEPT, args, sock)


class RemoteSocksForward(RemoteForward):
    """Listens on the host. Each connection asks in SOCKS where it should go from this machine."""

    def __init__(self, transport: Transport, spec: Spec, report: Report) -> None:
        super().__init__(transport, spec.port, self._new_proxy, report, spec.bind)

    async def _new_proxy(self) -> socket.socket:
        near, far = socket.socketpair()
        self._spawn(self._serve_socks(near))
        return far

    async def _serve_socks(self, client: socket.socket) -> None:
        with client, suppress(OSError, ProtocolError):
            request = await _read_socks_request(client)
            try:
                server = await _connect_here(request.host, request.port)
            except OSError as error:
                self._report_once(printable(str(error)))
                client.send(request.reply(socks.REFUSED))
                return
            with server:
                client.send(request.reply(socks.CONNECTED))
                await join(client, server)


def forward_for(transport: Transport, spec: Spec, report: Report) -> Forward:
    if spec.is_remote and not spec.host:
        return RemoteSocksForward(transport, spec, report)
    if spec.is_remote:
        return RemoteForward(transport, spec.port, partial(_connect_here, spec.host, spec.host_port), report, spec.bind)
    return LocalForward(transport, spec, report)


@contextmanager
def forwarding(transport: Transport, spec: Spec) -> Iterator[int]:
    """A local forward for the length of a `with`. It runs on a thread that all such forwards share."""
    forward = LocalForward(transport, spec, _log)
    starting = in_background(forward.start())
    try:
        yield starting.result()
    finally:
        starting.cancel()
        in_background(forward.close()).result()


@asynccontextmanager
async def forwarding_async(transport: Transport, spec: Spec) -> AsyncIterator[int]:
    """As `forwarding`. It is not on the caller's loop, which a blocking database driver would stall for good."""
    forward = LocalForward(transport, spec, _log)
    try:
        yield await asyncio.wrap_future(in_background(forward.start()))
    finally:
        await asyncio.shield(asyncio.wrap_future(in_background(forward.close())))


async def _read_socks_request(sock: socket.socket) -> socks.SocksRequest:
    """Raises OSError or ProtocolError."""
    loop, handshake = asyncio.get_running_loop(), socks.handshake()
    sock.setblocking(False)
    step, deadline = next(handshake), loop.time() + _SOCKS_SECONDS
    while True:
        data = b""
        async with asyncio.timeout_at(deadline):
            if isinstance(step, bytes):
                await loop.sock_sendall(sock, step)
            while isinstance(step, int) and len(data) < step:
                if not (more := await loop.sock_recv(sock, step - len(data))):
                    raise ProtocolError("it left before it had asked for anything")
                data += more
        try:
            step = handshake.send(data)
        except StopIteration as finished:
            request: socks.SocksRequest = finished.value
            return request


async def _connect_here(host: str, port: int) -> socket.socket:
    try:
        if not is_host(host):
            raise OSError("that is no host")
        return await dial(own_addresses(host) or ([host] if is_address(host) else await look_up(host)), port)
    except OSError as error:
        raise OSError(f"cannot connect to {authority(host, port)} on this machine: {describe(error)}") from None


def _log(line: str) -> None:
    import logging

    logging.getLogger("connectonion").warning("forward: %s", line)
