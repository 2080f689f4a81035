"""The host's end of forwards: it connects and listens for a caller, within what that caller's `Ports` permit."""

import asyncio
import errno
import os
import re
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

from connectonion.access.network import authority, is_address, is_host
from connectonion.access.ports import Place, Ports
from connectonion.core.calls import Call, Caller
from connectonion.core.errors import CallError
from connectonion.core.result import Outcome
from connectonion.dispatch.kinds import Execution, Kind
from connectonion.gate.permit import Refusal
from connectonion.gate.policy import Policy
from connectonion.net.listen import SocketAcceptor
from connectonion.net.passing import serve_connections
from connectonion.net.ports import NewSocket, dial, listen_on, look_up, own_socket
from connectonion.net.splice import SMALL_READ, Splice, reset
from connectonion.net.tcp import describe
from connectonion.protocol.channel import FORWARD_WINDOW
from connectonion.protocol.forward import ACCEPT, BROKEN, CONNECT, LISTEN, OPEN
from connectonion.protocol.frames import STDOUT
from connectonion.server.calls import Attachment
from connectonion.server.state import HostState
from connectonion.state.running import sandbox_ports_path
from connectonion.view.handle import View

_LOOK_SECONDS = 0.2
_ACCEPT_SECONDS = 30  # for the caller to take a connection that has come to its port
_WIDENING_BYTES = 256 << 20  # what all of one caller's connections may add to their first windows
_WITHDRAWN = Outcome(
    "blocked", "blocked: the forward was ended, because the host's owner took its port away", ended_by="withdrawn"
)


class ForwardPermit(NamedTuple):
    """Permission for one forward, or for one of its connections."""

    entry: str
    ports: Ports
    place: Place
    host: str
    port: int
    listens: bool  # it is a listener, or a connection that came to one


class _Open:
    """A forward or a connection that runs now. Its `run` returns once it is ended."""

    def __init__(self, permit: ForwardPermit, execution: Execution) -> None:
        assert isinstance(execution.output, Attachment)
        self.permit, self.call, self.attachment = permit, execution.call, execution.output
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.resolved: Sequence[str] = ()  # what its host's name led to
        self.sandbox: View | None = None  # which it keeps from ending for being idle

    @property
    def caller(self) -> Caller:
        """As trust has it now. Under `trust: open`, a caller who is removed stays connected as a stranger."""
        return self.attachment.job.caller if self.attachment.job else self.call.caller

    def end(self, outcome: Outcome) -> None:
        if not self.ended.done():
            self.ended.set_result(outcome)

    def hold(self, sandbox: View | None) -> None:
        if sandbox:
            sandbox.spawner.hold()
        if self.sandbox:
            self.sandbox.spawner.release()
        self.sandbox = sandbox


class _Arrival(NamedTuple):
    """A connection that has come to a caller's port, and waits for the caller to take it."""

    sock: socket.socket
    listener: _Open
    timer: asyncio.TimerHandle


