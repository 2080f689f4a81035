"""What a relay counts, in Prometheus's format. No label holds an address."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from connectonion.relay.refusal import Reason

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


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
