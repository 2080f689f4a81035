"""A relay's limits, the reasons for which it drops a connection, and the metrics that count them."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from connectonion.core.errors import ProtocolError
from connectonion.protocol.relay import RelayRefusal

FIRST_FRAME_BYTES = 256 << 10  # until a host has announced, or a client has named its host
_CHECK_SECONDS = 0.2

# Each reason is a label in the metrics. Its value is the code in the ERROR frame that the peer gets.
_CODES = {
    **dict.fromkeys(("handshake", "out_of_buffer", "slow_reader", "too_large"), "LIMIT"),
    **dict.fromkeys(("too_many_clients", "too_many_hosts"), "LIMIT"),
    **dict.fromkeys(("dead_host", "host_offline", "nats_gap", "node_lost", "replaced"), "HOST_OFFLINE"),
    **dict.fromkeys(("bad_announce", "origin", "replayed_announce", "wrong_relay"), "UNAUTHORIZED"),
    "bad_frame": "BAD_FRAME",
    "not_allowed": "NOT_TRUSTED",
}


@dataclass(frozen=True, slots=True)
class RelayLimits:
    """What the options of `co relay` set."""

    message_bytes: int = 32 << 20  # a request of 16 MiB, with room for the base64 of upstream's seal
    buffer_bytes: int = 64 << 20  # held for one connection, beyond one message
    total_buffer_bytes: int = 1 << 30
    hosts: int = 50_000
    clients: int = 50_000
    waiting: int = 4096  # sockets that have not yet said who they are, or whom they want
    handshake_seconds: float = 10


class DropError(ProtocolError):
    """Ends a connection: the reason is counted, and the message goes to the peer."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message, _CODES[reason])
        self.reason = reason


def too_large(size: int, limit: int) -> str:
    return f"limit: a message of {size} bytes is over the {limit} that the relay can carry on this connection"


class Metrics:
    """What `/metrics` shows. No label holds an address."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.hosts = Gauge("co_relay_hosts", "Hosts announced at this process", registry=registry)
        self.clients = Gauge("co_relay_clients", "Clients connected to this process", registry=registry)
        self.nats = Gauge("co_relay_nats_connected", "1 while this process reaches NATS", registry=registry)
        self.sessions = Counter("co_relay_sessions", "Clients joined to a host", registry=registry)
        self.bytes = Counter("co_relay_forwarded_bytes", "Size of the messages passed on", registry=registry)
        drops = Counter("co_relay_drops", "Connections refused or ended", ["reason"], registry=registry)
        self.drops = {reason: drops.labels(reason) for reason in _CODES}  # from 0, so that rate() sees the first

    def refusal(self, reason: str, message: str) -> RelayRefusal:
        """Count a drop, and return what to tell the peer."""
        self.drops[reason].inc()
        return RelayRefusal(message, _CODES[reason])


class Buffer(Protocol):
    """Memory that one connection holds."""

    @property
    def held_bytes(self) -> int: ...

    def shed(self) -> None:
        """Free the memory by ending the connection."""


class BufferBudget:
    """A bound on all buffers together. Past it, the connections with the largest are ended."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._watched: set[Buffer] = set()

    def watch(self, buffer: Buffer) -> None:
        """Check a buffer from now until it is empty. Idle connections are never looked at."""
        if not self._watched:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)
        self._watched.add(buffer)

    def _check(self) -> None:
        held = {buffer: size for buffer in self._watched if (size := buffer.held_bytes)}
        self._watched = set()
        excess = sum(held.values()) - self._total_bytes
        for buffer in sorted(held, key=held.__getitem__, reverse=True):
            if excess > 0:
                excess -= held[buffer]
                buffer.shed()
            else:
                self.watch(buffer)
