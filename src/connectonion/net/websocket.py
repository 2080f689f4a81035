"""An asyncio WebSocket on the sans-I/O core of `websockets`.

Messages go straight from the socket's callback to their handler, and all that one loop iteration sends leaves in
one write. Going through the library's own connection class would cost a task switch and a system call for each.
"""

import asyncio
import json
import logging
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Protocol, cast

from websockets.client import ClientProtocol
from websockets.datastructures import Headers
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from connectonion.core.url import Url
from connectonion.net.dial import open_tcp
from connectonion.net.frame_sorter import FrameSorter
from connectonion.protocol.frames import GATHERED_BYTES, Message
from connectonion.protocol.websocket import BINARY, OURS, USER_AGENT, UpgradeError, frame_head

_CONGESTED_BYTES = 256 << 10
_END_OF_HEAD = b"\r\n\r\n"
_CLOSE_SECONDS = 5
_UNACKNOWLEDGED_MS = 90_000
_MAX_UNREAD_PONGS = 1000

_quiet = logging.Logger("websockets", logging.CRITICAL)  # strangers' malformed requests are not logged


class Handler(Protocol):
    """What receives a WebSocket's messages."""

    def receive(self, message: Message) -> None: ...

    def on_closed(self) -> None: ...


class WebSocket(asyncio.Protocol):
    """An open connection, on either side."""

    def __init__(self, core: ServerProtocol | ClientProtocol) -> None:
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._flush_due = False
        self._sorter: FrameSorter | None = None
        self._fragments = bytearray()
        self._is_text = False
        self._unread_pongs = 0
        self._abort_timer: asyncio.TimerHandle | None = None
        self.handler: Handler | None = None
        self.heard_at = self._loop.time()
        self.writable = asyncio.Event()  # cleared while the peer is behind; stays set once the socket has closed
        self.writable.set()

    @property
    def peer_ip(self) -> str:
        return str((self._transport.get_extra_info("peername") or ("unknown",))[0])

    @property
    def is_open(self) -> bool:
        return self._core.state is State.OPEN and not self._transport.is_closing()

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def limit_messages(self, size: int) -> None:
        self._core.max_message_size = size

    def send(self, message: Message, *, at_once: bool = False) -> None:
        """Never blocks and never fails. Whoever sends much waits on `writable` in between."""
        if not self.is_open:
            return
        if isinstance(message, str):
            self._core.send_text(message.encode())
        else:
            self._core.send_binary(message)
        if at_once or len(message) > GATHERED_BYTES:
            self._flush()
        elif not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def ping(self) -> None:
        """Any live peer's answer moves `heard_at`."""
        if self.is_open:
            self._core.send_ping(b"")
            self._flush()

    def set_reading(self, reading: bool) -> None:
        if reading:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()

    def close(self) -> None:
        """Send what is queued, then hang up. The handler gets no further message."""
        if self.is_open:
            self._core.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
            self._transport.resume_reading()
            self._abort_later()
        elif self._abort_timer is None:
            self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_CONGESTED_BYTES)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)

    def data_received(self, data: bytes) -> None:
        self.heard_at = self._loop.time()
        if self._sorter:
            for piece in self._sorter.sort(data):
                if isinstance(piece, bytes):
                    self._parse(piece)
                elif self.handler and self.is_open:
                    self.handler.receive(piece)
        else:
            was_open = self.is_open
            self._parse(data)
            if self.is_open and not was_open and data.find(_END_OF_HEAD) == len(data) - len(_END_OF_HEAD) > 0:
                core = self._core  # it has read the head and no more, so a frame starts with the next byte
                self._sorter = FrameSorter(lambda: core.max_message_size, expects_mask=isinstance(core, ServerProtocol))
        self._flush()
        if self._core.close_expected():  # a server that sent its Close may never hang up
            self._abort_later()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._abort_timer:
            self._abort_timer.cancel()
        self.writable.set()
        handler, self.handler = self.handler, None
        if handler:
            handler.on_closed()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self._unread_pongs = 0
        self.writable.set()

    def _parse(self, data: bytes) -> None:
        self._core.receive_data(data)
        for event in self._core.events_received():
            if isinstance(event, Frame):
                self._frame_received(event)
            else:
                self._http_received(event)

    def _http_received(self, event: Request | Response) -> None:
        raise NotImplementedError

    def _frame_received(self, frame: Frame) -> None:
        if frame.opcode > Opcode.BINARY:
            if not self.writable.is_set():  # the core answers each ping, whether or not the peer reads
                self._unread_pongs += 1
                if self._unread_pongs > _MAX_UNREAD_PONGS:
                    self.abort()
            return
        if self.handler is None or self._abort_timer or self._transport.is_closing():
            return
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        data = frame.data
        if self._fragments or not frame.fin:
            self._fragments += data
            if not frame.fin:
                return
            data, self._fragments = self._fragments, bytearray()
        self.handler.receive(str(data, errors="replace") if self._is_text else bytes(data))

    def _flush(self) -> None:
        self._flush_due = False
        writes = self._core.data_to_send()
        if not writes or self._transport.is_closing():
            return
        self._transport.write(writes[0] if len(writes) == 1 else b"".join(writes))
        if not writes[-1]:  # the core's sign for the end of the stream
            self._abort_later()
            if self._transport.can_write_eof():
                self._transport.write_eof()  # closing with unread input would reset, and lose our last message
            else:
                self._transport.close()

    def _abort_later(self) -> None:
        self._abort_timer = self._abort_timer or self._loop.call_later(_CLOSE_SECONDS, self.abort)


