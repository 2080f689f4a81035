"""What one relay process knows: its settings, the hosts that it holds, and how to ask other nodes for the rest."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from connectonion.core.url import Url
from connectonion.net.listen import UnauthenticatedConnections
from connectonion.protocol.announce import Announcement
from connectonion.relay.admission import AllowList, TrustStore
from connectonion.relay.budget import Budget
from connectonion.relay.ends import End
from connectonion.relay.limits import Limits
from connectonion.relay.metrics import Metrics
from connectonion.relay.refusal import Refused


class Route(NamedTuple):
    endpoints: list[str]
    open: Callable[[str], End]


class LocalHost(Protocol):
    timestamp: float  # of its latest ANNOUNCE

    @property
    def challenged(self) -> bool: ...

    @property
    def route(self) -> Route: ...

    @property
    def age(self) -> float: ...

    def refuse(self, refusal: Refused) -> None: ...


class Directory(Protocol):
    """The other nodes."""

    def claim(self, host: str) -> None: ...

    def release(self, host: str) -> None: ...

    def share(self, announcement: Announcement) -> None: ...

    async def locate(self, host: str) -> Route | None: ...


class Routes:
    def __init__(self, limits: Limits, allowed: AllowList, public_urls: Collection[Url]) -> None:
        self.limits = limits
        self.allowed = allowed
        self.names = {(url.host, url.port) for url in public_urls}
        self.metrics = Metrics()
        self.budget = Budget(limits, self.metrics)
        self.ledger = TrustStore()
        self.lobby = UnauthenticatedConnections()
        self.hosts: dict[str, LocalHost] = {}
        self.clients: set[End] = set()
        self.directory: Directory | None = None
        self.metrics.hosts.set_function(lambda: len(self.hosts))
        self.metrics.clients.set_function(lambda: len(self.clients))

    def add(self, address: str, host: LocalHost) -> None:
        """The newest link wins, as the old one is most likely dead."""
        self.evict(address)
        if len(self.hosts) >= self.limits.hosts:
            raise Refused("too_many_hosts", f"limit: the relay is full, with {self.limits.hosts} hosts")
        self.hosts[address] = host
        if self.directory:
            self.directory.claim(address)

    def remove(self, address: str, host: LocalHost) -> None:
        if self.hosts.get(address) is host:
            del self.hosts[address]
            if self.directory:
                self.directory.release(address)

    def evict(self, address: str) -> None:
        if host := self.hosts.get(address):
            host.refuse(Refused("replaced", "another connection announced this address. Do two hosts share a key?"))

    async def locate(self, address: str) -> Route | None:
        if host := self.hosts.get(address):
            return host.route
        return await self.directory.locate(address) if self.directory else None
