"""The caller's end of a connection. `protocol/connection.py` has the states."""

import time
from functools import partial
from typing import TYPE_CHECKING

from connectonion.address import Keys
from connectonion.core.errors import CODES, ConnectError, ProtocolError
from connectonion.protocol import frames, handshake, messages, signing
from connectonion.protocol.channel import ClientChannel
from connectonion.protocol.connection import Connection, Resume
from connectonion.protocol.frames import Data, Frame, Message
from connectonion.protocol.messages import (
    STDIN_EXTENSION,
    Connected,
    Credit,
    Error,
    Position,
    Result,
    Taken,
    TurnEvent,
)

if TYPE_CHECKING:
    from connectonion.protocol.compat import UpstreamHost

_NEEDS_ONBOARDING = (  # it starts as upstream's does, since scripts look for that
    "agent requires onboarding — this host does not know you. With an invite, run `co join TOKEN`, or run input() once "
    "to onboard. Or its owner can let you in with: co trust add "
)
_TOO_OLD_FOR_STDIN = "this host is too old to take it unasked (upgrade connectonion-exec there, or try -i)"

_EARLY_CALLS, _EARLY_BYTES = 32, 4 << 10  # what a client sends before CONNECTED, well inside a host's limits
_FOR_A_CHANNEL = (Data, Result, Credit, Taken, Position)
_MIN_WINDOW = 4 << 20
_TARGET_BYTES_PER_SECOND = 200e6


