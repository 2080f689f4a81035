"""The host's link to a relay: dial out, announce, and hand each relayed caller to a session."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress

from connectonion.address import Keys
from connectonion.core.errors import ProtocolError
from connectonion.core.text import printable
from connectonion.core.url import Url
from connectonion.net.dial import describe
from connectonion.net.websocket import WebSocket, dial
from connectonion.protocol import announce, frames, packets
from connectonion.protocol.frames import Frame, Message
from connectonion.protocol.websocket import MAX_MESSAGE
from connectonion.server.link import OpenSession
from connectonion.server.relayed import PacketLink, PlainLink, RelayedLink, goodbye

DIAL_SECONDS = 5
QUIET_SECONDS = 2  # a plain relay need not answer ANNOUNCE, so this much silence counts as yes
PING_SECONDS = 15
DEAD_SECONDS = 40
ANNOUNCE_SECONDS = 60
FLUSH_SECONDS = 2
_MAX_BACKOFF_SECONDS = 30
_MAX_ID_LENGTH = 256


class RelayClient:
    def __init__(
        self,
        keys: Keys,
        relay_url: str,
        open_session: OpenSession,
        *,
        endpoints: Callable[[], list[str]],
        name: str,
        log: Callable[[str], None],
    ) -> None:
        self._relay = Url.parse(relay_url).at("")
        self._open_session = open_session
        self._announcement = lambda challenge: announce.build(keys, str(self._relay), endpoints(), name, challenge)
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
            await asyncio.sleep(backoff(time.monotonic() - down_since))

    def _admitted(self) -> None:
        if not self.connected:
            self.connected, self._complained = True, False
            self._log(f"connected to the relay {self._relay}")


def backoff(outage: float) -> float:
    """In step with the outage so far, so a short one ends quickly; jittered, so hosts do not return as one."""
    return min(max(outage / 5, 0.25), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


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
        self._max_message_bytes: int | None = None  # set once the relay has agreed to packets
        self._links: dict[int | str, RelayedLink] = {}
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
            self.closed()

    def receive(self, message: Message) -> None:
        if self._socket is None:
            return  # nothing that precedes our ANNOUNCE can concern us
        with suppress(ProtocolError):  # a plain relay may pass on any client's rubbish, which must harm no other
            if isinstance(message, str):
                self._frame_received(self._socket, frames.parse(message), message)
            elif self._max_message_bytes:
                self._packet_received(self._socket, packets.decode(message), self._max_message_bytes)

    def closed(self) -> None:
        self._gone.set()
        for link in list(self._links.values()):
            link.lost()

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
            if clock() - announced_at >= ANNOUNCE_SECONDS:  # endpoints change, and a plain relay may expect it
                self._announce(socket)
                announced_at = clock()
        return self.refusal or "it closed the connection"

    async def _ends_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._gone.wait()
        return self._gone.is_set()

    async def _flush(self, socket: WebSocket) -> None:
        links = list(self._links.values())
        for link in links:
            link.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_SECONDS):
                for link in links:
                    await link.writable.wait()
                socket.close()
                await self._gone.wait()

    def _announce(self, socket: WebSocket) -> None:
        socket.send(frames.to_text(self._announcement(self._challenge)))

    def _frame_received(self, socket: WebSocket, frame: Frame, text: str) -> None:
        stamp = {name: frame[name] for name in ("session_id", "conn_id") if isinstance(frame.get(name), str)}
        if stamp:
            if all(len(frames.to_text({name: stamp[name]})) <= _MAX_ID_LENGTH for name in stamp):
                self._client_frame_received(socket, frame["type"], stamp, text)
        elif frame["type"] == "ANNOUNCE_CHALLENGE" and self._challenge is None:
            self._challenge = str(frame.get("challenge"))[:_MAX_ID_LENGTH]
            self._announce(socket)
        elif frame["type"] == "ANNOUNCE_OK":
            features = frame.get("relay_features")
            if isinstance(features, list) and announce.PACKETS in features:
                limit = frames.positive(frame.get("max_message_bytes"))
                self._max_message_bytes = int(limit or announce.PLAIN_MESSAGE_BYTES)
            self.refusal = None
            self._admitted()
        elif frame["type"] == "ERROR":
            self._error_received(socket, frames.error_text(frame))

    def _error_received(self, socket: WebSocket, text: str) -> None:
        self.refusal = text
        if not self._links:  # with callers on the link, a plain relay's complaint may be about just one frame
            socket.close()

    def _client_frame_received(self, socket: WebSocket, kind: str, stamp: dict[str, str], text: str) -> None:
        key = stamp.get("conn_id") or stamp.get("session_id", "")
        link = self._links.get(key)
        if kind == "close":
            if link:
                link.lost()
        elif link:
            link.receive(text)
        elif kind in ("SEAL", "CONNECT"):
            link = self._links[key] = PlainLink(socket, stamp, lambda: self._links.pop(key, None))
            link.start(self._open_session)
            link.receive(text)
        elif kind != "ERROR":
            socket.send(goodbye(stamp))

    def _packet_received(self, socket: WebSocket, packet: packets.Packet, max_bytes: int) -> None:
        key = packet.connection
        link = self._links.get(key)
        if packet.kind != packets.OPEN:
            if isinstance(link, PacketLink):
                link.receive_packet(packet)
        elif link is None:
            link = self._links[key] = PacketLink(socket, key, max_bytes, lambda: self._links.pop(key, None))
            link.start(self._open_session)
