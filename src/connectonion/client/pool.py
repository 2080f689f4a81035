"""Connections that outlive their calls, for the sharing process and its workers.

A call gets a kept connection only if it would have dialled the same host, by the same routes and with the same key,
and only if that host was heard from just now. Quiet connections are pinged, so a live one always passes that test.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial

from connectonion.client.connection import Connector, SocketDriver
from connectonion.client.discovery import STEP_SECONDS, Destination
from connectonion.core.errors import UserError
from connectonion.core.store import Watched
from connectonion.protocol.frames import Frame
from connectonion.state.remotes import remotes_path

IDLE_SECONDS = 120
_MAX_BORROWED = 64  # a larger group connects to its other hosts afresh, and so needs no more descriptors than it did
_PING_SECONDS = 1.5
_SILENCE_SECONDS = 3.5  # after this long, a suspend included, a connection may be dead


class WatchedDestination:
    """A destination and its fingerprint as the user's files have them now. They are read again only after a change."""

    def __init__(self, make: Callable[[], Destination]) -> None:
        def read() -> tuple[Destination, Hashable]:
            destination = make()
            return destination, destination.fingerprint()

        self._watched = Watched([remotes_path()], lambda: Watched(make().files(), read))

    def get(self) -> tuple[Destination, Hashable]:
        """Raises UserError."""
        return self._watched.get().get()


@lru_cache(maxsize=256)
def watched_destination(make: Callable[..., Destination], *given: Hashable) -> WatchedDestination:
    return WatchedDestination(partial(make, *given))


class ConnectionPool:
    """One transport for each way to a host. Any thread may use it, and one must call `maintain` twice a second."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, Connector] = {}
        self._calls: Counter[Connector] = Counter()
        self._used_at: dict[Connector, float] = {}

    def has_room_for(self, key: Hashable) -> bool:
        return key in self._kept or len(self._kept) < _MAX_BORROWED

    @contextmanager
    def shared(self, destination: Destination, key: Hashable) -> Iterator[Connector]:
        """The kept transport for a destination whose `fingerprint` is `key`, or a new one if that may be dead."""
        with self._lock:
            if key not in self._kept or not _is_reusable(self._kept[key]):
                self._kept[key] = Connector(destination)  # the old one carries its calls to their end
            connector = self._kept[key]
            self._calls[connector] += 1
        try:
            yield connector
        finally:
            with self._lock:
                self._calls[connector] -= 1
                self._used_at[connector] = time.monotonic()

    def maintain(self) -> None:
        """Close the connections that no call will use again, and ping the quiet ones."""
        with self._lock:
            for connector, calls in list(self._calls.items()):
                is_wanted = calls or time.monotonic() - self._used_at[connector] < IDLE_SECONDS
                if is_wanted and connector in self._kept.values() and _is_reusable(connector):
                    _ping_if_quiet(connector)
                elif not calls:
                    self._kept = {key: other for key, other in self._kept.items() if other is not connector}
                    del self._calls[connector], self._used_at[connector]
                    connector.close()


class BorrowedConnector(Connector):
    """A verb's transport in a worker. Its connection is the pool's, and closing gives that back.

    `key` is the destination's fingerprint, if that is known already.
    """

    def __init__(self, pool: ConnectionPool, destination: Destination, inside: str | None, key: Hashable) -> None:
        super().__init__(destination, inside)
        self._pool, self._key, self._loan = pool, key, ExitStack()
        self._kept: Connector | None = None

    def driver(self, credentials: Frame | None = None, step_seconds: float = STEP_SECONDS) -> SocketDriver:
        with self._lock:
            if credentials:
                return super().driver(credentials, step_seconds)
            if not (self._kept or self._driver):
                with suppress(UserError):  # dialling for itself reports it
                    if self._pool.has_room_for(key := self._key or self.destination.fingerprint()):
                        self._kept = self._loan.enter_context(self._pool.shared(self.destination, key))
            if not self._kept:
                return super().driver(None, step_seconds)
            self._kept.listener = self.listener
            return self._kept.driver(None, step_seconds)

    def close(self) -> None:
        with self._lock:
            kept, self._kept = self._kept, None
            self._loan.close()
        if kept:
            self._tidy(kept)
        super().close()

    def _tidy(self, kept: Connector) -> None:
        """Leave nothing of this verb on the pool's connection. If a call or a turn still runs there, hang up."""
        kept.listener = None
        if driver := kept.live_driver:
            has_turn = self.listener and self.listener.resume().input_id
            if has_turn or not driver.route or driver.route.connection.channels:
                kept.close()
            driver.listener = None


def _is_reusable(connector: Connector) -> bool:
    """Whether a connection can take another call: its host was heard just now, and can end one call of several."""
    driver = connector.live_driver
    if driver is None or driver.route is None:
        return True  # it has yet to connect, so its handshake will show whether the host is there
    return driver.route.connection.peer_cancels_calls and abs(time.time() - driver.heard_at) < _SILENCE_SECONDS


def _ping_if_quiet(connector: Connector) -> None:
    driver = connector.live_driver
    if driver and driver.route and time.time() - driver.heard_at > _PING_SECONDS:
        driver.run(driver.route.connection.ping)