class ClientConnection(Connection):
    """The caller's end. `receive` raises ConnectError or ProtocolError when the connection cannot go on."""

    def __init__(self, keys: Keys, host: str) -> None:
        super().__init__()
        self.channels: dict[str, ClientChannel] = {}  # those whose request has left, until their result comes
        self.connected: Connected | None = None
        self.offer: Frame | None = None  # ONBOARD_REQUIRED, if there were no credentials to answer it with
        self.last_error: Error | None = None  # which may explain why the host hangs up next
        self._keys, self._host = keys, host
        self._seal_offer: handshake.SealOffer | None = None
        self._credentials: Frame | None = None
        self._upstream: UpstreamHost | None = None
        self._waiting: list[ClientChannel] = []
        self._feeding: list[ClientChannel] = []  # the channels that have stdin
        self._early_calls = 0
        self._window: int | None = None

    @property
    def has_output(self) -> bool:
        """False if `outgoing` is sure to have nothing."""
        return bool(self._ready) or any(channel.has_stdin_to_send for channel in self._feeding)

    def offer_seal(self) -> None:
        self._advance("SEAL")
        self._seal_offer = handshake.SealOffer(self._keys, self._host)
        self._queue(frames.encode(self._seal_offer.hello))

    def authenticate(self, resume: Resume, credentials: Frame | None = None, round_trip: float = 0) -> None:
        """Send CONNECT. `credentials` are an invite code or a payment, for a host that does not know this caller."""
        self._advance("CONNECT")
        self._credentials = credentials
        if self._peer_is_ours:
            # Enough to fill the link, and no more: whatever is on its way delays the small calls behind it.
            self._window = min(messages.MAX_WINDOW, max(_MIN_WINDOW, int(round_trip * _TARGET_BYTES_PER_SECOND)))
            # Our own hosts take calls right behind CONNECT, which saves a cold call one round trip.
            self._early_calls = 0 if credentials else _EARLY_CALLS
        else:
            from connectonion.protocol.compat import UpstreamHost

            self._upstream = UpstreamHost(self._keys, self._host, resume.input_id)
        code = credentials.get("invite_code") if credentials and self._peer_is_ours else None
        fields = {name: value for name, value in resume._asdict().items() if value}
        self._queue(frames.encode(fields | handshake.connect_frame(self._keys, self._host, self.agreement, code)))

    def open(self, channel: ClientChannel) -> None:
        """Send a call's request now, or once the host has let this caller in."""
        if channel.request.offered and STDIN_EXTENSION not in self.agreement.accepted:
            channel.do_without_stdin(_TOO_OLD_FOR_STDIN)
        if channel.is_finished:
            return
        if self.state != "OPEN" and not self._early_calls:
            self._waiting.append(channel)
            return
        request = channel.request_now(self._window)
        try:
            for needed in (request.extension, request.inside and request._replace(inside=None).extension):
                if needed and needed not in self.agreement.accepted:
                    raise ValueError(f"this host is too old for it (no {needed}). Upgrade connectonion-exec there")
            plain = self._encode(request)
        except (TypeError, ValueError, RecursionError) as error:
            channel.fail("failed", f"the call was not sent: {error}")
            return
        if self.state != "OPEN" and len(plain) > _EARLY_BYTES:
            self._early_calls = 0  # later calls must not overtake it
            self._waiting.append(channel)
        elif (limit := self.connected and self.connected.request_bytes) and len(plain) > limit:
            channel.fail("limit", frames.too_large(len(plain), int(limit)))
        else:
            self._early_calls = max(0, self._early_calls - 1)
            self.channels[request.exec_id] = channel
            if request.stdin and channel.stdin:
                self._feeding.append(channel)
            channel.opened(self.send, self._window)
            channel.on_finish.append(partial(self._forget, channel))
            self._queue(plain)

    def send(self, message: messages.ToHost) -> None:
        if self.state != "CLOSED":
            self._queue(self._encode(message))

    def ping(self) -> None:
        """Ask the host for a sign of life."""
        if self.state == "OPEN":
            self._queue(frames.encode({"type": "PING"}))

    def outgoing(self) -> list[Message]:
        if self.state == "OPEN":
            for channel in self._feeding:
                channel.send_stdin()
        return super().outgoing()

    def receive(self, message: Message) -> list[Connected | Error | TurnEvent]:
        """The events in a message. Whatever belongs to a call goes to its channel instead."""
        if self.state == "SEALING":
            self._finish_seal(frames.parse(message))
            return []
        events = []
        plain = self.agreement.cipher.decrypt(message)
        for encoded in () if plain is None else frames.unbundle(plain):
            frame = frames.decode(encoded)
            for event in [frame] if isinstance(frame, Data) else self._read(frame):
                if not isinstance(event, _FOR_A_CHANNEL):
                    events.append(self._record(event))
                elif channel := self.channels.get(event.exec_id):
                    channel.receive(event)
        return events

    def close(self, failure: ConnectError) -> None:
        """Fail every call. None is ever sent again."""
        self.state = "CLOSED"
        for channel in [*self.channels.values(), *self._waiting]:
            channel.lose(failure)

    def _encode(self, message: messages.ToHost) -> frames.Binary:
        if self._upstream:
            return frames.encode(self._upstream.outbound(message))
        return frames.encode(message if isinstance(message, Data) else message.frame())

    def _forget(self, channel: ClientChannel) -> None:
        del self.channels[channel.request.exec_id]
        if channel.stdin:
            self._feeding = [other for other in self._feeding if other is not channel]

    def _finish_seal(self, reply: Frame) -> None:
        assert self._seal_offer
        if reply["type"] == "ERROR":
            text = frames.error_text(reply)[:500]
            code = _code_of(text, reply.get("code"))
            # A relay that is full counts as a failure of the network, and not as one of the host's limits.
            raise ConnectError(text, None if code == "LIMIT" else code)
        try:
            agreement = self._seal_offer.finish(reply)
        except ProtocolError as error:
            raise ConnectError(str(error), "WRONG_HOST") from None
        self._agree(agreement)

    def _read(self, frame: Frame) -> list[messages.ToClient]:
        if frame["type"] == "PING":
            self._queue(frames.encode({"type": "PONG"}))
        elif frame["type"] == "PONG":
            return []
        elif self.state != "OPEN" and frame["type"] == "ONBOARD_REQUIRED":
            self._onboard(frame)
        elif self.state != "OPEN" and frame["type"] == "ERROR":
            text = frames.error_text(frame)
            raise ConnectError(text, _code_of(text, frame.get("code")) or "UNAUTHORIZED")
        elif self.state == "OPEN" or frame["type"] == "CONNECTED":
            if self._upstream:
                return self._upstream.inbound(frame, {name: each.request for name, each in self.channels.items()})
            return [messages.read_at_client(frame)]
        return []

    def _onboard(self, offer: Frame) -> None:
        self._advance("ONBOARD_REQUIRED")
        if not self._credentials:
            self.offer = offer
            raise ConnectError(_NEEDS_ONBOARDING + self._keys["address"], "ONBOARDING")
        payload, self._credentials = {**self._credentials, "timestamp": int(time.time())}, None
        self._advance("ONBOARD_SUBMIT")
        self._queue(frames.encode({"type": "ONBOARD_SUBMIT", **signing.envelope(self._keys, payload)}))

    def _record(self, event: Connected | Error | TurnEvent) -> Connected | Error | TurnEvent:
        if isinstance(event, Connected) and self.state != "OPEN":
            self._advance("CONNECTED")
            self.connected = event
            waiting, self._waiting = self._waiting, []
            for channel in waiting:
                self.open(channel)
        elif isinstance(event, Error) and (event.input_id is None or event.code == "REVOKED"):
            self.last_error = event
        return event


def _code_of(text: str, code: object) -> str | None:
    if isinstance(code, str) and code in CODES:
        return code
    from connectonion.protocol.compat import code_of

    return code_of(text)
