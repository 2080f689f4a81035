"""What one relay process knows: its settings, the hosts that it holds, and how to ask other nodes for the rest."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from connectonion.core.url import Url
from connectonion.net.listen import UnauthenticatedConnections
from connectonion.net.multiplexer import Stream
from connectonion.protocol.relay import Announcement
from connectonion.relay.admission import AllowList, SeenAnnouncements
from connectonion.relay.limits import BufferBudget, DropError, Metrics, RelayLimits


class HostRoute(NamedTuple):
    """The ways to a host: the URLs that it announced, and a stream through this relay."""

    endpoints: list[str]
    open: Callable[[str], Stream]


class LocalHost(Protocol):
    """A host whose link ends at this process."""

    timestamp: float  # of its latest ANNOUNCE

    @property
    def challenged(self) -> bool: ...

    @property
    def route(self) -> HostRoute: ...

    @property
    def age(self) -> float: ...

    def drop(self, error: DropError) -> None: ...


class Directory(Protocol):
    """The other nodes."""

    def claim(self, host: str) -> None:
        """Tell them that this node now holds the host's link."""

    def release(self, host: str) -> None: ...

    def share(self, announcement: Announcement) -> None:
        """Tell them of an unchallenged ANNOUNCE, so that it cannot be replayed to them."""

    async def locate(self, host: str) -> HostRoute | None: ...


class RelayState:
    """What all the connections of one relay process share."""

    def __init__(self, limits: RelayLimits, allowed: AllowList, public_urls: Collection[Url]) -> None:
        self.limits = limits
        self.allowed = allowed
        self.names = {(url.host, url.port) for url in public_urls}
        self.metrics = Metrics()
        self.budget = BufferBudget(limits.total_buffer_bytes)
        self.replays = SeenAnnouncements()
        self.unauthenticated = UnauthenticatedConnections()
        self.hosts: dict[str, LocalHost] = {}
        self.clients: set[Stream] = set()
        self.directory: Directory | None = None
        self.metrics.hosts.set_function(lambda: len(self.hosts))
        self.metrics.clients.set_function(lambda: len(self.clients))

    def add(self, address: str, host: LocalHost) -> None:
        """Register a host's link. It replaces any earlier one, which is most likely dead."""
        self.evict(address)
        if len(self.hosts) >= self.limits.hosts:
            raise DropError("too_many_hosts", f"limit: the relay is full, with {self.limits.hosts} hosts")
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
            host.drop(DropError("replaced", "another connection announced this address. Do two hosts share a key?"))

    async def locate(self, address: str) -> HostRoute | None:
        if host := self.hosts.get(address):
            return host.route
        return await self.directory.locate(address) if self.directory else None
