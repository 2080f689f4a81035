"""The ProxyCommand: an SSH server for the one client that started it, on its stdin and stdout.

It listens nowhere, so no other user can reach it, and it asks for no login. It calls with the key of whoever runs it.
"""

import asyncio
import os
import signal
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

import asyncssh

from connectonion.client.connection import Connector
from connectonion.core.text import printable
from connectonion.core.tuning import keep_chunks_on_the_heap
from connectonion.ssh import forwards
from connectonion.ssh.config import own_key
from connectonion.ssh.session import Session
from connectonion.ssh.stdio import Stdio

_PACKET_BYTES = 128 << 10  # that a client may send. Each packet costs much the same, whatever its size.
_GOODBYE_SECONDS = 1  # for the host to hear that its calls have ended
# Clients keep OpenSSH's ways for a server of that name: ssh says when its stdout has closed, and AsyncSSH gives the two
# paths of a link in the order that the host expects.
_VERSION = "OpenSSH_compatible connectonion-exec"


class _Server(asyncssh.SSHServer):
    _connection: asyncssh.SSHServerConnection

    def __init__(self, connector: Connector, tasks: set[asyncio.Task[None]]) -> None:
        self._connector, self._tasks = connector, tasks

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not isinstance(exc, asyncssh.Error | OSError):  # ssh itself would only say "Broken pipe"
            _report(f"internal error, with AsyncSSH {asyncssh.__version__}: {exc!r}")

    async def begin_auth(self, username: str) -> bool:
        """ssh is let in once the host has let us in. Otherwise it is told why, since it may not show our stderr."""
        driver = await asyncio.to_thread(self._connector.after_handshake)
        if driver.failure:
            self._connection.disconnect(asyncssh.DISC_BY_APPLICATION, printable(f"co: {driver.failure}"))
        return driver.failure is not None

    def session_requested(self) -> Session:
        return Session(self._connector, self._tasks)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Awaitable[asyncssh.SSHTCPSession[bytes]]:
        return forwards.connect(self._connector, dest_host, dest_port)

    def server_requested(self, listen_host: str, listen_port: int) -> Awaitable[asyncssh.SSHListener | bool]:
        """Whichever address is asked for, the host listens on loopback alone, as sshd does by default."""
        return forwards.Listener(self._connector, self._connection, listen_host, listen_port, _report).start()


def _report(problem: str) -> None:
    with suppress(OSError):
        os.write(2, f"co: {printable(problem)}\r\n".encode(errors="replace"))


async def serve(connector: Connector) -> None:
    """Until the client hangs up."""
    tasks: set[asyncio.Task[None]] = set()
    key, stdio = own_key(), Stdio()
    keep_chunks_on_the_heap()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stdio.close)
    with suppress(asyncssh.Error, OSError):  # the client left early, or was told why it cannot go on
        connection = await asyncssh.connect_reverse(  # the only way in that takes a transport, and not a socket
            tunnel=stdio,  # type: ignore[arg-type]  # it is used as a transport, and not as the channel in the type
            server_factory=partial(_Server, connector, tasks),
            server_host_keys=[key],
            server_version=_VERSION,
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            gss_host=None,
            login_timeout=0,
            max_pktsize=_PACKET_BYTES,
        )
        await connection.wait_closed()
    if tasks:
        await asyncio.wait(tasks, timeout=_GOODBYE_SECONDS)
    connector.close()
    with suppress(TimeoutError):
        await asyncio.wait_for(stdio.all_sent.wait(), _GOODBYE_SECONDS)