class ForwardKind(Kind[ForwardPermit]):
    """`protocol/forward.py` names the actions. The whitelist has no say here, and nobody can approve an exception."""

    is_forward = True

    def __init__(self, host: HostState) -> None:
        self._host, self._dispatcher, self._views = host, host.dispatcher, host.dispatcher.spawners.views
        self._open: set[_Open] = set()
        self._arrivals: dict[str, _Arrival] = {}
        self._connections: Counter[str] = Counter()  # by the caller's address, as are the next two
        self._forwards: Counter[str] = Counter()
        self._widened: Counter[str] = Counter()

    async def check(self, execution: Execution, *, approved: bool) -> ForwardPermit | Refusal:
        call, policy = execution.call, execution.policy
        channel = execution.output.channel if isinstance(execution.output, Attachment) else None
        if not (channel and channel.request.window) or call.tool not in (OPEN, LISTEN, CONNECT, ACCEPT):
            return Refusal("that is no request for a forward", "failed")
        if call.tool == ACCEPT:
            return self._check_arrival(call)
        (host, port), ports = _target(call), policy.ports(call.caller)
        place = _decide(ports, host, port, listens=call.tool == LISTEN)
        if call.tool == LISTEN:
            await self._end_earlier_listener(call)
        count = (self._connections if call.tool == CONNECT else self._forwards)[call.caller.address]
        if count >= policy.settings.limits.forwarded_connections:
            return Refusal(_too_many(count), "limit")
        return ForwardPermit(place.entry, ports, place, host, port, call.tool == LISTEN)

    async def run(self, permit: ForwardPermit, execution: Execution) -> Outcome:
        execution.started = time.monotonic()
        running, action = _Open(permit, execution), execution.call.tool
        with self._tracking(running, self._connections if action in (CONNECT, ACCEPT) else self._forwards):
            if action == CONNECT:
                return await self._carry(running, await self._connect(running))
            if action == ACCEPT:
                return await self._accept(running)
            if action == LISTEN:
                return await self._listen(running, execution.policy)
            with suppress(OSError):  # a name that has no address yet may have one by the first connection
                await _addresses(running)
            running.attachment.write(STDOUT, f"{permit.port}\n".encode())
            return await running.ended

    async def watch(self) -> None:
        """End what an edit no longer allows. It must stand for two looks, as a file in mid-save can seem empty."""
        earlier: dict[Caller, Ports] = {}
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now = {caller: self._dispatcher.refresh().ports(caller) for caller in {each.caller for each in self._open}}
            for running in self._open:
                permit, ports = running.permit, now[running.caller]
                if ports != permit.ports and ports == earlier.get(running.caller):
                    _review(running, ports)
                self._follow_sandbox(running)
            earlier = now

    async def serve_browsers(self) -> None:
        """For as long as the host runs, connect each guest's browser to that guest's own sandbox."""
        if self._dispatcher.last_policy.support.bubblewrap:
            with suppress(OSError):  # such as a full disk. A browser then says that it cannot connect.
                await serve_connections(sandbox_ports_path(self._host.project), self._connect_browser)

    async def _connect_browser(self, request: str) -> socket.socket:
        """The request is `ADDRESS HOST PORT`."""
        if asked := re.fullmatch(r"(0x[0-9a-f]{64}) (\S+) ([0-9]{1,5})", request):
            caller, port = self._host.trust.admit(asked[1]), int(asked[3])
            with suppress(CallError):
                if caller and port < 65536:
                    place = self._dispatcher.policy().ports(caller).to_reach_sandbox(asked[2])
                    return await self._connect_in_sandbox(caller, place, port)
        raise PermissionError("it is not permitted")

    async def _connect_in_sandbox(self, caller: Caller, place: Place, port: int) -> socket.socket:
        """Raises OSError. No sandbox is built for this, since nothing would listen in a new one."""
        if not place.in_sandbox:  # the sandbox is on the host's own network
            return await dial(place.addresses, port)
        sandbox = self._views.running(caller)
        if sandbox is None or sandbox.spec.shares_network:  # the latter is about to end, after an edit
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        return await dial(place.addresses, port, sandbox.new_socket)

    @contextmanager
    def _tracking(self, running: _Open, counts: Counter[str]) -> Iterator[None]:
        self._open.add(running)
        _add(counts, running.call.caller, 1)
        try:
            self._follow_sandbox(running)
            yield
        finally:
            running.hold(None)
            self._open.remove(running)
            _add(counts, running.call.caller, -1)

    def _follow_sandbox(self, running: _Open) -> None:
        """Count as use of the caller's sandbox. A listener is lost with its sandbox, so its caller must ask again."""
        permit = running.permit
        if permit.place.entry != "sandbox" or running.sandbox is (sandbox := self._views.running(running.call.caller)):
            return
        if running.sandbox and running.call.tool == LISTEN:
            running.end(Outcome("transport", running.sandbox.spawner.why_closed))
        running.hold(sandbox)

    async def _connect(self, running: _Open) -> socket.socket:
        permit = running.permit
        try:
            if permit.place.entry == "sandbox":
                return await self._connect_in_sandbox(running.call.caller, permit.place, permit.port)
            return await dial(await _addresses(running), permit.port)
        except OSError as error:
            problem = f"cannot connect to {authority(permit.host, permit.port)}"
            if not permit.place.in_sandbox:
                raise CallError("failed", f"the host {problem}: {describe(error)}") from None
            line = permit.ports.line_to_reach(permit.host, permit.port)
            raise CallError(
                "failed", f"{problem} in the sandbox: {describe(error)}. The host's own port would need: {line}"
            ) from None

    async def _accept(self, running: _Open) -> Outcome:
        sock = self._take_arrival(running.call.args["id"])
        if running.call.args.get("refuse") is True:
            reset(sock)
            return Outcome("failed", "the caller could not connect it")
        return await self._carry(running, sock)

    async def _carry(self, running: _Open, sock: socket.socket) -> Outcome:
        splice = _ChannelSplice(sock, running, self._widened)
        try:
            if not running.ended.done():
                splice.start()
            return await running.ended
        finally:
            splice.close()

    async def _listen(self, running: _Open, policy: Policy) -> Outcome:
        """Its stdout is the port, and then an id for each connection that comes, each on a line."""
        permit, caller = running.permit, running.call.caller
        new_socket: NewSocket = own_socket
        if permit.place.in_sandbox:
            sandbox = await self._views.sandbox(caller, policy.scope(caller), policy.settings)
            running.hold(sandbox)
            new_socket = sandbox.new_socket
        try:
            listeners = await listen_on(permit.place.addresses, permit.port, new_socket)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                problem = f"port {permit.port} is already in use on the host. Stop what holds it, or choose another"
                return Outcome("failed", problem)
            return Outcome("failed", f"the host cannot listen on port {permit.port}: {describe(error)}")
        with ExitStack() as cleanup:
            cleanup.callback(self._drop_arrivals, running)
            for listener in listeners:
                cleanup.callback(SocketAcceptor(listener, lambda sock: self._announce(running, sock)).close)
            running.attachment.write(STDOUT, f"{listeners[0].getsockname()[1]}\n".encode())
            return await running.ended

    async def _end_earlier_listener(self, call: Call) -> None:
        """A caller who lost its link is back before the host has noticed, and names the listener that it had."""
        for running in list(self._open):
            is_same = running.call.tool == LISTEN and running.call.caller.address == call.caller.address
            if is_same and call.args.get("id") and running.call.args.get("id") == call.args["id"]:
                running.end(Outcome("transport", "its caller has connected again", ended_by="link_lost"))
                await asyncio.sleep(0)  # for it to close its sockets

    def _announce(self, listener: _Open, sock: socket.socket) -> None:
        caller = listener.call.caller
        count = self._connections[caller.address]
        if count >= self._dispatcher.last_policy.settings.limits.forwarded_connections:
            self._dispatcher.log_refusal(listener.call, _too_many(count))
            reset(sock)
        elif not listener.attachment.channel.has_credit:
            reset(sock)
        else:
            name = os.urandom(8).hex()
            timer = asyncio.get_running_loop().call_later(_ACCEPT_SECONDS, lambda: reset(self._take_arrival(name)))
            self._arrivals[name] = _Arrival(sock, listener, timer)
            _add(self._connections, caller, 1)
            listener.attachment.write(STDOUT, f"{name}\n".encode())

    def _check_arrival(self, call: Call) -> ForwardPermit | Refusal:
        arrival = self._arrivals.get(name) if isinstance(name := call.args.get("id"), str) else None
        if arrival is None or arrival.listener.call.caller != call.caller:
            return Refusal("no such connection waits for this caller", "failed")
        return arrival.listener.permit

    def _take_arrival(self, name: str) -> socket.socket:
        sock, listener, timer = self._arrivals.pop(name)
        timer.cancel()
        _add(self._connections, listener.call.caller, -1)
        return sock

    def _drop_arrivals(self, listener: _Open) -> None:
        for name in [name for name, arrival in self._arrivals.items() if arrival.listener is listener]:
            reset(self._take_arrival(name))


