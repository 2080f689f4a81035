"""All that a stranger can reach: SEAL, CONNECT and onboarding."""

import asyncio
from typing import TYPE_CHECKING

from connectonion.core.errors import ProtocolError
from connectonion.protocol import frames, handshake, signing
from connectonion.protocol.frames import Chunk, Frame
from connectonion.trust import Offer, OnboardingRefused

if TYPE_CHECKING:
    from connectonion.server.session import Session

_MAX_FRAMES = 64
_ONBOARDING_SECONDS = 120  # long enough for a person to paste a code
_UNSEALED = (
    "unauthorized: this host takes only sealed connections, and this client did not seal. "
    "Upgrade the client, or have the owner put `allow_unsealed: true` in .co/host.yaml"
)


class Greeting:
    def __init__(self, session: "Session") -> None:
        self._session, self._host = session, session.host
        self._frames = 0
        self._stranger: tuple[str, Frame] | None = None  # one who may onboard, and its CONNECT
        self._onboarding: asyncio.Task[None] | None = None
        limits = self._host.dispatcher.refresh().settings.limits
        session.link.limit_messages(limits.handshake_bytes)
        self._wait_in_lobby(limits.handshake_seconds)

    def receive(self, frame: Frame | Chunk) -> None:
        self._frames += 1
        if self._frames > _MAX_FRAMES:
            self._session.close("limit: too many frames before authentication")
        elif isinstance(frame, Chunk):
            pass  # stdin, sent behind a CONNECT that was refused
        elif frame["type"] == "SEAL" and self._frames == 1:
            self._seal(frame)
        elif frame["type"] == "CONNECT" and not self._onboarding:
            self._connect(frame)
        elif frame["type"] == "ONBOARD_SUBMIT" and self._stranger and not self._onboarding:
            self._submit(frame, *self._stranger)
        elif frame["type"] != "PONG":
            raise ProtocolError("authenticate first (send CONNECT)")

    def _wait_in_lobby(self, seconds: float) -> None:
        capacity = self._host.settings.limits.unauthenticated_connections
        self._host.lobby.enter(self._session, self._session.close, seconds=seconds, capacity=capacity)

    def _seal(self, hello: Frame) -> None:
        supported = handshake.EXTENSIONS if self._session.link.carries_binary else (handshake.STREAM,)
        try:
            reply, channel = handshake.accept_seal(self._host.keys, hello, supported)
        except ProtocolError as error:
            self._session.close(f"seal refused: {error}")
        else:
            self._session.send(reply)
            self._session.channel = channel

    def _connect(self, frame: Frame) -> None:
        address, payload = self._authenticate(frame)
        self._session.signs_commands = bool(payload.get("signed_commands"))
        self._stranger = address, frame
        if payload.get("invite_code"):
            self._onboarding = asyncio.create_task(self._onboard(address, frame, payload))
        elif caller := self._host.trust.admit(address):
            self._session.admit(caller, frame)
        elif offer := self._host.trust.offer(address):
            self._wait_in_lobby(max(_ONBOARDING_SECONDS, self._host.settings.limits.handshake_seconds))
            self._session.send(_onboard_required(address, self._host.address, offer))
        else:
            raise ProtocolError(self._host.trust.refusal(address))

    def _authenticate(self, frame: Frame) -> tuple[str, Frame]:
        channel = self._session.channel
        try:
            address, payload = handshake.accept_connect(frame, self._host.address, channel)
        except ProtocolError as error:
            raise ProtocolError(f"unauthorized: {error}") from None
        if channel.peer is None:
            if not (self._host.allow_unsealed or self._host.settings.allow_unsealed):
                raise ProtocolError(_UNSEALED)
            if self._host.replays.is_replay(frame["signature"], tolerance=0 if "nonce" in payload else 1.5):
                raise ProtocolError("unauthorized: this CONNECT was already used")
        return address, payload

    def _submit(self, frame: Frame, address: str, connect: Frame) -> None:
        try:
            signer, payload = signing.open_envelope(frame)
        except ProtocolError as error:
            raise ProtocolError(f"unauthorized: {error}") from None
        if signer != address:
            raise ProtocolError("unauthorized: command signer does not own this connection")
        self._onboarding = asyncio.create_task(self._onboard(address, connect, payload))

    async def _onboard(self, address: str, connect: Frame, payload: Frame) -> None:
        session = self._session
        try:
            caller = await asyncio.to_thread(self._host.trust.onboard, address, payload, session.link.source)
        except OnboardingRefused as refusal:
            session.send(frames.error(str(refusal)))
            return
        finally:
            self._onboarding = None
        self._host.dispatcher.audit.event("onboarded", address, role=caller.role, source=session.link.source)
        if not session.is_closed:
            session.send({"type": "ONBOARD_SUCCESS", "identity": address, "level": "contact", "message": "Welcome"})
            session.admit(caller, connect)


def _onboard_required(stranger: str, host: str, offer: Offer) -> Frame:
    frame: Frame = {"type": "ONBOARD_REQUIRED", "identity": stranger, "methods": list(offer.methods)}
    if offer.payment_amount is not None:
        frame |= {"payment_amount": offer.payment_amount, "payment_address": host}
    if offer.payment_link:
        frame["payment_link"] = offer.payment_link
    return frame
