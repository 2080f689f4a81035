"""The HTTP proxy through which a sandbox reaches the hosts that its scope lists, and no others."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from connectonion.access.network import host_and_port, is_address, is_listed, why_not_resolved_to
from connectonion.core.errors import ConnectOnionError
from connectonion.proxy.streams import Streams, relay

_HEAD_SECONDS = _CONNECT_SECONDS = 30
_MAX_CONNECTIONS = 128  # each takes two of the host's descriptors
_OWN_LOOPBACK = ("localhost", "127.0.0.1")
_HOP_HEADERS = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


class ProxyRequest(NamedTuple):
    """Where a client wants to go."""

    host: str
    port: int
    head: bytes | None  # what to send there first; None for a tunnel


class _RefusedError(ConnectOnionError):
    """The reason that the proxy will not connect."""


def parse_request(head: bytes) -> ProxyRequest:
    """Reads `CONNECT host:port` or `METHOD http://host/path`. Raises ValueError for anything else."""
    first, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    method, target, version = first.decode("ascii").split(" ")
    url = urlsplit(f"//{target}" if method == "CONNECT" else target)
    if not url.hostname or not first.decode().isprintable() or (method != "CONNECT" and url.scheme != "http"):
        raise ValueError(target)
    host = url.hostname.removesuffix(".")
    if method == "CONNECT":
        return ProxyRequest(host, url.port or 443, None)
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # One request for each connection, since a client would send the next one here whatever host it is for.
    ours = f"{method} {path} {version}\r\nHost: {url.netloc.rpartition('@')[2]}\r\nConnection: close".encode()
    kept = [line for line in headers if line.partition(b":")[0].lower() not in _HOP_HEADERS]
    return ProxyRequest(host, url.port or 80, b"\r\n".join([ours, *kept, b"", b""]))


class Proxy:
    """Listens inside one sandbox, and connects from the host.

    `new_socket` makes a socket on the sandbox's network. `log_refusal` is given the target and the reason.
    """

    def __init__(
        self,
        listed: Sequence[str],
        new_socket: Callable[[], Awaitable[socket.socket]],
        log_refusal: Callable[[str, str], None],
    ) -> None:
        self._listed, self._new_socket, self._log_refusal = listed, new_socket, log_refusal
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._serving: asyncio.Task[None] | None = None

    async def start(self) -> dict[str, str]:
        """Returns the variables that name the proxy."""
        listener = await self._new_socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        self._serving = asyncio.create_task(self._accept(listener))
        variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{listener.getsockname()[1]}")
        if not any(host_and_port(entry)[0] in (*_OWN_LOOPBACK, "::1") for entry in self._listed):
            variables["no_proxy"] = "localhost,127.0.0.1,::1"
        return variables | {name.upper(): value for name, value in variables.items()}

    def close(self) -> None:
        if self._serving:
            self._serving.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            async with asyncio.TaskGroup() as clients:
                while await self._slots.acquire():
                    try:
                        client, _ = await asyncio.get_running_loop().sock_accept(listener)
                    except OSError:  # the host is out of descriptors for now
                        self._slots.release()
                        await asyncio.sleep(1)
                    else:
                        clients.create_task(self._serve(client))

    async def _serve(self, client: socket.socket) -> None:
        with suppress(OSError, RuntimeError):  # uvloop raises the second for a connection that has closed
            await self._answer(*await asyncio.open_connection(sock=client))
        self._slots.release()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(_HEAD_SECONDS):
                request = parse_request(await reader.readuntil(b"\r\n\r\n"))
            async with asyncio.timeout(_CONNECT_SECONDS):
                server = await self._connect(request)
        except (ValueError, EOFError, asyncio.LimitOverrunError):
            writer.write(_response("400 Bad Request", "this is the sandbox's proxy; it takes CONNECT and http:// URLs"))
        except _RefusedError as reason:
            self._log_refusal(f"{request.host}:{request.port}", str(reason))
            writer.write(_response("403 Forbidden", str(reason)))
        except OSError as error:
            writer.write(_response("502 Bad Gateway", f"the host could not connect: {error or 'no answer'}"))
        else:
            if request.head is None:
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                server[1].write(request.head)
            await relay((reader, writer), server)
        finally:
            writer.close()

    async def _connect(self, request: ProxyRequest) -> Streams:
        host, port, _ = request
        try:
            addresses = await self._permitted_addresses(host, port)
        except _RefusedError:
            if host in _OWN_LOOPBACK and (own := await self._connect_inside(port)):
                return own
            raise
        for address in addresses[:-1]:
            with suppress(OSError):
                async with asyncio.timeout(_CONNECT_SECONDS / 6):
                    return await asyncio.open_connection(address, port)
        return await asyncio.open_connection(addresses[-1], port)

    async def _permitted_addresses(self, host: str, port: int) -> list[str]:
        """The addresses to dial for a listed host. They are checked here, so no second look-up can give another."""
        if not is_listed(host, port, self._listed):
            raise _RefusedError(f"{host}:{port} is not in this caller's `network` list in host.yaml")
        if is_address(host):
            return [host]
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(info[4][0]) for info in found]
        if reason := why_not_resolved_to(host, addresses):
            raise _RefusedError(reason)
        return addresses

    async def _connect_inside(self, port: int) -> Streams | None:
        """Connect to the sandbox's own loopback, which clients ask the proxy for when the list names the host's."""
        with await self._new_socket() as inside, suppress(OSError):
            await asyncio.get_running_loop().sock_connect(inside, ("127.0.0.1", port))
            return await asyncio.open_connection(sock=inside.dup())
        return None


def _response(status: str, text: str) -> bytes:
    body = f"co: {text}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body
