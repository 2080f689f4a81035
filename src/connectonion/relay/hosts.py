"""A host's socket at /ws/announce: prove the address, then carry its clients' sessions."""

import asyncio
import math
import time
import uuid

from connectonion.core.errors import ProtocolError
from connectonion.net.multiplexer import Multiplexer, Stream
from connectonion.net.websocket import WebSocket
from connectonion.protocol import frames, signing
from connectonion.protocol.frames import Frame, Message
from connectonion.protocol.relay import (
    CONN_ID,
    PACKETS,
    Announcement,
    Challenge,
    RelayRefusal,
    Welcome,
    offline,
)
from connectonion.relay.admission import check_relay_named
from connectonion.relay.limits import DropError, too_large
from connectonion.relay.state import HostRoute, RelayState

PING_SECONDS = 20
DEAD_SECONDS = 70
_RELAYS_OWN = ("close", "ERROR", "ANNOUNCE_OK")  # never passed on from a client, as a plain host would obey them
_MAX_ID_LENGTH = 200


class HostLink:
    """One host's connection to this relay."""

    def __init__(self, socket: WebSocket, state: RelayState, local_names: set[tuple[str, int]]) -> None:
        self._socket = socket
        self._state = state
        self._local_names = local_names
        self._challenge: str | None = None
        self._address = ""
        self._endpoints: list[str] = []
        self._streams: Multiplexer | PlainMultiplexer | None = None
        self._since = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self.timestamp = 0.0

    @property
    def challenged(self) -> bool:
        return self._challenge is not None

    @property
    def route(self) -> HostRoute:
        assert self._streams
        return HostRoute(self._endpoints, self._streams.open)

    @property
    def age(self) -> float:
        return time.monotonic() - self._since

    def receive(self, message: Message) -> None:
        streams = self._streams
        try:
            if not isinstance(message, str):
                if not isinstance(streams, Multiplexer):
                    raise ProtocolError("expected a JSON frame")
                streams.receive(message)
                return
            frame = frames.parse(message)
            if streams is None or frame["type"] == "ANNOUNCE":
                self._announced(Announcement.verify(frame))
            elif isinstance(streams, PlainMultiplexer):
                streams.receive(frame, message)
        except DropError as error:
            self.drop(error)
        except ProtocolError as error:
            self.drop(DropError("bad_frame" if streams else "bad_announce", str(error)))

    def drop(self, error: DropError) -> None:
        self._socket.send(self._state.metrics.refusal(error.reason, str(error)).encode())
        self._socket.close()
        self.on_closed()

    def on_closed(self) -> None:
        self._state.remove(self._address, self)
        if self._timer:
            self._timer.cancel()
        if self._streams:
            self._streams.lost()

    def _announced(self, announcement: Announcement) -> None:
        if self._streams and announcement.address != self._address:
            raise DropError("bad_announce", "one connection announces one address")
        self._check_allowed(announcement.address)
        if self.challenged:
            self._check_answer(announcement)
            announcement = announcement._replace(timestamp=int(time.time()))  # it is fresh, whatever its clock says
        elif self._streams is None and PACKETS in announcement.features:
            self._challenge = signing.nonce()
            self._socket.send(Challenge(self._challenge).encode())
            return
        else:
            self._check_unchallenged(announcement)
        self._endpoints, self.timestamp = announcement.endpoints, announcement.timestamp
        if self._streams is None:
            self._register(announcement)
        self._socket.send(Welcome(self._state.limits.message_bytes if self.challenged else None).encode())

    def _check_allowed(self, address: str) -> None:
        if address not in self._state.allowed:
            raise DropError("not_allowed", f"this relay serves only listed hosts. Its owner can add: --allow {address}")

    def _check_answer(self, announcement: Announcement) -> None:
        if announcement.challenge != self._challenge:
            raise DropError("replayed_announce", "this ANNOUNCE does not answer the challenge")
        if self._state.names:  # otherwise another relay could have one of its own hosts sign our challenge
            check_relay_named(announcement, self._state.names | self._local_names)

    def _check_unchallenged(self, announcement: Announcement) -> None:
        """A new link needs an ANNOUNCE that is not a replay. A link that is registered already may repeat one."""
        state = self._state
        signing.check_clock(announcement.timestamp)
        if CONN_ID not in announcement.features:  # without it, a client could pass for another by its session_id
            raise DropError("bad_announce", f"this relay needs a host that offers {CONN_ID}: upstream 1.9 or later")
        check_relay_named(announcement, state.names | self._local_names)
        holder = state.hosts.get(announcement.address)
        overtaken = holder is not None and holder.timestamp > announcement.timestamp
        if not overtaken and state.replays.record(announcement.address, announcement.timestamp, announcement.signature):
            if state.directory:
                state.directory.share(announcement)
        elif self._streams is None:
            raise DropError("replayed_announce", "this ANNOUNCE was already used, or a newer one was")

    def _register(self, announcement: Announcement) -> None:
        state, socket = self._state, self._socket
        if self.challenged:
            self._streams = Multiplexer(socket.send, socket.writable)
        else:
            self._streams = PlainMultiplexer(socket, state)
        self._address, self._since = announcement.address, time.monotonic()
        state.add(self._address, self)
        state.unauthenticated.leave(socket)
        # Above the limit for a message, so that one too large costs its own session and not the whole link.
        socket.limit_messages(state.limits.message_bytes + state.limits.buffer_bytes)
        self._timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._keep_alive)

    def _keep_alive(self) -> None:
        loop = asyncio.get_running_loop()
        silence = loop.time() - self._socket.heard_at
        try:
            self._check_allowed(self._address)
            if silence > DEAD_SECONDS:
                raise DropError("dead_host", f"nothing was heard from this host for {silence:.0f} s")
        except DropError as error:
            self.drop(error)
            return
        if silence >= PING_SECONDS:
            self._socket.ping()  # not a PING frame, on which upstream's hosts abandon the link
        self._timer = loop.call_later(PING_SECONDS, self._keep_alive)


