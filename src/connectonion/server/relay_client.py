"""The host's link to a relay: dial out, announce, and hand each relayed caller to a session."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from connectonion.address import Keys
from connectonion.core.errors import ProtocolError
from connectonion.core.text import printable
from connectonion.core.url import Url
from connectonion.net.backoff import backoff
from connectonion.net.multiplexer import Multiplexer, Stream
from connectonion.net.tcp import describe
from connectonion.net.websocket import Handler, WebSocket, dial
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame, Message
from connectonion.protocol.relay import (
    PLAIN_MESSAGE_BYTES,
    Challenge,
    RelayRefusal,
    RoutedFrame,
    Welcome,
    announce,
    read_relay_frame,
)
from connectonion.protocol.websocket import MAX_MESSAGE
from connectonion.server.transport import OpenSession

DIAL_SECONDS = 5
QUIET_SECONDS = 2  # a plain relay need not answer ANNOUNCE, so this much silence counts as yes
PING_SECONDS = 15
DEAD_SECONDS = 40
ANNOUNCE_SECONDS = 60
FLUSH_SECONDS = 2
_MAX_BACKOFF_SECONDS = 30
_MAX_QUEUED = 256 << 20  # output waits for `writable`, so only a caller who asks without ever reading gets here
_STAMP_BYTES = 4096


class RelayClient:
    """Keeps a host registered at one relay, and dials again whenever the link is lost."""

    def __init__(
        self,
        keys: Keys,
        relay_url: str,
        open_session: OpenSession,
        *,
        endpoints: list[str],
        name: str,
        log: Callable[[str], None],
    ) -> None:
        self._relay = Url.parse(relay_url).at("")
        self._open_session = open_session
        self._announcement = lambda challenge: announce(keys, str(self._relay), endpoints, name, challenge)
        self._log = log
        self._complained = False
        self.connected = False

    async def run(self) -> None:
        """Stay registered until cancelled; then send what is queued, and hang up."""
        down_since = time.monotonic()
        while True:
            dialled_at = time.monotonic()
            registration = _Registration(self._announcement, self._open_session, self._admitted)
            try:
                problem = await registration.run(self._relay.at("/ws/announce"))
            finally:
                was_connected, self.connected = self.connected, False
            # Two hosts that share a key keep evicting each other, which must not restart the backoff.
            soon_evicted = registration.refusal and time.monotonic() - dialled_at < 2 * _MAX_BACKOFF_SECONDS
            if was_connected and not soon_evicted:
                down_since = time.monotonic()
            if not self._complained:
                self._complained = True
                what = "lost the relay" if was_connected else "cannot use the relay"
                self._log(f"{what} {self._relay}: {printable(problem[:300])}. Trying again until it works.")
            await asyncio.sleep(backoff(time.monotonic() - down_since, 0.25, _MAX_BACKOFF_SECONDS))

    def _admitted(self) -> None:
        if not self.connected:
            self.connected, self._complained = True, False
            self._log(f"connected to the relay {self._relay}")


class _Registration:
    """One socket to the relay, from dialling to its end."""

    def __init__(
        self, announcement: Callable[[str | None], Frame], open_session: OpenSession, admitted: Callable[[], None]
    ) -> None:
        self._announcement = announcement
        self._open_session = open_session
        self._admitted = admitted
        self._socket: WebSocket | None = None
        self._gone = asyncio.Event()
        self._challenge: str | None = None
        self._packets: Multiplexer | None = None  # set once the relay has agreed to packets
        self._plain: dict[str, _PlainStream] = {}
        self.refusal: str | None = None

    async def run(self, url: Url) -> str:
        """Returns why it ended."""
        try:
            socket = self._socket = await dial(url, self, max_size=MAX_MESSAGE, timeout=DIAL_SECONDS)
        except OSError as error:
            return describe(error)
        try:
            return await self._keep_alive(socket)
        except asyncio.CancelledError:
            await self._flush(socket)
            raise
        finally:
            socket.abort()
            self.on_closed()

    def receive(self, message: Message) -> None:
        if self._socket is None:
            return  # nothing that precedes our ANNOUNCE can concern us
        with suppress(ProtocolError):  # a plain relay may pass on any client's rubbish, which must harm no other
            if isinstance(message, str):
                self._frame_received(self._socket, message)
            elif self._packets:
                self._packets.receive(message)

    def on_closed(self) -> None:
        self._gone.set()
        for stream in self._streams():
            stream.abort()

    def _streams(self) -> list[Stream]:
        return [*self._plain.values(), *(self._packets.streams.values() if self._packets else ())]

    async def _keep_alive(self, socket: WebSocket) -> str:
        clock = asyncio.get_running_loop().time
        self._announce(socket)
        announced_at = clock()
        if not await self._ends_within(QUIET_SECONDS) and self._challenge is None and not self.refusal:
            self._admitted()
        while not await self._ends_within(PING_SECONDS):
            if clock() - socket.heard_at > DEAD_SECONDS:
                return "it stopped answering"
            socket.ping()
            if clock() - announced_at >= ANNOUNCE_SECONDS:  # a plain relay may expect it to be repeated
                self._announce(socket)
                announced_at = clock()
        return self.refusal or "it closed the connection"

    async def _ends_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._gone.wait()
        return self._gone.is_set()

    async def _flush(self, socket: WebSocket) -> None:
        streams = self._streams()
        for stream in streams:
            stream.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                for stream in streams:
                    await stream.empty.wait()
                socket.close()
                await self._gone.wait()

    def _announce(self, socket: WebSocket) -> None:
        socket.send(frames.to_text(self._announcement(self._challenge)))

    def _frame_received(self, socket: WebSocket, text: str) -> None:
        match read_relay_frame(text):
            case RoutedFrame() as frame:
                self._stamped_received(socket, frame, text)
            case Challenge(nonce) if self._challenge is None:
                self._challenge = nonce
                self._announce(socket)
            case Welcome(limit):
                if limit and not self._packets:
                    self._packets = Multiplexer(socket.send, socket.writable, lambda new: self._accept(new, limit))
                self.refusal = None
                self._admitted()
            case RelayRefusal(message):
                self.refusal = message
                if not self._streams():  # with callers on the link, a plain relay may mean just one of their frames
                    socket.close()

    def _stamped_received(self, socket: WebSocket, frame: RoutedFrame, text: str) -> None:
        key = frame.stamp.get("conn_id") or frame.stamp.get("session_id", "")
        if frame.type == "close":
            if stream := self._plain.pop(key, None):
                stream.abort()
        elif stream := self._plain.get(key):
            stream.deliver(text)
        elif frame.type in ("SEAL", "CONNECT"):
            stream = self._plain[key] = _PlainStream(socket, frame.stamp, lambda: self._plain.pop(key, None))
            self._accept(stream, PLAIN_MESSAGE_BYTES - _STAMP_BYTES)
            stream.deliver(text)
        elif frame.type != "ERROR":
            socket.send(_goodbye(frame.stamp))

    def _accept(self, stream: Stream, max_message_bytes: int) -> None:
        _RelayedTransport(stream, max_message_bytes).start(self._open_session)


class _PlainStream(Stream):
    """A caller behind a relay that speaks only upstream's protocol."""

    def __init__(self, socket: WebSocket, stamp: dict[str, str], forget: Callable[[], object]) -> None:
        super().__init__(socket.writable, math.inf)
        self._socket, self._stamp, self._forget = socket, stamp, forget

    def _transmit(self, message: Message) -> None:
        self._socket.send(_stamped(frames.parse(message), self._stamp))

    def _hang_up(self, refusal: RelayRefusal | None) -> None:
        if self._forget():  # or else the caller left first
            self._socket.send(_goodbye(self._stamp))


