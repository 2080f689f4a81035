"""The transport over a WebSocket: one connection to a host, shared by any number of threads and tasks.

Callers send from their own thread, and never block in it. A daemon thread dials, reads and answers keepalives. A call
is sent at most once: a connection that ends fails the calls that it had, and the next call makes a new one.
"""

import os
import selectors
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from connectonion.client.discovery import STEP_SECONDS, Destination, Route
from connectonion.core.errors import ConnectError, ProtocolError
from connectonion.net.dial import OpenTcp
from connectonion.net.tcp import describe
from connectonion.protocol.channel import ClientChannel
from connectonion.protocol.connection import MISSED_KEEPALIVES, Resume
from connectonion.protocol.frames import Frame
from connectonion.protocol.messages import Connected, Error, Interrupt, Prompt, Reply, TurnEvent

T = TypeVar("T")

_DEFAULT_KEEPALIVE = 30  # for a host that does not say
_CREDENTIALS_SECONDS = 60  # the host may have to ask a payment provider
_DIAL_GRACE_SECONDS = 0.5


class Listener(Protocol):
    """The conversation that shares a connection. It is called on the connection's thread, so it must not block."""

    def resume(self) -> Resume:
        """What a new connection should tell the host about the conversation."""

    def receive(self, event: Connected | Error | TurnEvent | None) -> None:
        """Take an event that is not about a direct call. None says that the connection has ended."""


