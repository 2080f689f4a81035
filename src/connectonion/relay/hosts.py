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
    PLAIN_MESSAGE_BYTES,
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
_REUSE_SECONDS = 0.2  # a plain host can lose a CONNECT that comes right behind the close of the same session
_CLAIM_TRIES = 10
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
            if isinstance(message, bytes):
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
            self._streams = PlainMultiplexer(socket, state, conn_id=CONN_ID in announcement.features)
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

    def __init__(self, socket: WebSocket, state: RelayState, *, conn_id: bool) -> None:
        self.socket = socket
        self.metrics = state.metrics
        self.key = "conn_id" if conn_id else "session_id"  # the field by which the host tells its callers apart
        self.message_bytes = state.limits.message_bytes if conn_id else PLAIN_MESSAGE_BYTES
        self.streams: set[_StampedStream] = set()
        self.by_key: dict[str, _StampedStream] = {}

    def open(self, host: str) -> Stream:
        return _StampedStream(self, host)

    def receive(self, frame: Frame, text: str) -> None:
        key = frame.get(self.key)
        if isinstance(key, str):
            stream = self.by_key.get(key)
        else:
            session = frame.get("session_id")
            sharing = [stream for stream in self.streams if stream.stamp and stream.stamp["session_id"] == session]
            stream = sharing[0] if len(sharing) == 1 else None  # a client may pick another's session_id
        if stream:
            stream.deliver(text)

    def lost(self) -> None:
        streams, self.streams, self.by_key = self.streams, set(), {}
        for stream in streams:
            stream.abort(offline(stream.host))


class _StampedStream(Stream):
    """One client's stream to a plain host, whose frames the relay stamps with the client's id.

    It sends nothing while another stream has that id, since the host would take it for that authenticated client.
    """

    def __init__(self, link: PlainMultiplexer, host: str) -> None:
        super().__init__(link.socket.writable, window=0)
        self._link = link
        self.host = host
        self.stamp: dict[str, str] = {}
        link.streams.add(self)

    def send(self, message: Message) -> None:
        super().send(message)
        if self.stamp:
            return
        try:
            wanted = frames.parse(message).get("session_id")
        except ProtocolError as error:
            self._drop("bad_frame", str(error))
            return
        if not isinstance(wanted, str) or not 0 < len(wanted) <= _MAX_ID_LENGTH:
            wanted = str(uuid.uuid4())
        self.stamp = {self._link.key: uuid.uuid4().hex, "session_id": wanted}
        self._claim(_CLAIM_TRIES)

    def _claim(self, tries: int) -> None:
        if self.closing:
            self.abort()
        elif self._link.by_key.setdefault(self.stamp[self._link.key], self) is self:
            self.add_credit(math.inf)
        elif tries:  # most likely the same client, whose last socket is just closing
            self._loop.call_later(_REUSE_SECONDS, self._claim, tries - 1)
        else:
            self._drop("session_in_use", "that session_id is in use on another connection")

    def _transmit(self, message: Message) -> None:
        try:
            if isinstance(message, bytes):
                raise ProtocolError("this host takes only JSON frames")
            frame = frames.parse(message)
            frame.pop("conn_id", None)
            text = frames.to_text(frame | self.stamp)
        except (ProtocolError, RecursionError) as error:
            self._drop("bad_frame", str(error))
            return
        if len(text) > self._link.message_bytes:
            self._drop("too_large", too_large(len(text), self._link.message_bytes))
        elif frame["type"] not in _RELAYS_OWN:
            self._link.socket.send(text)

    def _drop(self, reason: str, message: str) -> None:
        self.abort(self._link.metrics.refusal(reason, message))

    def _hang_up(self, refusal: RelayRefusal | None) -> None:
        link = self._link
        link.streams.discard(self)
        key = self.stamp.get(link.key, "")
        if link.by_key.get(key) is self:
            link.socket.send(frames.to_text({"type": "close", **self.stamp}))
            self._loop.call_later(_REUSE_SECONDS, link.by_key.pop, key)
