"""What a relay counts, in Prometheus's format. No label holds an address."""

from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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
    "replaced",
    "replayed_announce",
    "session_in_use",
    "slow_reader",
    "too_large",
    "too_many_clients",
    "too_many_hosts",
    "wrong_relay",
]


class Refused(Exception):
    """Ends a connection: the reason is counted, and the message goes to the peer."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason: Reason = reason


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.hosts = Gauge("co_relay_hosts", "Hosts announced at this process", registry=registry)
        self.clients = Gauge("co_relay_clients", "Clients connected to this process", registry=registry)
        self.nats = Gauge("co_relay_nats_connected", "1 while this process reaches NATS", registry=registry)
        self.sessions = Counter("co_relay_sessions", "Clients joined to a host", registry=registry)
        self.bytes = Counter("co_relay_forwarded_bytes", "Size of the messages passed on", registry=registry)
        self._drops = Counter("co_relay_drops", "Connections refused or ended", ["reason"], registry=registry)
        for reason in get_args(Reason):
            self._drops.labels(reason)  # a series that starts at 0 lets rate() see the first drop

    def count_drop(self, reason: Reason) -> None:
        self._drops.labels(reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
