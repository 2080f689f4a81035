"""A short way to Chromium for the DevTools commands that quick verbs are made of.

A command that passes Playwright's Python and then its Node driver costs more than the page takes to answer it. A
DevTools port would be short too, but it would open the owner's logins to every user of the machine. So this process
sits on Chromium's private pipe, passes the driver's messages on unchanged, and adds commands of its own:

    Playwright ── driver ── DevToolsPipe ── Chromium
                                 │
                           DirectSession

Events still go through Playwright. An answer could overtake them, and a verb would then take a page's old URL for its
present one. So an answer waits until Playwright has caught up with every event that came before it.
"""

import asyncio
import itertools
import json
import os
import re
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

from playwright.async_api import CDPSession, Error

from connectonion.browser.protocol import MAX_SOCKET_PATH
from connectonion.core.errors import UserError

LONG_TMPDIR = "TMPDIR is too long for Chromium's sockets. Set it to a path of under 60 bytes, such as /tmp"
LAUNCHER = os.path.join(os.path.dirname(__file__), "start_chromium.sh")

_FIRST_ID = 1_000_000_000  # the driver counts its own commands from 1
_OWN_ANSWER = re.compile(rb'\{"id":(1\d{9})\b')
# A command that the pipe answers itself, with the id of the session that sent it.
_ECHO = "Pipe.echo"
_ECHO_COMMAND = re.compile(rb'\{"id":\d+,"method":"Pipe\.echo"')
_CATCH_UP_SECONDS = 0.02  # of quiet after an event. Catching up then spares the next command the wait.


