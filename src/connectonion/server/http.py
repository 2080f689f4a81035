"""The host's port: `/health`, `/info`, `/metrics`, the relay's lookup route about itself, and the WebSocket."""

import asyncio
import time
from typing import Any

from websockets.http11 import Request, Response

from connectonion import __version__
from connectonion.net.websocket import Handler, ServerSocket, http_response
from connectonion.protocol.frames import Message
from connectonion.protocol.handshake import EXTENSIONS
from connectonion.server.state import HostState
from connectonion.server.transport import OpenSession

_PROTOCOL = {"name": "oip", "version": "0.1", "min_version": "0.1", "max_version": "0.1", "websocket_path": "/ws"}
_MAX_UNSENT_BYTES = 48 << 20


class HttpRouter:
    """Answers the requests that come to the host's port, and opens a session for each WebSocket."""

    def __init__(self, host: HostState, open_session: OpenSession, *, direct: bool) -> None:
        self._host, self._open_session, self._direct = host, open_session, direct
        self._started = time.monotonic()

    def accept(self) -> ServerSocket:
        limits = self._host.dispatcher.refresh().settings.limits
        socket = ServerSocket(self._route, limits.handshake_bytes)
        socket.handler = _AwaitingRequest(self._host, socket)
        return socket

    def _route(self, socket: ServerSocket, request: Request) -> Response | Handler:
        host, path = self._host, request.path.partition("?")[0].rstrip("/")
        if path in ("/ws", "/ws/input"):
            # Otherwise any page in a browser on this machine could drive a host that listens on loopback.
            origins = [origin.rstrip("/").lower() for origin in host.settings.origins]
            if any(origin.lower() not in origins for origin in request.headers.get_all("Origin")):
                return http_response(403, {"error": "this Origin is not listed under `origins:` in host.yaml"})
            host.unauthenticated.leave(socket)
            return _DirectTransport(socket, self._open_session)
        if path == "/health":
            uptime = int(time.monotonic() - self._started)
            problem = host.dispatcher.problem() or host.trust.problem()
            code, status = (503, problem) if problem else (200, "healthy")
            return http_response(code, {"status": status, "agent": host.name, "uptime": uptime})
        if path == "/info":
            return http_response(200, self._info())
        if path == "/metrics":
            from connectonion.server import metrics  # here, so that a host that is never scraped never loads it

            return metrics.respond(host, socket.peer_ip, request)
        if path.lower() == f"/api/agents/{host.address}":
            named = request.headers.get_all("Host")[:1] if self._direct else []
            endpoints = [url for name in named for url in (f"http://{name}", f"ws://{name}/ws")]
            return http_response(200, {"online": True, "endpoints": endpoints})
        return http_response(404, {"online": False, "error": f"not found. This is the host {host.address}"})

    def _info(self) -> dict[str, Any]:
        host = self._host
        info: dict[str, Any] = {
            "name": host.name,
            "address": host.address,
            "tools": list(host.dispatcher.tools),
            "model": host.model_name,
            "trust": host.trust.level,
            "version": __version__,
            "skills": [],
            "accepted_inputs": {"text": True, "images": True, "files": True},
            "protocol": _PROTOCOL,
            "extensions": EXTENSIONS,
        }
        if offer := host.trust.offer():
            info["onboard"] = {"invite_code": "invite_code" in offer.methods, "payment": offer.payment_amount}
        return info


class _AwaitingRequest:
    """A connection that has not yet asked for a WebSocket, and so counts as unauthenticated."""

    def __init__(self, host: HostState, socket: ServerSocket) -> None:
        self._unauthenticated, self._socket = host.unauthenticated, socket
        limits = host.settings.limits
        loop = asyncio.get_running_loop()
        host.unauthenticated.enter(
            socket,
            lambda _: loop.call_soon(socket.abort),  # by then it has its transport
            seconds=limits.handshake_seconds,
            capacity=limits.unauthenticated_connections,
        )

    def receive(self, message: Message) -> None:
        self._socket.abort()

    def on_closed(self) -> None:
        self._unauthenticated.leave(self._socket)


class _DirectTransport:
    """A session's own socket."""

    carries_binary = True
    max_message_bytes = None

    def __init__(self, socket: ServerSocket, open_session: OpenSession) -> None:
        self._socket = socket
        self.source = socket.peer_ip.removeprefix("::ffff:")
        self.writable, self.limit_messages = socket.writable, socket.limit_messages
        self.close = socket.close
        self._resuming: asyncio.Task[None] | None = None
        self._session = open_session(self)
        self.on_closed = self._session.on_closed

    @property
    def heard_at(self) -> float:
        return self._socket.heard_at

    def send(self, message: Message) -> None:
        self._socket.send(message, at_once=True)  # the session has already gathered what it could

    def receive(self, message: Message) -> None:
        self._session.receive(message)
        if not self.writable.is_set() and not self._resuming and self._socket.unsent_bytes > _MAX_UNSENT_BYTES:
            self._socket.set_reading(False)  # a caller that asks and never reads must not grow the host
            self._resuming = asyncio.create_task(self._resume())

    async def _resume(self) -> None:
        await self.writable.wait()
        self._resuming = None
        self._socket.set_reading(True)