def _goodbye(stamp: dict[str, str]) -> str:
    """A plain relay cannot be told to close a client's socket, but every client gives up on an unsealed ERROR."""
    return _stamped(frames.error("the host closed the connection"), stamp)


def _stamped(frame: Frame, stamp: dict[str, str]) -> str:
    # Where the relay routes by conn_id, a frame's own session_id is its conversation's and must stay.
    return frames.to_text(stamp | frame if "conn_id" in stamp else frame | stamp)


class _RelayedTransport:
    """A relayed caller's stream, as the transport of a session."""

    source = "relay"

    def __init__(self, stream: Stream, max_message_bytes: int) -> None:
        self._stream = stream
        self._limit = math.inf
        self.carries_binary = not isinstance(stream, _PlainStream)
        self.max_message_bytes = max_message_bytes
        self.writable = stream.empty

    def start(self, open_session: OpenSession) -> None:
        self._stream.handler = self  # first, so that a session which closes at once is told
        self._session: Handler = open_session(self)

    @property
    def heard_at(self) -> float:
        return self._stream.heard_at

    def limit_messages(self, size: int) -> None:
        self._limit = size

    def send(self, message: Message) -> None:
        self._stream.send(message)
        if self._stream.queued > _MAX_QUEUED:
            self._stream.abort(RelayRefusal("limit: too much output waits for this caller", "LIMIT"))

    def close(self) -> None:
        self._stream.close()

    def receive(self, message: Message) -> None:
        self._stream.acknowledge(message)
        if len(message) > self._limit:
            reason = f"limit: a message of {len(message)} bytes is over the {self._limit} that this host takes"
            self.send(frames.to_text(frames.error(reason, "LIMIT")))
            self.close()
            return
        try:
            self._session.receive(message)
        except Exception as error:  # this must end one caller, and not all who share the relay's socket
            asyncio.get_running_loop().call_exception_handler({"message": "a session failed", "exception": error})
            self.close()

    def sent(self, message: Message) -> None:
        """A session needs no word of each message: it waits on `writable`."""

    def on_closed(self, refusal: RelayRefusal | None) -> None:
        asyncio.get_running_loop().call_soon(lambda: self._session.on_closed())  # as a socket does: not inside `close`
