"""The SOCKS5 proxy that makes every connection of a guest's Chromium, and only those that its `UrlPolicy` permits.

`request_filter` explains refusals, but cannot enforce them all: it sees no WebSocket, and Chromium would look a name
up again after its check. Here the address that was checked is the one that is dialled.

A guest has a whole Chromium, since the contexts of one share a clipboard and keep nothing on disk.
"""

import asyncio
import base64
import ipaddress
import os
import socket
from contextlib import suppress
from urllib.parse import SplitResult, unquote

from connectonion.browser.resolver import Resolver
from connectonion.browser_grammar.url_policy import BrowserRefusal, UrlPolicy, canonical_host
from connectonion.core.errors import UserError
from connectonion.net.passing import ask_for_connection
from connectonion.net.tcp import describe

_CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 5
_KEPT_FAILURES = 100
_MAX_CONNECTIONS = 512  # each takes two of the descriptors that all browsers share
_NO_LOGIN, _CONNECT_TO_NAME = b"\5\0", b"\5\1\0\3"  # Chromium sends every host as a name, even an address
_CONNECTED, _FAILED = (b"\5" + code + b"\0\1" + bytes(6) for code in (b"\0", b"\1"))

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class GuestProxy:
    """Listens on loopback. `onward` is the owner's BROWSER_PROXY, through which it then connects."""

    def __init__(self, url_policy: UrlPolicy, onward: SplitResult | None, guest: str = "") -> None:
        self._url_policy, self._onward, self._guest = url_policy, onward, guest
        self.resolver = Resolver()
        self._server: asyncio.Server | None = None
        self._serving: set[asyncio.Task[None]] = set()
        self.failures: dict[str, UserError] = {}  # the latest for each host, since SOCKS tells Chromium no reason

    async def start(self) -> str:
        """Returns its URL."""
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        return f"socks5://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._hang_up()

    def set_url_policy(self, url_policy: UrlPolicy) -> None:
        """A change ends the open connections, which the new policy may forbid."""
        if url_policy != self._url_policy:
            self._url_policy = url_policy
            self._hang_up()

    def _hang_up(self) -> None:
        for task in self._serving:
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._serving) >= _MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._serve(reader, writer))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, ValueError, RuntimeError):  # uvloop raises the last for a closed connection
            if self._onward and self._onward.username and not _is_own_user(writer):
                return  # another user of this machine would get the use of the owner's proxy login
            async with asyncio.timeout(_CONNECT_SECONDS):
                host, port = await _read_request(reader, writer)
            try:
                server = await self._connect(host, port)
            except UserError as error:
                self.failures = dict([*self.failures.items(), (host, error)][-_KEPT_FAILURES:])
                writer.write(_FAILED)
            else:
                writer.write(_CONNECTED)
                await _relay((reader, writer), server)

    async def _connect(self, host: str, port: int) -> _Streams:
        addresses = await self.resolver.addresses(host)
        reason = self._url_policy.objection_outside_sandbox(host, port, addresses)
        if self._url_policy.sandbox and self._url_policy.is_in_sandbox(host, port):
            try:
                sock = await ask_for_connection(self._url_policy.sandbox, f"{self._guest} {host} {port}")
                return await asyncio.open_connection(sock=sock)
            except OSError as error:
                if reason:  # else `local: true` opens the host's own port to it
                    raise UserError(
                        f"cannot connect to port {port} in your sandbox: {describe(error)}. Is its server running?"
                    ) from None
        if reason:
            raise BrowserRefusal(reason)
        permitted = [address for address in addresses if self._url_policy.may_dial(host, port, address)]
        if not addresses and self._onward and self._url_policy.names(host, port):
            permitted = [host]  # only the owner's proxy knows it, and it may be private there
        problem = "its name has no address"
        for address in permitted:
            try:
                async with asyncio.timeout(_CONNECT_SECONDS if address == permitted[-1] else _NEXT_ADDRESS_SECONDS):
                    if self._onward:
                        return await _tunnel(self._onward, address, port)
                    return await asyncio.open_connection(address, port)
            except (OSError, EOFError, asyncio.LimitOverrunError) as error:
                problem = str(error) or "no answer"
        raise UserError(f"cannot connect to {host}: {problem}. Check the address, and try again.")


async def _read_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> tuple[str, int]:
    """The host and port that a SOCKS5 client asks for. Raises ValueError for anything else."""
    version, methods = await reader.readexactly(2)
    if version != 5:
        raise ValueError("not SOCKS5")
    await reader.readexactly(methods)
    writer.write(_NO_LOGIN)
    head = await reader.readexactly(5)
    if head[:4] != _CONNECT_TO_NAME:
        raise ValueError("not a request to connect")
    target = await reader.readexactly(head[4] + 2)
    return canonical_host(target[:-2].decode("ascii")), int.from_bytes(target[-2:])


async def _tunnel(proxy: SplitResult, host: str, port: int) -> _Streams:
    """Connect through an HTTP or SOCKS5 proxy."""
    default_port = {"http": 80, "https": 443}.get(proxy.scheme, 1080)
    reader, writer = await asyncio.open_connection(
        proxy.hostname, proxy.port or default_port, ssl=proxy.scheme == "https" or None
    )
    try:
        if proxy.scheme.startswith("socks"):
            writer.write(b"\5\1\0")
            await reader.readexactly(2)
            writer.write(_CONNECT_TO_NAME + bytes([len(host)]) + host.encode() + port.to_bytes(2))
            _, failure, _, kind, first = await reader.readexactly(5)
            await reader.readexactly({1: 3, 4: 15}.get(kind, first) + 2)  # the rest of an address, and a port
        else:
            target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
            header = f"Proxy-Authorization: Basic {login}\r\n" if proxy.username else ""
            writer.write(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{header}\r\n".encode())
            failure = not (await reader.readuntil(b"\r\n\r\n")).partition(b" ")[2].startswith(b"2")
        if failure:
            raise OSError("the host's BROWSER_PROXY refused")
    except BaseException:
        writer.close()
        raise
    return reader, writer


async def _relay(client: _Streams, server: _Streams) -> None:
    """Copy both ways until the server has finished."""
    upload = asyncio.create_task(_copy(client[0], server[1]))
    try:
        await _copy(server[0], client[1])
    finally:
        upload.cancel()
        server[1].close()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    try:
        while data := await source.read(1 << 18):
            sink.write(data)
            await sink.drain()
        sink.write_eof()
    except (OSError, RuntimeError):
        sink.close()


def _is_own_user(client: asyncio.StreamWriter) -> bool:
    """Whether this user owns the other end of a loopback connection. Only Linux says, so elsewhere this raises."""
    ends = [client.get_extra_info(name) for name in ("peername", "sockname")]
    wanted = [f"{socket.htonl(int(ipaddress.ip_address(host))):08X}:{port:04X}" for host, port in ends]
    with open("/proc/net/tcp") as table:
        return any(row[1:3] == wanted and row[7] == str(os.getuid()) for row in map(str.split, table))