class SocketDriver:
    """One connection's socket and thread, around the protocol's client end."""

    def __init__(
        self,
        destination: Destination,
        listener: Listener | None,
        credentials: Frame | None = None,
        step_seconds: float = STEP_SECONDS,
    ) -> None:
        self.listener = listener
        self.heard_at = 0.0  # by the wall clock, which unlike the monotonic one runs on during a suspend
        self.route: Route | None = None  # None until the host has been reached
        self.handshake_ended = threading.Event()  # set once the host has let us in, or the connection has ended
        self.failure: ConnectError | None = None
        self.closed_by_caller = False
        self._lock = threading.RLock()
        self._waiting: list[ClientChannel] = []  # for the route
        self._has_work = False  # there is something to send that only the connection's thread will
        self._watched = 0
        self._read_at = 0.0  # as `heard_at`, by the monotonic clock
        self._has_stopped = False  # the connection's thread has closed the socket
        try:
            # With epoll and kqueue, changing what is watched takes effect on a thread that is already waiting.
            self._selector = selectors.DefaultSelector()
            threading.Thread(
                target=self._run, args=(destination, credentials, step_seconds), name="co-connection", daemon=True
            ).start()
        except (OSError, RuntimeError) as error:
            raise ConnectError(
                f"this process cannot open a connection, so nothing ran: {describe(error)}. "
                "Raise `ulimit -n`, or call fewer hosts at once"
            ) from None

    def open(self, channel: ClientChannel) -> bool:
        """False if the connection has ended, in which case the call has not gone anywhere."""
        with self._lock:
            if self.failure:
                return False
            if self.route:
                self.run(partial(self.route.connection.open, channel))
            else:
                self._waiting.append(channel)
            return True

    def send(self, message: Prompt | Reply | Interrupt) -> None:
        if self.route:
            self.run(partial(self.route.connection.send, message))

    def run(self, step: Callable[[], T], *, at_once: bool = True) -> T:
        with self._lock:
            try:
                result = step()
                self._has_work |= not at_once or self._flush()
                self._watch()
            except (KeyboardInterrupt, SystemExit):
                self.close()  # a frame may have been counted by the cipher, and not sent
                raise
            return result

    def retire(self) -> None:
        with self._lock:
            if self.route and not self.route.connection.channels and not self.listener:
                self.close()

    def close(self) -> None:
        with self._lock:
            self.closed_by_caller = True
            self._end(ConnectError("the connection was closed by its caller", "CLOSED"))

    def abandon(self) -> None:
        """In a forked child: let go of the parent's sockets without a word, and without its locks."""
        self.failure = ConnectError("the process forked")
        if self.route:
            self.route.socket.close(goodbye=False)
        self._selector.close()

    def _watch(self) -> None:
        """Set what the connection's thread waits for. Watching for room to write is also what wakes it."""
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._has_work else 0)
        if self.route and events != self._watched and not self._has_stopped:
            (self._selector.modify if self._watched else self._selector.register)(self.route.socket.fileno(), events)
            self._watched = events

    def _flush(self) -> bool:
        """Send what the connection has queued. True if the socket would not take all of it."""
        if self.route is None or self.failure:
            return False
        if not (self.route.connection.has_output or self.route.socket.backlogged):
            return False
        try:
            self.route.flush()
        except OSError:
            return True  # the connection's thread wakes, and meets the same error when it reads
        return self.route.socket.backlogged

    def _run(self, destination: Destination, credentials: Frame | None, step_seconds: float) -> None:
        route = None
        try:
            route = self._dial(destination, step_seconds)
            resume = self.listener.resume() if self.listener else Resume()
            with self._lock:
                self._read_at, self.heard_at, self.route = time.monotonic(), time.time(), route
                route.connection.authenticate(resume, credentials, route.round_trip)
                for channel in self._waiting:
                    route.connection.open(channel)
                self._waiting.clear()
            self._serve(route, _CREDENTIALS_SECONDS if credentials else STEP_SECONDS)
        except ConnectError as failure:
            self._end(failure)
        except Exception as error:
            self._end(_lost(error, route.connection.last_error if route else None))
        finally:
            with self._lock:
                self._has_stopped = True
                self._selector.close()
                if route:
                    route.socket.close()

    def _dial(self, destination: Destination, step_seconds: float) -> Route:
        """Dial for little longer than the first call's timeout, or silent hosts would use up a group's descriptors."""
        started = time.monotonic()
        try:
            return destination.open(_through, step_seconds)
        except ConnectError:
            was_cut_short = step_seconds < STEP_SECONDS and time.monotonic() - started >= step_seconds
            if not (was_cut_short and any(not each.is_finished and each.time_left() != 0 for each in self._waiting)):
                raise
        return destination.open(_through)  # again with the usual timeout, since a later call is still waiting

    def _serve(self, route: Route, max_silence: float) -> None:
        while not self.failure:
            with self._lock:
                self._has_work = self._flush()
                self._watch()
            if connected := route.connection.connected:
                max_silence = MISSED_KEEPALIVES * (connected.keepalive or _DEFAULT_KEEPALIVE)
            if ready := self._selector.select(self._read_at + max_silence - time.monotonic()):
                if ready[0][1] & selectors.EVENT_READ:
                    self._read(route)
            elif time.monotonic() >= self._read_at + max_silence:
                raise ConnectionError(f"the host was silent for {max_silence:g} s")

    def _read(self, route: Route) -> None:
        """Take in what has arrived. Any exception ends the connection, since a message may be half taken."""
        self._read_at, self.heard_at = time.monotonic(), time.time()
        with self._lock:
            route.socket.read()
        while (message := route.socket.next_message()) is not None:
            with self._lock:
                events = [] if self.failure else route.connection.receive(message)
            for event in events:
                if self.listener:
                    self.listener.receive(event)
                if isinstance(event, Connected):
                    self.handshake_ended.set()

    def _end(self, failure: ConnectError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            for channel in self._waiting:
                channel.lose(failure)
            if self.route:
                self.route.connection.close(failure)
                self.route.socket.stop_reading()  # which wakes whoever waits on it
            self.handshake_ended.set()
        if self.listener:
            self.listener.receive(None)


class Connector:
    """A remote's transport. It connects on first use and after a connection has ended, and never across a fork.

    With `inside`, every call runs in the sandbox of the caller with that name.
    """

    def __init__(self, destination: Destination, inside: str | None = None) -> None:
        self.destination, self._inside = destination, inside
        self.listener: Listener | None = None  # for connections made from now on
        self._lock = threading.RLock()
        self._driver: SocketDriver | None = None
        _connectors.add(self)

    def open(self, channel: ClientChannel) -> SocketDriver:
        if self._inside:
            channel.request = channel.request._replace(inside=self._inside)
        step_seconds = min(STEP_SECONDS, (channel.request.timeout or STEP_SECONDS) + _DIAL_GRACE_SECONDS)
        driver = self.driver(step_seconds=step_seconds)
        if not driver.open(channel):  # it ended in this very instant
            driver = self.driver()
            if not driver.open(channel) and driver.failure:
                raise driver.failure
        return driver

    @property
    def live_driver(self) -> SocketDriver | None:
        """The connection, if there is one that has not ended."""
        driver = self._driver
        return None if driver is None or driver.failure else driver

    def driver(self, credentials: Frame | None = None, step_seconds: float = STEP_SECONDS) -> SocketDriver:
        """The live connection. With credentials, a new one that onboards with them."""
        with self._lock:
            if credentials:
                self.close()
            if self._driver is None or self._driver.failure:
                self._driver = SocketDriver(self.destination, self.listener, credentials, step_seconds)
            return self._driver

    def after_handshake(self, credentials: Frame | None = None) -> SocketDriver:
        """As `driver`, once the host has let us in or `failure` says why not."""
        driver = self.driver(credentials)
        driver.handshake_ended.wait()
        return driver

    def close(self) -> None:
        with self._lock:
            driver, self._driver = self._driver, None
        if driver:
            driver.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        driver, self._driver = self._driver, None
        if driver:
            driver.abandon()


def _through(name: str, middle: Destination) -> OpenTcp:
    from connectonion.client.via import Middle  # here, since it loads asyncio

    connector = Connector(middle)
    return Middle(name, connector, connector.close).open_tcp


def _lost(error: Exception, last_error: Error | None) -> ConnectError:
    """Why a connection broke. The host's last ERROR, if it sent one, says more than the socket does."""
    if last_error and last_error.code == "REVOKED":
        return ConnectError(last_error.message, last_error.code)
    cause = describe(error) if isinstance(error, OSError | ProtocolError) else repr(error)
    failure = ConnectError(f"the connection was lost: {last_error.message if last_error else cause}")
    failure.__cause__ = error
    return failure


def _after_fork() -> None:
    for connector in _connectors:
        connector._after_fork()


_connectors: "weakref.WeakSet[Connector]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