class _ChannelSplice(Splice):
    """A socket of the host's, joined to a caller's channel. `widened` is what each caller's windows have grown by."""

    def __init__(self, sock: socket.socket, running: _Open, widened: Counter[str]) -> None:
        super().__init__(sock)
        self._running, self._attachment, self._widened = running, running.attachment, widened
        self._loop, self._fd = asyncio.get_running_loop(), sock.fileno()
        self._awaits_room = False
        self._resuming: asyncio.Task[None] | None = None
        self._widening = 0

    def start(self) -> None:
        if self._running.call.args.get("confirm") is True:
            self._attachment.seek(0)  # which tells the caller that it is connected
        self._loop.add_reader(self._fd, self._on_readable)
        self._attachment.watch(self._write)

    def close(self) -> None:
        self._attachment.watch(None)
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        if self._resuming:
            self._resuming.cancel()
        _add(self._widened, self._running.call.caller, -self._widening)
        self.close_socket()

    def _send(self, data: bytes) -> None:
        self._attachment.forward(data)

    def _next_piece(self) -> bytes | None:
        data = self._attachment.read_now()
        if data and len(data) >= SMALL_READ and not self._widening:
            self._widen()
        return data

    def _widen(self) -> None:
        """Give an upload as wide a window as its caller chose for downloads, which is enough to fill the link."""
        caller, more = self._running.call.caller, (self._attachment.channel.request.window or 0) - FORWARD_WINDOW
        if more > 0 and self._widened[caller.address] + more <= _WIDENING_BYTES:
            self._widening = more
            _add(self._widened, caller, more)
            self._attachment.widen_stdin(more)

    def _on_readable(self) -> None:
        if not self._attachment.ready:
            self._loop.remove_reader(self._fd)
            self._resuming = asyncio.create_task(self._resume())
            return
        self.read()
        if self.has_read_all:
            self._loop.remove_reader(self._fd)
            self._end_if_done()

    async def _resume(self) -> None:
        await self._attachment.wait_ready()
        self._resuming = None
        self._loop.add_reader(self._fd, self._on_readable)

    def _write(self, _: int = 0) -> None:
        self.write()
        if bool(self.unsent) != self._awaits_room:
            self._awaits_room = not self._awaits_room
            if self._awaits_room:
                self._loop.add_writer(self._fd, self._write)
            else:
                self._loop.remove_writer(self._fd)
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self.is_done:
            self._running.end(Outcome("failed", describe(self.error), BROKEN) if self.error else Outcome())