class ServerSocket(WebSocket):
    """One accepted connection. `route` answers its request: with a Response, or a Handler to make it a WebSocket."""

    def __init__(self, route: "Callable[[ServerSocket, Request], Response | Handler | None]", max_size: int) -> None:
        self._server = ServerProtocol(max_size=max_size, logger=_quiet)
        super().__init__(self._server)
        self._route = route

    def send(self, message: Message, *, at_once: bool = False) -> None:
        """A server's frames have no mask, so a binary one can leave as it is. The library would first copy it."""
        if isinstance(message, str) or not (at_once or len(message) > GATHERED_BYTES):
            super().send(message, at_once=at_once)
        elif self.is_open:
            self._flush()
            self._transport.write(frame_head(BINARY, len(message)))  # uvloop sends the two in one system call
            self._transport.write(message)

    def respond(self, response: Response) -> None:
        """For a `route` that returned None because it had to wait for the answer."""
        if not self._transport.is_closing() and not self._server.eof_sent:
            self._server.send_response(response)
            self._flush()

    def _http_received(self, event: Request | Response) -> None:
        assert isinstance(event, Request)
        if self._server.eof_sent:
            return  # what followed the request was already malformed
        answer = self._route(self, event)
        if isinstance(answer, Response):
            self.respond(answer)
        elif answer is not None:
            self.handler = answer
            accepted = self._server.accept(event)
            accepted.headers[OURS] = "1"
            self.respond(accepted)


class _OutboundSocket(WebSocket):
    def __init__(self, url: Url, handler: Handler, max_size: int) -> None:
        self._client = ClientProtocol(parse_uri(str(url)), max_size=max_size, logger=_quiet)
        super().__init__(self._client)
        self._future_handler = handler
        self.upgraded: asyncio.Future[bool] = self._loop.create_future()
        self.refusal: UpgradeError | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        request = self._client.connect()
        request.headers["User-Agent"] = USER_AGENT
        self._client.send_request(request)
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self.upgraded.done():
            self.upgraded.set_result(False)

    def _http_received(self, event: Request | Response) -> None:
        if self.is_open and not self.upgraded.done():
            self.handler = self._future_handler
            self.upgraded.set_result(True)
            return
        if isinstance(event, Response):
            self.refusal = UpgradeError(event.status_code, "".join(event.headers.get_all("Location")))
        self.abort()


async def dial(url: Url, handler: Handler, *, max_size: int, timeout: float) -> WebSocket:
    """Raises OSError. The handler hears nothing of a connection that never opened."""
    sock = await asyncio.to_thread(open_tcp, url, timeout)
    tls: dict[str, Any] = {"ssl": True, "server_hostname": url.host} if url.tls else {}
    outbound = _OutboundSocket(url, handler, max_size)
    async with asyncio.timeout(timeout):
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: outbound, sock=sock, **tls)
        try:
            if not await outbound.upgraded:
                raise ConnectionError(outbound.refusal or "it did not accept a WebSocket")
        except BaseException:
            transport.abort()
            raise
    return outbound


def http_response(status: int, body: dict[str, Any] | bytes, content_type: str = "application/json") -> Response:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = Headers({"Content-Type": content_type, "Content-Length": str(len(data)), "Connection": "close"})
    return Response(status, HTTPStatus(status).phrase, headers, data)