class _End(asyncio.Protocol):
    """One socket of the pipe. Each message on it is JSON, and ends with a NUL."""

    def __init__(self, on_message: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._unfinished: list[bytes] = []
        self.transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *endings, rest = data.split(b"\0")
        for ending in endings:
            message, self._unfinished = b"".join([*self._unfinished, ending]), []
            self._on_message(message)
        self._unfinished.append(rest)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def send(self, message: bytes) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.write(message + b"\0")


class DevToolsPipe:
    """Relays between Playwright's driver and Chromium. When either hangs up, so does the pipe."""

    def __init__(self) -> None:
        self.browser_session: CDPSession | None = None  # to catch up on; set once Chromium has started
        self._chromium = _End(self._from_chromium, self._close)
        self._to_driver = _End(lambda _: None, self._close)
        self._from_driver = _End(self._to_chromium, self._close)
        self._ids = itertools.count(_FIRST_ID)
        self._waiting: dict[int, tuple[str, asyncio.Future[bytes | None]]] = {}  # each command's session, and answer
        self.is_closed = False
        self._events = self._events_seen = 0  # how many were passed on, and how many Playwright is known to have had
        self._catching_up: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def joining(self, program: str) -> AsyncIterator[dict[str, str]]:
        """Yield the variables with which `LAUNCHER`, started in this block, hands over the pipe and runs `program`."""
        with tempfile.TemporaryDirectory(prefix="co-") as folder, socket.socket(socket.AF_UNIX) as listener:
            if len(os.fsencode(path := f"{folder}/pipe")) > MAX_SOCKET_PATH:
                raise UserError(LONG_TMPDIR)
            listener.bind(path)
            listener.listen()
            listener.setblocking(False)
            joined = asyncio.create_task(self._join(listener))
            try:
                yield {"CO_PYTHON": sys.executable, "CO_CHROMIUM": program, "CO_PIPE_SOCKET": path}
            finally:
                joined.cancel()
                await asyncio.wait([joined])

    async def _join(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        launcher, _ = await loop.sock_accept(listener)
        with launcher:
            launcher.settimeout(5)  # it sends as soon as it has connected
            fds = socket.recv_fds(launcher, 1, 3)[1]
        for fd, end in zip(fds, (self._chromium, self._to_driver, self._from_driver), strict=True):
            os.set_inheritable(fd, False)
            await loop.create_unix_connection(lambda end=end: end, sock=socket.socket(fileno=fd))  # type: ignore[misc]
        if self.is_closed:  # Chromium ended at once, before the driver's ends were there to be closed
            self._close()

    async def direct(self, session: CDPSession) -> "DirectSession":
        return DirectSession(self, (await session.send(_ECHO))["sessionId"])

    async def ask(self, session_id: str, method: str, params: dict[str, object]) -> bytes | None:
        """Chromium's answer to a command, or None if the session ends first."""
        if self.is_closed:
            return None
        number, answer = next(self._ids), asyncio.get_running_loop().create_future()
        self._waiting[number] = session_id, answer
        command = {"id": number, "method": method, "params": params, "sessionId": session_id}
        self._chromium.send(json.dumps(command).encode())
        try:
            return cast(bytes | None, await answer)
        finally:
            del self._waiting[number]

    def give_up(self, session_id: str | None) -> None:
        """Stop waiting for the answers of one session, or of all. Chromium sends none for a page that has died."""
        for its_session, answer in self._waiting.values():
            if session_id in (None, its_session) and not answer.done():
                answer.set_result(None)

    def _to_chromium(self, message: bytes) -> None:
        if not _ECHO_COMMAND.match(message):
            self._chromium.send(message)
            return
        command = json.loads(message)
        session = {"sessionId": command["sessionId"]}
        self._to_driver.send(json.dumps({"id": command["id"], "result": session, **session}).encode())

    def _from_chromium(self, message: bytes) -> None:
        if own := _OWN_ANSWER.match(message):
            _, answer = self._waiting.get(int(own[1]), (None, None))
            if answer and not answer.done():
                answer.set_result(message)
            return
        self._to_driver.send(message)
        if not message.startswith(b'{"id":'):
            self._events += 1
            self._catching_up = self._catching_up or asyncio.create_task(self._catch_up_when_quiet())

    async def _catch_up_when_quiet(self) -> None:
        while (events := self._events) > self._events_seen and self.browser_session:
            await asyncio.sleep(_CATCH_UP_SECONDS)
            if events == self._events:
                await self.catch_up()
        self._catching_up = None

    async def catch_up(self) -> None:
        """Return once Playwright has had every event so far. An echo travels behind them, on the same way."""
        events = self._events
        if events > self._events_seen and self.browser_session:
            with suppress(Error):  # the browser has closed, which was its last event
                await self.browser_session.send(_ECHO)
            self._events_seen = max(self._events_seen, events)

    def _close(self) -> None:
        self.is_closed, self.browser_session = True, None
        self.give_up(None)
        for end in (self._chromium, self._to_driver, self._from_driver):
            if end.transport:
                end.transport.close()


class DirectSession:
    """Sends commands straight to Chromium, on the session of one of Playwright's `CDPSession`s."""

    def __init__(self, pipe: DevToolsPipe, session_id: str) -> None:
        self._pipe, self._id = pipe, session_id
        self._has_ended = False

    @property
    def has_ended(self) -> bool:
        return self._has_ended or self._pipe.is_closed

    async def send(self, method: str, **params: object) -> Any:
        """The command's result. It fails with Playwright's `Error`, as it would through Playwright."""
        try:
            result = await self.send_ahead(method, **params)
        except Error:
            await self._pipe.catch_up()
            raise
        await self._pipe.catch_up()
        return result

    async def send_ahead(self, method: str, **params: object) -> Any:
        """As `send`, for a caller that does not mind if the answer overtakes events."""
        message = None if self._has_ended else await self._pipe.ask(self._id, method, params)
        if message is None:
            raise Error("the page has crashed or been closed")
        answer = json.loads(message.decode(errors="replace"))
        if "error" in answer:
            raise Error(f"Protocol error ({method}): {answer['error']['message']}")
        return answer["result"]

    def end(self) -> None:
        """The page has died, so fail its commands."""
        self._has_ended = True
        self._pipe.give_up(self._id)