class PlainMultiplexer:
    """The streams to a host that speaks only upstream's protocol: JSON frames, each stamped with whose it is."""

    def __init__(self, socket: WebSocket, state: RelayState) -> None:
        self.socket, self.state = socket, state
        self.streams: dict[str, _StampedStream] = {}  # by conn_id

    def open(self, host: str) -> Stream:
        conn_id = uuid.uuid4().hex
        self.streams[conn_id] = _StampedStream(self, host, conn_id)
        return self.streams[conn_id]

    def receive(self, frame: Frame, text: str) -> None:
        if isinstance(conn_id := frame.get(CONN_ID), str) and (stream := self.streams.get(conn_id)):
            stream.deliver(text)

    def lost(self) -> None:
        streams, self.streams = self.streams, {}
        for stream in streams.values():
            stream.abort(offline(stream.host))


class _StampedStream(Stream):
    """One client's stream to a plain host. Each frame gets the relay's id for the client, and its first session_id."""

    def __init__(self, link: PlainMultiplexer, host: str, conn_id: str) -> None:
        super().__init__(link.socket.writable, math.inf)
        self._link, self.host, self._conn_id = link, host, conn_id
        self._stamp: dict[str, str] = {}

    def _transmit(self, message: Message) -> None:
        try:
            if not isinstance(message, str):
                raise ProtocolError("this host takes only JSON frames")
            frame = frames.parse(message)
            self._stamp = self._stamp or {CONN_ID: self._conn_id, "session_id": _session_id(frame)}
            text = frames.to_text(frame | self._stamp)
        except (ProtocolError, RecursionError) as error:
            self._drop("bad_frame", str(error))
            return
        if len(text) > (limit := self._link.state.limits.message_bytes):
            self._drop("too_large", too_large(len(text), limit))
        elif frame["type"] not in _RELAYS_OWN:
            self._link.socket.send(text)

    def _drop(self, reason: str, message: str) -> None:
        self.abort(self._link.state.metrics.refusal(reason, message))

    def _hang_up(self, refusal: RelayRefusal | None) -> None:
        if self._link.streams.pop(self._conn_id, None) and self._stamp:
            self._link.socket.send(frames.to_text({"type": "close", **self._stamp}))


def _session_id(first: Frame) -> str:
    wanted = first.get("session_id")
    return wanted if isinstance(wanted, str) and 0 < len(wanted) <= _MAX_ID_LENGTH else str(uuid.uuid4())
