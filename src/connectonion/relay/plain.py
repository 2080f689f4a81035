"""The sessions of a host that speaks only upstream's protocol: JSON frames, each stamped with whose it is."""

import asyncio
import math
import uuid

from connectonion.core.errors import ProtocolError
from connectonion.net.websocket import WebSocket
from connectonion.protocol import frames
from connectonion.protocol.announce import PLAIN_MESSAGE_BYTES
from connectonion.protocol.frames import Frame, Message
from connectonion.relay.budget import Budget
from connectonion.relay.ends import End, offline, too_large

_RELAYS_OWN = ("close", "ERROR", "ANNOUNCE_OK")  # a host would take these for the relay's words
_REUSE_SECONDS = 0.2  # a host can lose a CONNECT that comes right behind the close of the same session
_CLAIM_TRIES = 10
_MAX_ID_LENGTH = 200


class PlainLine:
    def __init__(self, socket: WebSocket, budget: Budget, *, conn_id: bool) -> None:
        self.socket = socket
        self.budget = budget
        self.key = "conn_id" if conn_id else "session_id"
        self.message_bytes = budget.limits.message_bytes if conn_id else PLAIN_MESSAGE_BYTES
        self.ends: set[PlainEnd] = set()
        self.by_key: dict[str, PlainEnd] = {}

    def open(self, host: str) -> End:
        end = PlainEnd(self, host)
        self.ends.add(end)
        return end

    def dispatch(self, frame: Frame, text: str) -> None:
        key = frame.get(self.key)
        if isinstance(key, str):
            end = self.by_key.get(key)
        else:
            sharing = [end for end in self.ends if end.stamp and end.stamp["session_id"] == frame.get("session_id")]
            end = sharing[0] if len(sharing) == 1 else None  # a client picks its session_id, so it may be another's
        if end:
            end.forward(text)

    def close(self) -> None:
        ends, self.ends, self.by_key = self.ends, set(), {}
        for end in ends:
            end.leave(offline(end.host))


class PlainEnd(End):
    """Its window opens once its id is its own: to a host without conn_id, a session_id is the authentication."""

    def __init__(self, line: PlainLine, host: str) -> None:
        super().__init__(line.socket.writable, 0, line.budget)
        self._line = line
        self.host = host
        self.stamp: dict[str, str] = {}

    def deliver(self, message: Message) -> None:
        super().deliver(message)
        if self.stamp:
            return
        try:
            wanted = frames.parse(message).get("session_id")
        except ProtocolError as error:
            self.drop("bad_frame", str(error))
            return
        if not isinstance(wanted, str) or not 0 < len(wanted) <= _MAX_ID_LENGTH:
            wanted = str(uuid.uuid4())
        self.stamp = {self._line.key: uuid.uuid4().hex, "session_id": wanted}
        self._claim(_CLAIM_TRIES)

    def _claim(self, tries: int) -> None:
        if self._ended:
            self._outbox.discard()
        elif self._line.by_key.setdefault(self.stamp[self._line.key], self) is self:
            self._outbox.grant(math.inf)
        elif tries:  # most likely the same client, whose last socket is just closing
            asyncio.get_running_loop().call_later(_REUSE_SECONDS, self._claim, tries - 1)
        else:
            self.drop("session_in_use", "that session_id is in use on another connection")

    def _send(self, message: Message) -> None:
        try:
            if isinstance(message, bytes):
                raise ProtocolError("this host takes only JSON frames")
            frame = frames.parse(message)
            frame.pop("conn_id", None)
            text = frames.to_text(frame | self.stamp)
        except (ProtocolError, RecursionError) as error:
            self.drop("bad_frame", str(error))
            return
        if len(text) > self._line.message_bytes:
            self.drop("too_large", too_large(len(text), self._line.message_bytes))
        elif frame["type"] not in _RELAYS_OWN:
            self._line.socket.send(text)

    def _credit(self, amount: int) -> None:
        """Upstream's hosts have no flow control; the relay's buffer limit stands in for it."""

    def _hang_up(self, reason: str | None) -> None:
        line = self._line
        line.ends.discard(self)
        key = self.stamp.get(line.key, "")
        if line.by_key.get(key) is self:
            line.socket.send(frames.to_text({"type": "close", **self.stamp}))
            asyncio.get_running_loop().call_later(_REUSE_SECONDS, line.by_key.pop, key)
