"""A host's socket at /ws/announce: prove the address, then carry its clients' sessions."""

import asyncio
import time

from connectonion.core.errors import ProtocolError
from connectonion.net.websocket import WebSocket
from connectonion.protocol import announce, frames, packets, signing
from connectonion.protocol.announce import Announcement
from connectonion.protocol.frames import Frame, Message
from connectonion.relay.admission import check_relay_named
from connectonion.relay.ends import PacketLine, error_frame
from connectonion.relay.plain import PlainLine
from connectonion.relay.refusal import Refused
from connectonion.relay.routes import Route, Routes

PING_SECONDS = 20
DEAD_SECONDS = 70


class HostSocket:
    def __init__(self, socket: WebSocket, routes: Routes, local_names: set[tuple[str, int]]) -> None:
        self._socket = socket
        self._routes = routes
        self._local_names = local_names
        self._challenge: str | None = None
        self._address = ""
        self._endpoints: list[str] = []
        self._line: PacketLine | PlainLine | None = None
        self._since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self.timestamp = 0.0

    @property
    def challenged(self) -> bool:
        return self._challenge is not None

    @property
    def route(self) -> Route:
        assert self._line
        return Route(self._endpoints, self._line.open)

    @property
    def age(self) -> float:
        return time.monotonic() - self._since

    def receive(self, message: Message) -> None:
        line = self._line
        try:
            if isinstance(message, bytes):
                if not isinstance(line, PacketLine):
                    raise ProtocolError("expected a JSON frame")
                line.dispatch(packets.decode(message))
                return
            frame = frames.parse(message)
            if line is None or frame["type"] == "ANNOUNCE":
                self._announced(announce.verify(frame))
            elif isinstance(line, PlainLine):
                line.dispatch(frame, message)
        except ProtocolError as error:
            self.refuse(Refused("bad_frame" if line else "bad_announce", str(error)))
        except Refused as refusal:
            self.refuse(refusal)

    def refuse(self, refusal: Refused) -> None:
        self._routes.metrics.count_drop(refusal.reason)
        self._socket.send(error_frame(str(refusal)))
        self._socket.close()
        self.closed()

    def closed(self) -> None:
        self._routes.remove(self._address, self)
        if self._timer:
            self._timer.cancel()
        if self._line:
            self._line.close()

    def _announced(self, announcement: Announcement) -> None:
        if self._line and announcement.address != self._address:
            raise Refused("bad_announce", "one connection announces one address")
        self._check_allowed(announcement.address)
        if self._challenge is None and (self._line or announce.PACKETS not in announcement.features):
            self._check_unchallenged(announcement)
        elif self._challenge is None:
            self._challenge = signing.nonce()
            self._socket.send(frames.to_text({"type": "ANNOUNCE_CHALLENGE", "challenge": self._challenge}))
            return
        elif announcement.challenge != self._challenge:
            raise Refused("replayed_announce", "this ANNOUNCE does not answer the challenge")
        elif self._routes.names:  # or another relay could pass our challenge on to its own host
            check_relay_named(announcement, self._routes.names | self._local_names)
        self._endpoints, self.timestamp = announcement.endpoints, announcement.timestamp
        if self._line is None:
            self._register(announcement)
        self._socket.send(frames.to_text(self._welcome()))

    def _check_allowed(self, address: str) -> None:
        if address not in self._routes.allowed:
            raise Refused("not_allowed", f"this relay serves only listed hosts. Its owner can add: --allow {address}")

    def _check_unchallenged(self, announcement: Announcement) -> None:
        routes = self._routes
        check_relay_named(announcement, routes.names | self._local_names)
        holder = routes.hosts.get(announcement.address)
        overtaken = holder is not None and holder.timestamp > announcement.timestamp
        if not overtaken and routes.ledger.record(announcement.address, announcement.timestamp, announcement.signature):
            if routes.directory:
                routes.directory.share(announcement)
        elif self._line is None:
            raise Refused("replayed_announce", "this ANNOUNCE was already used, or a newer one was")

    def _register(self, announcement: Announcement) -> None:
        routes, socket = self._routes, self._socket
        if self.challenged:
            self._line = PacketLine(socket.send, socket.writable, routes.budget)
        else:
            self._line = PlainLine(socket, routes.budget, conn_id=announce.CONN_ID in announcement.features)
        self._address, self._since = announcement.address, time.monotonic()
        routes.add(self._address, self)
        routes.lobby.leave(socket)
        # Above the limit for a message, so that one too large costs its own session and not the whole link.
        socket.limit_messages(routes.limits.message_bytes + routes.limits.buffer_bytes)
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._keep_alive)

    def _welcome(self) -> Frame:
        if not self.challenged:
            return {"type": "ANNOUNCE_OK"}
        limit = self._routes.limits.message_bytes
        return {"type": "ANNOUNCE_OK", "relay_features": [announce.PACKETS], "max_message_bytes": limit}

    def _keep_alive(self) -> None:
        loop = asyncio.get_running_loop()
        silence = loop.time() - self._socket.heard_at
        try:
            self._check_allowed(self._address)
            if silence > DEAD_SECONDS:
                raise Refused("dead_host", f"nothing was heard from this host for {silence:.0f} s")
        except Refused as refusal:
            self.refuse(refusal)
            return
        if silence >= PING_SECONDS:
            self._socket.ping()  # not a PING frame, on which upstream's hosts abandon the link
        self._timer = loop.call_later(PING_SECONDS, self._keep_alive)