def _target(call: Call) -> tuple[str, int]:
    """The host and port in a request. A SOCKS forward has neither, and gives an empty host. Raises CallError."""
    host, port = call.args.get("host"), call.args.get("port")
    if call.tool == OPEN and host is None and port is None:
        return "", 0
    lowest = 0 if call.tool == LISTEN else 1
    if not (isinstance(host, str) and is_host(host) and type(port) is int and lowest <= port <= 65535):
        raise CallError("failed", f"{str(host)[:80]!r} and {str(port)[:20]} are not a host and a port")
    return host, port


@lru_cache(256)  # every connection of a forward asks the same
def _decide(ports: Ports, host: str, port: int, *, listens: bool) -> Place:
    if listens:
        return ports.to_listen(host, port)
    return ports.to_reach(host, port) if host else ports.to_reach_some()


async def _addresses(running: _Open) -> Sequence[str]:
    """The addresses that may be dialled. Raises OSError, or CallError if a listed name leads where it may not."""
    permit = running.permit
    if permit.place.addresses or not permit.host:
        return permit.place.addresses
    running.resolved = [permit.host] if is_address(permit.host) else await look_up(permit.host)
    running.permit.ports.check_resolved(permit.host, permit.port, running.resolved)
    return running.resolved


def _review(running: _Open, ports: Ports) -> None:
    """End it if it is refused now, or if it is on a network or at an address that it could not reach now."""
    permit, old = running.permit, running.permit.place
    with suppress(CallError):
        ports.check_resolved(permit.host, permit.port, running.resolved)
        place = _decide(ports, permit.host, permit.port, listens=permit.listens)
        if old.in_sandbox and not place.in_sandbox and ports.has_sandbox and not permit.listens:
            place = ports.to_reach_sandbox(permit.host)  # the host's own port has been listed, which takes nothing away
        if place.in_sandbox == old.in_sandbox and {*old.addresses} <= {*place.addresses}:
            running.permit = permit._replace(ports=ports, place=place)
            return
    running.end(_WITHDRAWN)


def _add(counts: Counter[str], caller: Caller, amount: int) -> None:
    counts[caller.address] += amount
    if not counts[caller.address]:
        del counts[caller.address]


def _too_many(count: int) -> str:
    return f"limit: you have {count} forwarded already (forwarded_connections). Close some, or have the owner raise it."
