"""Open one way to a host, and make the other end prove that it holds the address's key."""

import time
from typing import NamedTuple

from connectonion.address import Keys
from connectonion.core.errors import ConnectOnionError, ErrorKind, ProtocolError
from connectonion.core.url import Url
from connectonion.net.client_socket import ClientSocket
from connectonion.net.dial import describe, get_json
from connectonion.protocol import frames
from connectonion.protocol.frames import Frame
from connectonion.protocol.handshake import UNSEALED, Channel, SealOffer

STEP_SECONDS = 8
_ASK_INFO_AFTER = 0.5  # upstream 1.3 answers SEAL with silence, so a slow answer prompts a look at its /info
_RELAYED_SILENCE = 5
_CANNOT_SEAL = (
    "it did not answer the offer to seal, as upstream 1.3 does not. Upgrade it, or accept that calls travel in clear "
    "to a host that has proved nothing: allow_unsealed=True, or --allow-unsealed"
)


class NoConnection(ConnectOnionError):
    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Route(NamedTuple):
    socket: ClientSocket
    channel: Channel
    url: Url
    round_trip: float


def open_route(url: Url, keys: Keys, address: str, *, relayed: bool, allow_unsealed: bool) -> Route:
    """Raises NoConnection, whose message starts with the URL."""
    endpoint = url if url.path.endswith("/ws/input") else url.at("/ws/input" if relayed else "/ws")
    try:
        if route := _sealed(endpoint, url, keys, address, relayed=relayed):
            return route
        if not allow_unsealed:
            raise NoConnection("auth", _CANNOT_SEAL)
        return Route(ClientSocket(endpoint, STEP_SECONDS), UNSEALED, url, 0)
    except NoConnection as error:
        raise NoConnection(error.kind, f"{url}: {error}") from None
    except (OSError, ProtocolError) as error:
        raise NoConnection("transport", f"{url}: {describe(error)}") from None


def _sealed(endpoint: Url, url: Url, keys: Keys, address: str, *, relayed: bool) -> Route | None:
    """None for a host that is too old to seal."""
    socket = ClientSocket(endpoint, STEP_SECONDS)
    route = None
    try:
        offer, sent_at = SealOffer(keys, address), time.monotonic()
        socket.send(frames.to_text(offer.hello))
        if reply := _await_reply(socket, url, address, relayed=relayed):
            route = Route(socket, _finish(offer, reply), url, time.monotonic() - sent_at)
        return route
    finally:
        if route is None:
            socket.close()


def _await_reply(socket: ClientSocket, url: Url, address: str, *, relayed: bool) -> Frame | None:
    try:
        return frames.parse(socket.receive(_RELAYED_SILENCE if relayed else _ASK_INFO_AFTER))
    except TimeoutError:
        if relayed or (not socket.is_ours and _is_old_host(url, address)):
            return None
    return frames.parse(socket.receive(STEP_SECONDS))


def _is_old_host(url: Url, address: str) -> bool:
    try:
        info = get_json(url.at("/info"), 2)
    except OSError:
        return False
    if "protocol" in info or "address" not in info:
        return False
    if info["address"] != address:
        raise NoConnection("auth", f"wrong recipient: the host there is {str(info['address'])[:66]}")
    return True


def _finish(offer: SealOffer, reply: Frame) -> Channel:
    if reply["type"] == "ERROR":
        text = frames.error_text(reply)[:500]
        raise NoConnection("auth" if text.startswith("seal refused") else "transport", text)
    try:
        return offer.finish(reply)
    except ProtocolError as error:
        raise NoConnection("auth", str(error)) from None
