"""One connection to a host, shared by any number of threads and tasks.

Callers send from their own thread, and never block in it. A daemon thread dials, reads and answers keepalives, so
the blocking and the asyncio front ends only wait for events. A call is sent at most once: a connection that ends
fails the calls it had, and the next call makes a new one.
"""

import select
import socket
import threading
import time
from contextlib import suppress
from typing import Protocol

from connectonion.client.calls import CallTable
from connectonion.client.discovery import Destination
from connectonion.client.pending import PendingCall
from connectonion.client.route import STEP_SECONDS, NoConnection, Route
from connectonion.core.errors import ProtocolError
from connectonion.net.dial import describe
from connectonion.protocol import frames, handshake, signing
from connectonion.protocol.frames import Chunk, Frame

NEEDS_ONBOARDING = "agent requires onboarding — run input() once to onboard, then call() works"
_UPSTREAM_KEEPALIVE = 30
_ONBOARDING_SECONDS = 60
_MISSED_KEEPALIVES = 3


class Listener(Protocol):
    """The conversation that shares this connection. Called on the connection's thread, so it must not block."""

    def connect_fields(self) -> Frame:
        """What CONNECT should say about the conversation, such as its `session_id`."""

    def receive(self, frame: Frame) -> bool:
        """CONNECTED, and every frame that is not about a direct call. True if the frame was its own."""

    def ended(self, connection: "Connection") -> None: ...


