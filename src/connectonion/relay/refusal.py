"""Why a relay turns a connection away, or ends it."""

from typing import Literal

from connectonion.core.errors import ConnectOnionError

Reason = Literal[
    "bad_announce",
    "bad_frame",
    "dead_host",
    "handshake",
    "host_offline",
    "nats_gap",
    "node_lost",
    "not_allowed",
    "origin",
    "out_of_buffer",
    "replaced",
    "replayed_announce",
    "session_in_use",
    "slow_reader",
    "too_large",
    "too_many_clients",
    "too_many_hosts",
    "wrong_relay",
]


class Refused(ConnectOnionError):
    """Ends a connection: the reason is counted, and the message goes to the peer."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason: Reason = reason
