"""A client's socket at /ws/input: its first frame names a host, and everything after that is passed on unread."""

import asyncio
import math

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.net.multiplexer import Stream
from connectonion.net.websocket import WebSocket
from connectonion.protocol import frames
from connectonion.protocol.frames import Message
from connectonion.protocol.relay import WINDOW, RelayRefusal, offline
from connectonion.relay.limits import too_large
from connectonion.relay.state import HostRoute, RelayState

PING_SECONDS = 30


class ClientStream(Stream):
    """A client's whole socket, as a stream. To slow the client down, the relay stops reading the socket."""

    def __init__(self, socket: WebSocket, state: RelayState) -> None:
        super().__init__(socket.writable, math.inf)
        self._socket = socket
        self._state = state
        self._early: list[Message] | None = []  # what arrives before the host is found
        self._locating: asyncio.Task[None] | None = None
        self._ping_timer: asyncio.TimerHandle | None = None

    def receive(self, message: Message) -> None:
        if self._early is None:
            self.deliver(message)
            if self.unacknowledged >= WINDOW and not self.closing:
                self._socket.set_reading(False)
            return
        self._early.append(message)
        if len(self._early) == 1:
            try:
                self._find(_host_named(message))
            except ProtocolError as error:
                self.abort(self._state.metrics.refusal("bad_frame", str(error)))

    def on_closed(self) -> None:
        self._state.clients.discard(self)
        for pending in (self._locating, self._ping_timer):
            if pending:
                pending.cancel()
        self.abort()

    def _find(self, host: str) -> None:
        state, most = self._state, self._state.limits.clients
        if len(state.clients) >= most:
            self.abort(state.metrics.refusal("too_many_clients", f"limit: the relay is full, with {most} clients"))
            return
        state.clients.add(self)
        if local := state.hosts.get(host):
            self._found(host, local.route)
        else:
            self._socket.set_reading(False)
            self._locating = asyncio.create_task(self._locate(host))

    async def _locate(self, host: str) -> None:
        route = await self._state.locate(host)
        self._socket.set_reading(True)
        if route:
            self._found(host, route)
        else:
            self.abort(self._state.metrics.refusal("host_offline", offline(host).message))

    def _found(self, host: str, route: HostRoute) -> None:
        self._state.unauthenticated.leave(self._socket)
        self._state.metrics.sessions.inc()
        self._socket.limit_messages(self._state.limits.message_bytes)
        self._ping_timer = self._loop.call_later(PING_SECONDS, self._ping)
        join(self, route.open(host), self._state)
        early, self._early = self._early, None
        for message in early or ():
            self.receive(message)

    def _ping(self) -> None:
        """Ping, so that proxies keep the socket open and TCP finds a dead client. An idle one need not answer."""
        self._socket.ping()
        self._ping_timer = self._loop.call_later(PING_SECONDS, self._ping)

    def _transmit(self, message: Message) -> None:
        self._socket.send(message)

    def _give_credit(self, amount: int) -> None:
        if self.unacknowledged < WINDOW:
            self._socket.set_reading(True)

    def _hang_up(self, refusal: RelayRefusal | None) -> None:
        if refusal:
            self._socket.send(refusal.encode())
        self._socket.close()


def _host_named(message: Message) -> str:
    host = frames.parse(message).get("to")
    if not isinstance(host, str) or not address.is_address(host):
        raise ProtocolError("the first frame must name a host's address in `to`")
    return address.parse(host)


def join(client: Stream, host: Stream, state: RelayState) -> None:
    """Forward each stream's messages to the other, until either ends."""
    client.handler, host.handler = _Forwarder(client, host, state), _Forwarder(host, client, state)


class _Forwarder:
    """One direction of a session. A message is acknowledged only once it has been sent on."""

    def __init__(self, source: Stream, target: Stream, state: RelayState) -> None:
        self._source, self._target, self._state = source, target, state

    def receive(self, message: Message) -> None:
        limits = self._state.limits
        if len(message) > limits.message_bytes:
            self._drop("too_large", too_large(len(message), limits.message_bytes))
        elif self._source.unacknowledged > limits.buffer_bytes + limits.message_bytes:
            self._drop("slow_reader", f"limit: the relay holds at most {limits.buffer_bytes} bytes for a slow reader")
        else:
            self._state.metrics.bytes.inc(len(message))
            self._target.send(message)
            if self._target.queued:
                self._state.budget.watch(self)

    def sent(self, message: Message) -> None:
        self._target.acknowledge(message)  # a message sent to the source had come from the target

    def on_closed(self, refusal: RelayRefusal | None) -> None:
        self._target.close(refusal)

    @property
    def held_bytes(self) -> int:
        return self._target.queued

    def shed(self) -> None:
        self._drop("out_of_buffer", "limit: the relay's buffers are full, and this connection held the most")

    def _drop(self, reason: str, message: str) -> None:
        """End the session at both ends. Skipping just one message would leave a hole in the stream."""
        refusal = self._state.metrics.refusal(reason, message)
        self._source.abort(refusal)
        self._target.abort(refusal)
