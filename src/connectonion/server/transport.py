"""What a session needs from the way its caller came in: a socket of its own, or a share of a relay's link."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from connectonion.net.websocket import Handler
from connectonion.protocol.frames import Message


class SessionTransport(Protocol):
    """Carries one session's messages."""

    @property
    def source(self) -> str:
        """The caller's IP address, or "relay"."""

    @property
    def carries_binary(self) -> bool:
        """False through a relay that forwards only JSON."""

    @property
    def max_message_bytes(self) -> int | None:
        """The largest message that the way between can carry, in either direction."""

    @property
    def heard_at(self) -> float:
        """When the caller last sent anything, on the loop's clock."""

    @property
    def writable(self) -> asyncio.Event:
        """Cleared while the caller is behind; output waits for it."""

    def limit_messages(self, size: int) -> None:
        """End the session if the caller sends a larger message."""

    def send(self, message: Message) -> None: ...

    def close(self) -> None:
        """Send what is queued, hang up, and then call the session's `on_closed`."""


OpenSession = Callable[[SessionTransport], Handler]
