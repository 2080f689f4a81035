"""The host's end of a connection. `protocol/connection.py` has the states."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from connectonion.address import Keys
from connectonion.core.errors import CallError, ProtocolError
from connectonion.core.result import CANCELLED, Outcome
from connectonion.protocol import frames, handshake, messages, signing
from connectonion.protocol.channel import HostChannel
from connectonion.protocol.connection import TRANSITIONS, Connection, Resume
from connectonion.protocol.frames import Binary, Data, Frame, Message
from connectonion.protocol.messages import (
    BadRequest,
    Cancel,
    Connected,
    Credit,
    Error,
    Interrupt,
    Prompt,
    Reply,
    Request,
    Resize,
    Result,
)

if TYPE_CHECKING:
    from connectonion.protocol.compat import UpstreamClient

T = TypeVar("T")

_FRAMES_BEFORE_OPEN = 64
_UNSEALED = (
    "unauthorized: this host takes only sealed connections, and this client did not seal. "
    "Upgrade the client, or have the owner put `allow_unsealed: true` in .co/host.yaml"
)


class Hello(NamedTuple):
    """Event: a caller has proved its key. Answer with `admit`, `offer_onboarding` or `refuse`."""

    address: str
    resume: Resume
    credentials: Frame | None = None  # an invite code or a payment, to onboard with
    follows_any_turn: bool = False  # it cannot name a turn, so it means whichever is running
    can_answer: bool = True  # false for a client that would send its answer to a question as its next prompt


class StopCall(NamedTuple):
    """Event: the caller no longer wants this channel's call, which should end with this outcome."""

    channel: HostChannel
    outcome: Outcome


