"""The states of a connection, which its two ends (`client_end.py` and `host_end.py`) both obey.

An end takes WebSocket messages in, and gives events and WebSocket messages out. It never touches a socket,
a thread or an event loop. A driver passes each message to `receive`, acts on what that returns, and sends whatever
`outgoing` has.

`TRANSITIONS` has the way from NEW to OPEN, and any state can go to CLOSED. A host opens channels only in OPEN, so a
stranger can reach nothing but the handshake.
"""

from typing import Literal, NamedTuple

from connectonion.core.errors import ProtocolError
from connectonion.protocol import handshake
from connectonion.protocol.frames import Binary, Message
from connectonion.protocol.handshake import STREAM

MISSED_KEEPALIVES = 3  # after this many, an end takes the other to have gone

State = Literal["NEW", "SEALING", "SEALED", "AUTHENTICATING", "ONBOARDING", "OPEN", "CLOSED"]

# For each state, the frames of the handshake that may come next, and the state that each leads to.
TRANSITIONS: dict[State, dict[str, State]] = {
    "NEW": {"SEAL": "SEALING", "CONNECT": "AUTHENTICATING"},
    "SEALING": {"SEALED_OK": "SEALED"},
    "SEALED": {"CONNECT": "AUTHENTICATING"},
    "AUTHENTICATING": {"CONNECTED": "OPEN", "ONBOARD_REQUIRED": "ONBOARDING", "ERROR": "ONBOARDING"},
    "ONBOARDING": {"ONBOARD_SUBMIT": "AUTHENTICATING", "CONNECT": "AUTHENTICATING"},
    "OPEN": {},
    "CLOSED": {},
}


class Resume(NamedTuple):
    """What a CONNECT says about the conversation that the caller was in, and the turn that it was following."""

    session_id: str | None = None
    input_id: str | None = None
    last_msg_id: object = None


class Connection:
    """What both ends share: the state, the cipher, and the queue of messages to send."""

    def __init__(self) -> None:
        self.state: State = "NEW"
        self.agreement = handshake.UNSEALED
        self._peer_is_ours = False  # it took `stream/1`. Code above a connection asks only what its peer can do.
        self._ready: list[Message] = []

    @property
    def peer_answers_pings(self) -> bool:
        return self._peer_is_ours

    @property
    def peer_cancels_calls(self) -> bool:
        """Whether the host can end one call, and go on with the others."""
        return self._peer_is_ours

    @property
    def peer_lists_tools(self) -> bool:
        return self._peer_is_ours

    @property
    def peer_knows_ids(self) -> bool:
        """Whether a prompt can name its conversation, and a reply that is sent twice does no harm."""
        return self._peer_is_ours

    def outgoing(self) -> list[Message]:
        """Take the messages that are waiting to be sent, in order."""
        ready, self._ready = self._ready, []
        return ready

    def _agree(self, agreement: handshake.Agreement) -> None:
        self._advance("SEALED_OK")
        self.agreement, self._peer_is_ours = agreement, STREAM in agreement.accepted

    def _advance(self, frame_type: str) -> None:
        if frame_type not in TRANSITIONS[self.state]:
            raise ProtocolError(f"{frame_type} cannot come while the connection is {self.state}")
        self.state = TRANSITIONS[self.state][frame_type]

    def _queue(self, plain: Binary) -> None:
        self._ready.append(self.agreement.cipher.encrypt(plain))
