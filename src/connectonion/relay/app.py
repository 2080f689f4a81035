"""One relay process: listen, answer HTTP, and hand WebSockets to their handlers."""

import asyncio
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from urllib.parse import unquote

from prometheus_client import generate_latest
from websockets.exceptions import PayloadTooBig
from websockets.http11 import Request, Response

from connectonion import address
from connectonion.core.errors import missing_extra
from connectonion.net.listen import Acceptor
from connectonion.net.websocket import Handler, ServerSocket, http_response
from connectonion.relay.clients import ClientStream
from connectonion.relay.hosts import HostLink
from connectonion.relay.limits import FIRST_FRAME_BYTES
from connectonion.relay.state import RelayState

_LOOKUP = "/api/agents/"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GOODBYE_SECONDS = 1


class Relay:
    """A relay's server: its sockets and its HTTP routes."""

    def __init__(self, state: RelayState, origins: Collection[str] = ()) -> None:
        self.state = state
        self.sockets: set[_Socket] = set()
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        self._started = time.monotonic()
        self._lookups: set[asyncio.Task[None]] = set()
        self._needs_nats = False

    async def serve(
        self,
        listener: socket.socket,
        *,
        tls: ssl.SSLContext | None = None,
        nats_urls: Sequence[str] = (),
        ready: Callable[[], None],
        log: Callable[[str], None],
    ) -> None:
        """Serve until cancelled."""
        self._needs_nats = bool(nats_urls)
        forever: Callable[[], Awaitable[object]] = asyncio.Event().wait
        if nats_urls:
            try:
                from connectonion.relay.nats import Cluster
            except ModuleNotFoundError:
                raise missing_extra("nats", "--nats") from None
            cluster = Cluster(nats_urls, self.state, log)
            await cluster.start()
            forever = cluster.run
        server = Acceptor(
            listener,
            lambda: _Socket(self),
            batch=min(256, self.state.limits.waiting),
            ssl=tls,
            ssl_handshake_timeout=self.state.limits.handshake_seconds if tls else None,
        )
        ready()
        try:
            await forever()
        finally:
            server.close()
            await self._hang_up()

    def route(self, connection: "_Socket", request: Request) -> Response | Handler | None:
        path = request.path.partition("?")[0]
        if path in ("/ws/announce", "/ws/input"):
            if any(origin.lower() not in self._origins for origin in request.headers.get_all("Origin")):
                self.state.metrics.drops["origin"].inc()
                return http_response(403, {"error": "web pages may connect only from an --origin of the relay"})
            if path == "/ws/input":
                return ClientStream(connection, self.state)
            return HostLink(connection, self.state, connection.local_names())
        if path.startswith(_LOOKUP):
            lookup = asyncio.create_task(self._look_up(connection, unquote(path.removeprefix(_LOOKUP))))
            self._lookups.add(lookup)
            lookup.add_done_callback(self._lookups.discard)
            return None
        if path == "/health":
            return self._health()
        if path == "/metrics":
            return http_response(200, generate_latest(self.state.metrics.registry), _METRICS_TYPE)
        return http_response(404, {"error": "this is a relay: give its URL as relay_url, or after --relay"})

    def _health(self) -> Response:
        """200 even without NATS, or a balancer would take every node out, and no host could be reached."""
        status = "degraded" if self._needs_nats and self.state.directory is None else "healthy"
        return http_response(200, {"status": status, "uptime": int(time.monotonic() - self._started)})

    async def _look_up(self, connection: ServerSocket, text: str) -> None:
        if not address.is_address(text):
            connection.respond(http_response(400, {"online": False, "endpoints": [], "error": "not an address"}))
            return
        route = await self.state.locate(address.parse(text))
        connection.respond(http_response(200, {"online": bool(route), "endpoints": route.endpoints if route else []}))

    async def _hang_up(self) -> None:
        for connection in list(self.sockets):
            connection.close()
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while self.sockets and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for connection in list(self.sockets):
            connection.abort()
        await asyncio.sleep(0)


class _Socket(ServerSocket):
    """An accepted connection. It counts as unauthenticated until it has announced, or named a host."""

    def __init__(self, relay: Relay) -> None:
        first_frame_bytes = min(FIRST_FRAME_BYTES, relay.state.limits.message_bytes)
        super().__init__(lambda _, request: relay.route(self, request), first_frame_bytes)
        self._relay = relay

    def local_names(self) -> set[tuple[str, int]]:
        """The (host, port) pairs that a peer may have dialled, if no proxy, NAT or DNS record is in between."""
        ip, port = self._transport.get_extra_info("sockname")[:2]
        ip = ip.removeprefix("::ffff:")
        return {(ip, port), ("localhost" if ip in ("127.0.0.1", "::1") else socket.gethostname().lower(), port)}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        state = self._relay.state
        self._relay.sockets.add(self)
        state.unauthenticated.enter(
            self, self._turn_away, seconds=state.limits.handshake_seconds, capacity=state.limits.waiting
        )

    def data_received(self, data: bytes) -> None:
        self._relay.state.budget.watch(self)
        super().data_received(data)

    def pause_writing(self) -> None:
        self._relay.state.budget.watch(self)
        super().pause_writing()

    @property
    def held_bytes(self) -> int:
        if self not in self._relay.sockets:
            return 0
        return self.unsent_bytes + len(self._core.reader.buffer) + len(self._fragments)

    def shed(self) -> None:
        self._relay.state.metrics.drops["out_of_buffer"].inc()
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.sockets.discard(self)
        self._relay.state.unauthenticated.leave(self)
        if isinstance(self._core.parser_exc, PayloadTooBig):
            self._relay.state.metrics.drops["too_large"].inc()
        self._core.reader.discard()  # free the buffers now: a reference cycle keeps them until the next collection
        self._fragments.clear()
        super().connection_lost(exc)

    def _turn_away(self, _reason: str) -> None:
        self._relay.state.metrics.drops["handshake"].inc()
        self.abort()