class Connection:
    def __init__(self, destination: Destination, listener: Listener | None, credentials: Frame | None = None) -> None:
        self._destination, self.listener, self._credentials = destination, listener, credentials
        self._lock = threading.RLock()
        self._route: Route | None = None
        self.closed_by_caller = False
        self._max_silence: float = _ONBOARDING_SECONDS if credentials else STEP_SECONDS
        self._last_error: Frame | None = None
        self.calls = CallTable(self._lock, self.send_plain)
        self.settled = threading.Event()  # set once the host has let us in, or the connection has ended
        self.failure: NoConnection | None = None
        self.offer: Frame | None = None  # ONBOARD_REQUIRED, if that is why it ended
        self.welcome: Frame = {}  # CONNECTED
        try:
            self._alarm, self._ring = socket.socketpair()
            self._ring.setblocking(False)
            threading.Thread(target=self._run, name="co-connection", daemon=True).start()
        except (OSError, RuntimeError) as error:
            raise ConnectionError(f"this process cannot open a connection: {describe(error)}") from None

    @property
    def route(self) -> Route | None:
        return self._route

    @property
    def extended(self) -> bool:
        return self._route is not None and self._route.channel.extended

    def send(self, frame: Frame) -> None:
        """A command, signed if this host wants that."""
        self.send_plain(self._encode_command(frame))

    def send_plain(self, plain: bytes) -> None:
        with self._lock:
            if self._route and not self.failure:
                try:
                    self._route.socket.send(self._route.channel.seal.wrap(plain))
                except OSError:
                    return  # the reader is about to meet the same error
                except BaseException:
                    self.close()  # interrupted between counting a frame and sending it
                    raise
                if self._route.socket.backlogged:
                    self._wake()

    def give_up(self, call: PendingCall) -> None:
        """A connection that swallowed a call may be dead, so the next call gets a new one if nothing else needs it."""
        with self._lock:
            if self.calls.give_up(call) and self.calls.is_empty and not self.listener:
                self.close()

    def close(self) -> None:
        with self._lock:
            self.closed_by_caller = True
            self._end(NoConnection("transport", "the connection was closed by its caller"))
            self._wake()

    def abandon(self) -> None:
        """In a forked child: let go of the parent's sockets without a word, and without its locks."""
        self.failure = NoConnection("transport", "the process forked")
        if self._route:
            self._route.socket.close(goodbye=False)
        self._alarm.close()
        self._ring.close()

    def _wake(self) -> None:
        with suppress(OSError):
            self._ring.send(b"!")

    def _encode_command(self, frame: Frame) -> bytes:
        if self._route and not self._route.channel.extended:
            frame = signing.sign_command(self._destination.keys, self._destination.address, frame)
        return frames.encode(frame)

    def _run(self) -> None:
        route = None
        try:
            route = self._destination.open()
            self._greet(route)
            self._serve(route)
        except NoConnection as failure:
            self._end(failure)
        except Exception as error:
            self._end(self._lost(error))
        finally:
            with self._lock:
                if route:
                    route.socket.close()
                self._alarm.close()
                self._ring.close()

    def _greet(self, route: Route) -> None:
        channel, destination = route.channel, self._destination
        code = self._credentials.get("invite_code") if self._credentials and channel.extended else None
        connect = handshake.connect_frame(destination.keys, destination.address, channel, code)
        fields = self.listener.connect_fields() if self.listener else {}
        with self._lock:
            self._route = route
            self.send_plain(frames.encode(fields | connect))
            # Our own hosts take calls right behind CONNECT, which saves a cold call one round trip.
            self.calls.start(route, self._encode_command, early=channel.extended and not self._credentials)

    def _serve(self, route: Route) -> None:
        poller, heard_at = select.poll(), time.monotonic()
        poller.register(self._alarm, select.POLLIN)
        fd = route.socket.fileno()
        while not self.closed_by_caller:
            poller.register(fd, select.POLLIN | select.POLLOUT if route.socket.backlogged else select.POLLIN)
            ready = poller.poll(max(0.0, heard_at + self._max_silence - time.monotonic()) * 1000)
            if not ready:
                raise ConnectionError(f"the host was silent for {self._max_silence:g} s")
            for ready_fd, events in ready:
                if ready_fd != fd:
                    self._alarm.recv(4096)
                elif events != select.POLLOUT:
                    heard_at = time.monotonic()
                    self._read(route)
            if route.socket.backlogged:
                with self._lock:
                    route.socket.flush()

    def _read(self, route: Route) -> None:
        with self._lock:
            route.socket.read()
        while (message := route.socket.next_message()) is not None:
            plain = route.channel.seal.unwrap(message)
            for encoded in () if plain is None else frames.unbundle(plain):
                self._receive(frames.decode(encoded))

    def _receive(self, frame: Frame | Chunk) -> None:
        if isinstance(frame, Chunk) or frame["type"] in ("EXEC_RESULT", "CREDIT"):
            self.calls.receive(frame)
        elif frame["type"] == "PING":
            self.send_plain(frames.encode({"type": "PONG"}))
        elif not self.settled.is_set():
            self._receive_greeting(frame)
        elif not (self.listener and self.listener.receive(frame)) and frame["type"] == "ERROR":
            self._last_error = frame
            self.calls.receive_error(frames.error_text(frame))
        elif frame["type"] == "ERROR" and frame.get("code") == "REVOKED":
            self._last_error = frame

    def _receive_greeting(self, frame: Frame) -> None:
        if frame["type"] == "CONNECTED":
            self.welcome = frame
            self._max_silence = _MISSED_KEEPALIVES * (frames.positive(frame.get("keepalive")) or _UPSTREAM_KEEPALIVE)
            if self.listener:
                self.listener.receive(frame)
            self.calls.admitted(frames.positive(frame.get("request_bytes")))
            self.settled.set()
        elif frame["type"] == "ONBOARD_REQUIRED":
            if not self._credentials:
                self.offer = frame
                raise NoConnection("onboarding", NEEDS_ONBOARDING)
            payload, self._credentials = {**self._credentials, "timestamp": int(time.time())}, None
            submit = {"type": "ONBOARD_SUBMIT", **signing.envelope(self._destination.keys, payload)}
            self.send_plain(frames.encode(submit))
        elif frame["type"] == "ERROR":
            raise _refusal(frames.error_text(frame))

    def _lost(self, error: Exception) -> NoConnection:
        last = self._last_error
        if last and last.get("code") == "REVOKED":
            return NoConnection("auth", frames.error_text(last))
        cause = describe(error) if isinstance(error, OSError | ProtocolError) else repr(error)
        return NoConnection("transport", f"the connection was lost: {frames.error_text(last) if last else cause}")

    def _end(self, failure: NoConnection) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            self.calls.fail_all(failure)
            self.settled.set()
        if self.listener:
            self.listener.ended(self)


def _refusal(text: str) -> NoConnection:
    if text.lower().startswith("agent not connected"):  # a relay, on an unsealed connection
        return NoConnection("transport", text)
    return NoConnection("limit" if text.startswith("limit:") else "auth", text)
