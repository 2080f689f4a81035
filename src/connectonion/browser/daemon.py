"""The daemon's process: it serves the socket that `lifecycle` hands over, and ends with the last of its browsers."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NamedTuple, cast

import uvloop

from connectonion.browser import client, protocol
from connectonion.browser.handler import DaemonRequest, RequestHandler
from connectonion.browser.verbs.context import polling
from connectonion.browser_grammar.callers import RemoteCaller
from connectonion.core.command import CommandResult
from connectonion.core.errors import UserError
from connectonion.core.text import parse_duration
from connectonion.core.tuning import raise_descriptor_limit

log = logging.getLogger(__name__)
MAX_GUESTS = 8  # whose browsers run at once; each is a Chromium, of some hundreds of megabytes
_IDLE_SECONDS = 3600
_UNUSED_SECONDS = 2  # for a daemon whose starter left before it asked for anything
_POLL_SECONDS = 0.5


class _Running(NamedTuple):
    """A browser, and the task that ends once it has closed."""

    handler: RequestHandler
    life: asyncio.Task[None]


class Daemon:
    """Accepts connections, and gives each request to its caller's browser."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._path: str = listener.getsockname()
        self._idle_seconds = _idle_seconds()
        self._browsers: dict[str | None, _Running] = {}  # by a guest's profile; the owner's is under None
        self._ended: set[str | None] = set()  # those that have run, and closed
        self._requests = 0
        self.closing = asyncio.Event()
        self.clients: set[_Client] = set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self.closing.set)
        server = await loop.create_unix_server(lambda: _Client(self), sock=self._listener, backlog=1024)
        log.info("listening on %s", self._path)
        log.info("ending: %s", await self._reason_to_end())
        server.close()
        with suppress(OSError):
            os.unlink(self._path)
        self.closing.set()
        for one in list(self.clients):
            one.close_if_idle()
        for running in self._browsers.values():
            running.handler.closing.set()
        await asyncio.gather(*(running.life for running in self._browsers.values()))
        async for _ in polling(1):  # for the last replies to leave
            if not self.clients:
                return

    async def answer(self, fields: dict[str, Any]) -> CommandResult:
        self._requests += 1
        try:
            return await self._answer(DaemonRequest(fields))
        except UserError as error:
            return CommandResult.of_error(error)
        except Exception as error:
            log.exception("a command failed")
            failure = UserError(f"the browser failed ({type(error).__name__}). See {protocol.log_path()}")
            return CommandResult.of_error(failure)
        finally:
            self._requests -= 1
            self._end_if_empty()

    async def _answer(self, request: DaemonRequest) -> CommandResult:
        if request.caller is None and client.ends_daemon(request.command):
            self.closing.set()
            return client.announce(request.command, client.CLOSED)
        running = await self._browser_for(request)
        if running is None:
            return client.without_browser(request.command)
        reply = await running.handler.answer(request)
        if running.handler.closing.is_set():
            await asyncio.wait([running.life])
        return reply

    async def _browser_for(self, request: DaemonRequest) -> _Running | None:
        """The caller's browser, made if the request calls for that."""
        guest, command = request.guest, request.command
        key = guest.profile if guest else None
        while (running := self._browsers.get(key)) and running.handler.closing.is_set():
            await asyncio.wait([running.life])
        # A new guest begins on an empty page. One whose browser has closed is told so, as the owner is.
        begins = guest and key not in self._ended and command.verb.on_tab and command.tab in (None, "main")
        if running or not (request.fields["starts"] or begins):
            return running
        if self.closing.is_set():
            raise UserError("the command was cancelled: the browser was closed")
        if guest:
            self._make_room(guest)
        handler = RequestHandler(guest)
        running = self._browsers[key] = _Running(handler, asyncio.create_task(self._live(key, handler)))
        return running

    def _make_room(self, newcomer: RemoteCaller) -> None:
        """At the limit, close the guest's browser that was used least lately. A stranger displaces only strangers."""
        handlers = [running.handler for running in self._browsers.values()]
        guests = [(one, one.guest.is_stranger) for one in handlers if one.guest and not one.closing.is_set()]
        if len(guests) < MAX_GUESTS:
            return
        spare = [
            (not is_stranger, one.last_use, one)
            for one, is_stranger in guests
            if (not one.commands and is_stranger == newcomer.is_stranger) or is_stranger > newcomer.is_stranger
        ]
        if not spare:
            raise UserError(f"{MAX_GUESTS} guests' browsers are in use, the limit. Try again later.")
        min(spare, key=lambda entry: entry[:2])[2].closing.set()

    async def _live(self, key: str | None, handler: RequestHandler) -> None:
        """Wait until there is a reason to close the browser, and close it."""
        reason = None
        while reason is None:
            is_closing = await _is_set_soon(handler.closing)
            reason = "it was closed, or Chromium ended" if is_closing else handler.reason_to_end(self._idle_seconds)
        log.info("closing %s: %s", key or "the owner's browser", reason)
        try:
            await handler.close()
        finally:
            del self._browsers[key]
            self._ended.add(key)
            self._end_if_empty()

    def _end_if_empty(self) -> None:
        if self._ended and not self._browsers and not self._requests:
            self.closing.set()

    async def _reason_to_end(self) -> str:
        loop = asyncio.get_running_loop()
        started = loop.time()
        while not await _is_set_soon(self.closing):
            if not os.path.exists(self._path):
                return "its socket was removed"
            if not self._browsers and not self._requests and loop.time() - started > _UNUSED_SECONDS:
                return "it was idle"
        return "it was closed, or its last browser was"


async def _is_set_soon(event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), _POLL_SECONDS)
    return event.is_set()


class _Client(asyncio.Protocol):
    """One connection to the daemon. It has one request at a time, and hanging up cancels that."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._received = bytearray()
        self._answering: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(protocol.greeting())
        self._daemon.clients.add(self)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._answering or self._daemon.closing.is_set() or len(self._received) > protocol.MAX_REQUEST_BYTES:
            self._transport.close()
        elif data.endswith(b"\n"):
            try:
                request = dict(json.loads(self._received.decode()))
            except (ValueError, TypeError, RecursionError):
                self._transport.close()
                return
            self._received.clear()
            self._transport.write(protocol.ACCEPTED)
            self._answering = asyncio.create_task(self._answer(request))

    def connection_lost(self, exc: Exception | None) -> None:
        self._daemon.clients.discard(self)
        if self._answering:
            self._answering.cancel()

    def close_if_idle(self) -> None:
        if not self._answering:
            self._transport.close()

    async def _answer(self, request: dict[str, Any]) -> None:
        reply = await self._daemon.answer(request)
        self._answering = None
        if not self._transport.is_closing():
            self._transport.write(protocol.encode_reply(reply))
        if self._daemon.closing.is_set():
            self._transport.close()


def _idle_seconds() -> float:
    given = os.environ.get("CO_BROWSER_IDLE", "").strip()
    seconds = parse_duration(given)
    if given and seconds is None:
        log.warning("CO_BROWSER_IDLE=%r is not a duration, so it is ignored", given)
    return _IDLE_SECONDS if seconds is None else seconds


def main() -> None:
    listener, lock = map(int, sys.argv[1:])
    for descriptor in (listener, lock):
        os.set_inheritable(descriptor, False)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s [%(process)d] %(message)s")
    raise_descriptor_limit()
    gc.freeze()  # what the imports made lives for good, so no collection need look at it
    uvloop.new_event_loop().run_until_complete(Daemon(socket.socket(fileno=listener)).run())
    os._exit(0)  # a thread that is stuck in a name lookup must not keep the lock


if __name__ == "__main__":
    main()
