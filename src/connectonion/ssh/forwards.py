"""SSH's TCP channels as forwards. `-L`, `-D` and `-W` all ask for a connection, and `-R` for a port to listen on."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

import asyncssh
from asyncssh.stream import SSHTCPStreamSession

from connectonion.client.connection import Connector
from connectonion.client.forward import RemoteForward
from connectonion.client.tunnel import open_connection
from connectonion.core.errors import BLOCKED, ConnectOnionError
from connectonion.core.text import printable
from connectonion.protocol.frames import CHUNK_BYTES

_ALL_THAT_WAITS = 16 << 20  # over a channel's window: see `Session.data_received`
_Reader = asyncio.StreamReader | asyncssh.SSHReader[bytes]
_Writer = asyncio.StreamWriter | asyncssh.SSHWriter[bytes]


async def connect(connector: Connector, host: str, port: int) -> asyncssh.SSHTCPSession[bytes]:
    """A session that carries one connection from the host's side. Raises ChannelOpenError, whose reason ssh shows."""
    try:
        far = await open_connection(connector, host, port)
    except ConnectOnionError as error:
        code = asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED if error.exit_code == BLOCKED else asyncssh.OPEN_CONNECT_FAILED
        raise asyncssh.ChannelOpenError(code, printable(str(error))) from None
    return SSHTCPStreamSession[bytes](lambda reader, writer: _join(reader, writer, far))


class Listener(asyncssh.SSHListener):
    """A port on the host's loopback, whose connections go to the client. `report` tells the user of a failure."""

    def __init__(
        self,
        connector: Connector,
        connection: asyncssh.SSHServerConnection,
        name: str,
        port: int,
        report: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._connection, self._name, self._port, self._report = connection, name, port, report
        self._forward = RemoteForward(connector, port, self._dial, report=report)

    async def start(self) -> "Listener | bool":
        """Itself, or False if the host will not listen."""
        try:
            self._port = await self._forward.start()
        except ConnectOnionError as error:
            self._report(str(error))
            return False
        self._connection.create_task(self._report_loss())
        return self

    def get_port(self) -> int:
        return self._port

    def close(self) -> None:
        self._forward.stop_listening()

    async def _report_loss(self) -> None:
        try:
            await self._forward.wait()
        except ConnectOnionError as error:
            self._report(str(error))

    async def _dial(self) -> socket.socket:
        try:
            reader, writer = await self._connection.open_connection(self._name, self._port, "127.0.0.1", 1)
        except asyncssh.Error as error:
            raise ConnectionRefusedError(error.reason) from None
        near, far = socket.socketpair()
        self._connection.create_task(_join(reader, writer, near))
        return far


async def _join(reader: asyncssh.SSHReader[bytes], writer: asyncssh.SSHWriter[bytes], far: socket.socket) -> None:
    """Carry both directions until each has ended, or one has broken."""
    far_reader, far_writer = await asyncio.open_connection(sock=far, limit=CHUNK_BYTES)
    copies = [asyncio.create_task(_copy(*ends)) for ends in ((reader, far_writer), (far_reader, writer))]

    async def hang_up() -> None:
        """Once the client has closed, and all that it sent has gone on, wait for no answer."""
        await writer.channel.wait_closed()
        await asyncio.wait(copies[:1])
        far_writer.close()

    hanging_up = asyncio.create_task(hang_up())
    try:
        with suppress(OSError, asyncssh.Error):
            await asyncio.gather(*copies)
    finally:
        for task in (*copies, hanging_up):
            task.cancel()
        far_writer.close()
        writer.close()


async def _copy(reader: _Reader, writer: _Writer) -> None:
    while data := await reader.read(_ALL_THAT_WAITS):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
