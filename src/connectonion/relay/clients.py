"""A client's socket at /ws/input: its first frame names a host, and everything after that is passed on unread."""

import asyncio
import math

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.net.websocket import WebSocket
from connectonion.protocol import frames, packets
from connectonion.protocol.frames import Message
from connectonion.relay.ends import End, error_frame, offline
from connectonion.relay.refusal import Refused
from connectonion.relay.routes import Route, Routes

PING_SECONDS = 30


class ClientSocket(End):
    def __init__(self, socket: WebSocket, routes: Routes) -> None:
        super().__init__(socket.writable, math.inf, routes.budget)
        self._socket = socket
        self._routes = routes
        self._held: list[Message] | None = []  # until the host is found
        self._locating: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def receive(self, message: Message) -> None:
        if self._held is None:
            self.forward(message)
            if self._in_flight >= packets.WINDOW and not self._ended:
                self._socket.set_reading(False)
            return
        self._held.append(message)
        if len(self._held) == 1:
            try:
                self._find(_host_named(message))
            except Refused as refusal:
                self.drop(refusal.reason, str(refusal))

    def closed(self) -> None:
        self._routes.clients.discard(self)
        for pending in (self._locating, self._timer):
            if pending:
                pending.cancel()
        self.leave()

    def _find(self, host: str) -> None:
        routes = self._routes
        if len(routes.clients) >= routes.limits.clients:
            raise Refused("too_many_clients", f"limit: the relay is full, with {routes.limits.clients} clients")
        routes.clients.add(self)
        if local := routes.hosts.get(host):
            self._found(host, local.route)
        else:
            self._socket.set_reading(False)
            self._locating = asyncio.create_task(self._locate(host))

    async def _locate(self, host: str) -> None:
        route = await self._routes.locate(host)
        self._socket.set_reading(True)
        if route:
            self._found(host, route)
        else:
            self.drop("host_offline", offline(host))

    def _found(self, host: str, route: Route) -> None:
        self._routes.lobby.leave(self._socket)
        self._routes.metrics.sessions.inc()
        self._socket.limit_messages(self._routes.limits.message_bytes)
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._keep_alive)
        self.join(route.open(host))
        held, self._held = self._held, None
        for message in held or ():
            self.receive(message)

    def _keep_alive(self) -> None:
        """An idle blocking client answers nothing, so it is TCP that finds a dead one. Proxies want traffic too."""
        self._socket.ping()
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._keep_alive)

    def _send(self, message: Message) -> None:
        self._socket.send(message)

    def _credit(self, amount: int) -> None:
        if self._in_flight < packets.WINDOW:
            self._socket.set_reading(True)

    def _hang_up(self, reason: str | None) -> None:
        if reason:
            self._socket.send(error_frame(reason))
        self._socket.close()


def _host_named(message: Message) -> str:
    try:
        host = frames.parse(message).get("to")
    except ProtocolError as error:
        raise Refused("bad_frame", str(error)) from None
    if not isinstance(host, str) or not address.is_address(host):
        raise Refused("bad_frame", "the first frame must name a host's address in `to`")
    return address.parse(host)
