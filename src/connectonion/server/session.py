"""One caller's connection, direct or relayed: it unseals frames and hands each to the part that may see it."""

import asyncio
import logging

from connectonion.core.calls import Caller
from connectonion.core.errors import ProtocolError
from connectonion.protocol import frames, signing
from connectonion.protocol.frames import Chunk, Frame, Message
from connectonion.protocol.handshake import UNSEALED
from connectonion.server.bundler import Bundler
from connectonion.server.exchange import Exchanges
from connectonion.server.greeting import Greeting
from connectonion.server.link import Link
from connectonion.server.state import HostState

_log = logging.getLogger("connectonion")
_NEVER_SIGNED = ("PING", "PONG", "CONNECT", "SESSION_STATUS", "ONBOARD_SUBMIT")
_MISSED_KEEPALIVES = 3


class Session:
    def __init__(self, host: HostState, link: Link) -> None:
        self.host, self.link = host, link
        self.channel = UNSEALED
        self.caller: Caller | None = None  # None until it is let in, and a stranger reaches only the greeting
        self.signs_commands = False
        self.is_closed = False
        self.exchanges = Exchanges(self)
        self._keepalive: asyncio.TimerHandle | None = None
        self._bundler = Bundler(self._transmit)
        self._greeting = Greeting(self)
        host.sessions.add(self)

    def send(self, frame: Frame | Chunk) -> None:
        if self.is_closed:
            return
        if self.channel.extended:
            self._bundler.add(frames.encode(frame))
        else:
            self._transmit(frames.encode(frame))

    def flush(self) -> None:
        """Send now what would have left at the end of this turn of the loop."""
        self._bundler.flush()

    def fits(self, frame: Frame) -> bool:
        """Whether this caller, and the way to it, can take a frame that may be large."""
        limit = 256 << 20 if self.channel.peer or self.signs_commands else 1 << 20  # upstream 1.9 and 1.3
        size = len(frames.encode(frame))
        on_the_wire = size * 4 // 3 if self.channel.peer else size
        return on_the_wire + 1024 <= min(limit, self.link.max_message_bytes or limit)

    def close(self, reason: str | None = None, code: str | None = None) -> None:
        if reason:
            self.send(frames.error(reason, code))
        self.flush()
        self.closed()
        self.link.close()

    def closed(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self.host.sessions.discard(self)
        self.host.lobby.leave(self)
        if self._keepalive:
            self._keepalive.cancel()
        self.exchanges.cancel_all()
        self.host.turns.detach(self)

    def receive(self, message: Message) -> None:
        if self.is_closed:
            return
        try:
            plain = self.channel.seal.unwrap(message)
        except ProtocolError as error:
            self.flush()
            self.link.send(frames.to_text(frames.error(str(error))))
            self.close()
            return
        try:
            if plain is not None:
                self._handle(frames.decode(plain), len(plain))
        except ProtocolError as error:
            self.send(frames.error(str(error)))
        except Exception:
            _log.exception("a frame could not be handled")  # one caller's frame must not end a relay's whole link
            self.close("the host failed on that frame; its log says why")

    def admit(self, caller: Caller, connect: Frame) -> None:
        """The end of the greeting."""
        limits = self.host.settings.limits
        self.caller = caller
        self.host.lobby.leave(self)
        self.link.limit_messages(3 * limits.request_bytes + (1 << 20))  # a signed request is doubled, then base64
        fields: Frame = {"type": "CONNECTED"}
        if self.channel.extended:
            largest = (self.link.max_message_bytes or 1 << 40) * 3 // 4 - 1024
            fields |= {"request_bytes": min(limits.request_bytes, largest), "keepalive": limits.keepalive_seconds}
        self.host.turns.attach(self, connect, fields)
        self._await_keepalive()

    def still_admitted(self) -> Caller | None:
        """Ask trust again. A caller who was removed or blocked loses the connection and its running calls."""
        if self.caller:
            address = self.caller.address
            self.caller = self.host.trust.admit(address)
            if self.caller is None:
                self.close(self.host.trust.refusal(address), "REVOKED")
        return self.caller

    def _transmit(self, plain: bytes) -> None:
        self.link.send(self.channel.seal.wrap(plain))

    def _handle(self, frame: Frame | Chunk, size: int) -> None:
        if self.caller is None:
            self._greeting.receive(frame)
        elif isinstance(frame, Chunk):
            self.exchanges.feed(frame)
        elif frame["type"] in _NEVER_SIGNED:
            if frame["type"] == "PING":
                self.send({"type": "PONG"})
            elif frame["type"] == "CONNECT":
                raise ProtocolError("this connection is already authenticated")
        else:
            if self.signs_commands:
                frame, size = self._open_command(frame, self.caller), size // 2
            if not self.exchanges.receive(frame, size) and not self.host.turns.receive(self, frame, size):
                raise ProtocolError(f"unknown message type: {frame['type'][:80]!r}")

    def _open_command(self, frame: Frame, caller: Caller) -> Frame:
        try:
            command = signing.open_command(frame, caller.address, self.host.address)
            if self.channel.peer is None and self.host.replays.is_replay(frame["signature"]):
                raise ProtocolError("signed command already used")
        except ProtocolError as error:
            raise ProtocolError(f"unauthorized: {error}") from None
        return command

    def _await_keepalive(self) -> None:
        interval = self.host.settings.limits.keepalive_seconds
        self._keepalive = asyncio.get_running_loop().call_later(interval, self._check_alive, interval)

    def _check_alive(self, interval: float) -> None:
        # Only our own clients always answer; for the others, a PING that TCP cannot deliver ends the socket.
        silent_for = asyncio.get_running_loop().time() - self.link.heard_at
        if self.channel.extended and silent_for > (_MISSED_KEEPALIVES - 0.5) * interval:
            self.close(f"the host heard nothing from you for {silent_for:.0f} s")
        else:
            self.send({"type": "PING"})
            self._await_keepalive()