class HostConnection(Connection):
    """The host's end. A bad frame is answered with an ERROR here, and never raises."""

    def __init__(
        self,
        keys: Keys,
        replays: signing.ReplayCache,
        *,
        allow_unsealed: bool = False,
        carries_binary: bool = True,
        max_message_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.channels: dict[str, HostChannel] = {}
        self._keys, self._replays, self._allow_unsealed = keys, replays, allow_unsealed
        self._extensions = [name for name in handshake.EXTENSIONS if carries_binary or name != handshake.BINARY]
        self._max_message_bytes = max_message_bytes or 256 << 20
        self._frames_before_open = 0
        self._hello: Hello | None = None
        self._upstream: UpstreamClient | None = None
        self._batch: list[Binary] = []
        self._batch_bytes = 0

    @property
    def has_output(self) -> bool:
        return bool(self._ready or self._batch)

    @property
    def is_urgent(self) -> bool:
        """Whether a finished message is queued, so that waiting for more frames to batch would gain nothing."""
        return bool(self._ready)

    def outgoing(self) -> list[Message]:
        self._close_batch()
        return super().outgoing()

    def receive(self, message: Message) -> Hello | HostChannel | StopCall | Prompt | Reply | Interrupt | None:
        """The event in a message, if any. A `HostChannel` is either a new call, or one with news from its caller."""
        try:
            plain = None if self.state == "CLOSED" else self.agreement.cipher.decrypt(message)
        except ProtocolError as error:  # the two ends' counters may differ now, so say why in clear
            self.close()
            self._close_batch()
            self._ready.append(frames.to_text(frames.error(str(error), "BAD_FRAME")))
            return None
        try:
            if plain is not None and self.state == "OPEN":
                return self._receive_open(frames.decode(plain), len(plain))
            if plain is not None:
                return self._receive_handshake(frames.decode(plain))
        except ProtocolError as error:
            self.send(Error(str(error), error.code or "BAD_FRAME"))
        return None

    def send(self, message: messages.ToClient) -> None:
        if isinstance(message, Result):
            self.channels.pop(message.exec_id, None)
        if self._upstream:
            self._send_frame(self._upstream.outbound(message))
        else:
            self._send_frame(message if isinstance(message, Data) else message.frame())

    def ping(self) -> None:
        self._send_frame({"type": "PING"})

    def fits(self, frame: Frame) -> bool:
        """Whether the caller, and the way to it, can take a frame that may be large."""
        size = len(frames.encode(frame))
        return (size * 4 // 3 if self.agreement.peer else size) + 1024 <= self._max_message_bytes

    def admit(self, connected: Connected) -> None:
        assert self._hello
        self._advance("CONNECTED")
        if self._hello.credentials:
            welcome = {"identity": self._hello.address, "level": "contact", "message": "Welcome"}
            self._send_frame({"type": "ONBOARD_SUCCESS", **welcome})
        largest = self._max_message_bytes * 3 // 4 - 1024
        self.send(connected._replace(request_bytes=min(connected.request_bytes or largest, largest)))

    def offer_onboarding(self, methods: list[str], amount: float | None, link: str | None) -> None:
        assert self._hello
        self._advance("ONBOARD_REQUIRED")
        frame: Frame = {"type": "ONBOARD_REQUIRED", "identity": self._hello.address, "methods": methods}
        if amount is not None:
            frame |= {"payment_amount": amount, "payment_address": self._keys["address"]}
        self._send_frame(frame | ({"payment_link": link} if link else {}))

    def refuse(self, error: Error) -> None:
        """Turn the caller down. It may try again, with an invite for example."""
        self._advance("ERROR")
        self.send(error)

    def close(self, error: Error | None = None) -> None:
        if error:
            self.send(error)
        self.state = "CLOSED"

    def _send_frame(self, frame: Frame | Data | None) -> None:
        if frame is None or self.state == "CLOSED":
            return
        plain = frames.encode(frame)
        if self._peer_is_ours and self._batch_bytes + len(plain) <= frames.GATHERED_BYTES:
            self._batch.append(plain)
            self._batch_bytes += len(plain)
        else:
            self._close_batch()
            self._queue(plain)

    def _close_batch(self) -> None:
        if self._batch:
            self._queue(frames.bundle(self._batch))
            self._batch, self._batch_bytes = [], 0

    def _receive_handshake(self, frame: Frame | Data) -> Hello | None:
        self._frames_before_open += 1
        if self._frames_before_open > _FRAMES_BEFORE_OPEN:
            self.close(Error("limit: too many frames before authentication", "LIMIT"))
        elif isinstance(frame, Data) or frame["type"] == "PONG":
            pass  # ignore stdin that the client sent early, before it learnt that its CONNECT was refused
        elif frame["type"] not in ("SEAL", "CONNECT", "ONBOARD_SUBMIT") or frame["type"] not in TRANSITIONS[self.state]:
            raise ProtocolError("authenticate first (send CONNECT)")
        elif frame["type"] == "SEAL":
            self._accept_seal(frame)
        else:
            self._hello = self._accept_connect(frame) if frame["type"] == "CONNECT" else self._accept_submit(frame)
            self._advance(frame["type"])
            return self._hello
        return None

    def _accept_seal(self, hello: Frame) -> None:
        self._advance("SEAL")
        try:
            reply, agreement = handshake.accept_seal(self._keys, hello, self._extensions)
        except ProtocolError as error:
            self.close(Error(f"seal refused: {error}", error.code or "UNAUTHORIZED"))
            return
        self._send_frame(reply)
        self._agree(agreement)

    def _accept_connect(self, frame: Frame) -> Hello:
        address, payload = _authorized(handshake.accept_connect, frame, self._keys["address"], self.agreement)
        is_sealed, signs = self.agreement.peer is not None, bool(payload.get("signed_commands"))
        if not is_sealed and not self._allow_unsealed:
            raise ProtocolError(_UNSEALED, "UNSEALED")
        if not is_sealed and self._replays.is_replay(frame["signature"], tolerance=0 if "nonce" in payload else 1.5):
            raise ProtocolError("unauthorized: this CONNECT was already used", "UNAUTHORIZED")
        if not self._peer_is_ours:
            from connectonion.protocol.compat import UpstreamClient

            self._upstream = UpstreamClient(partial(_authorized, self._open_command) if signs else None, self.fits)
            if not is_sealed and not signs:  # upstream 1.3
                self._max_message_bytes = min(self._max_message_bytes, 1 << 20)
        resume = Resume(messages.as_id(frame.get("session_id")), frame.get("input_id"), frame.get("last_msg_id"))
        credentials = payload if payload.get("invite_code") else None
        return Hello(address, resume, credentials, not self._peer_is_ours, self._peer_is_ours or signs)

    def _accept_submit(self, frame: Frame) -> Hello:
        assert self._hello
        signer, payload = _authorized(partial(signing.open_envelope, is_fresh=self._peer_is_ours), frame)
        if signer != self._hello.address:
            raise ProtocolError("unauthorized: command signer does not own this connection", "UNAUTHORIZED")
        return self._hello._replace(credentials=payload)

    def _open_command(self, frame: Frame) -> Frame:
        assert self._hello
        command = signing.open_command(frame, self._hello.address, self._keys["address"])
        if self.agreement.peer is None and self._replays.is_replay(frame["signature"]):
            raise ProtocolError("signed command already used")
        return command

    def _receive_open(
        self, frame: Frame | Data, size: int
    ) -> HostChannel | StopCall | Prompt | Reply | Interrupt | None:
        if isinstance(frame, Data):
            return self._to_channel(frame)
        if frame["type"] == "CONNECT":
            raise ProtocolError("this connection is already authenticated")
        if frame["type"] == "PING":
            self._send_frame({"type": "PONG"})
        if frame["type"] in ("PING", "PONG", "SESSION_STATUS", "ONBOARD_SUBMIT"):
            return None
        try:
            message = self._upstream.inbound(frame, size) if self._upstream else messages.read_at_host(frame, size)
        except BadRequest as error:
            self._check_free(error.exec_id)
            self.send(Result(error.exec_id, Outcome("failed", str(error))))
            return None
        if isinstance(message, Request):
            self._check_free(message.exec_id)
            if message.extension and message.extension not in self.agreement.accepted:
                raise ProtocolError(f"a REQUEST of this kind needs the extension {message.extension[:80]!r}")
            channel = self.channels[message.exec_id] = HostChannel(message, self.send)
            return channel
        return self._to_channel(message) if isinstance(message, Data | Credit | Resize | Cancel) else message

    def _check_free(self, exec_id: str) -> None:
        if exec_id in self.channels:
            raise ProtocolError(f"exec_id {exec_id!r} is still running on this connection")

    def _to_channel(self, message: Data | Credit | Resize | Cancel) -> HostChannel | StopCall | None:
        channel = self.channels.get(message.exec_id)
        if channel is None:
            return None  # its result is already on the way
        if isinstance(message, Cancel):
            return StopCall(channel, CANCELLED)
        try:
            channel.receive(message)
        except CallError as error:
            return StopCall(channel, Outcome(error.kind, str(error)))
        return channel


def _authorized(check: Callable[..., T], *args: object) -> T:
    """What a check of a signed frame returns, with its failure worded as upstream's clients expect."""
    try:
        return check(*args)
    except ProtocolError as error:
        raise ProtocolError(f"unauthorized: {error}", error.code or "UNAUTHORIZED") from None
