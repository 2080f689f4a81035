"""A remote's one connection: made on first use, made again when it has ended, and never shared across a fork."""

import os
import threading
import weakref

from connectonion.client.connection import Connection, Listener
from connectonion.client.discovery import Destination
from connectonion.client.pending import PendingCall
from connectonion.protocol.frames import Frame

_connectors: "weakref.WeakSet[Connector]" = weakref.WeakSet()


class Connector:
    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.listener: Listener | None = None  # for connections made from now on
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        _connectors.add(self)

    def connection(self, credentials: Frame | None = None) -> Connection:
        """With credentials, a new connection that onboards with them."""
        with self._lock:
            if credentials:
                self.close()
            if self._connection is None or self._connection.failure:
                self._connection = Connection(self.destination, self.listener, credentials)
            return self._connection

    def admitted(self, credentials: Frame | None = None) -> Connection:
        """Blocks until the host has let us in, or the connection's `failure` says why not."""
        connection = self.connection(credentials)
        connection.settled.wait()
        return connection

    def submit(self, call: PendingCall) -> Connection:
        """Raises ConnectionError if this process has no descriptor or thread to spare."""
        connection = self.connection()
        if not connection.calls.submit(call):  # it ended in this very instant
            connection = self.connection()
            if not connection.calls.submit(call) and connection.failure:
                call.finish(connection.failure.kind, str(connection.failure))
        return connection

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        connection, self._connection = self._connection, None
        if connection:
            connection.abandon()


def _after_fork() -> None:
    for connector in _connectors:
        connector._after_fork()


os.register_at_fork(after_in_child=_after_fork)
