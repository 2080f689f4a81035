"""The daemon's process: serve the socket that `lifecycle` hands over, and end at the right time."""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from connectonion.browser import protocol
from connectonion.browser.protocol import Reply
from connectonion.browser.service import Service
from connectonion.core.errors import UserError
from connectonion.core.text import parse_duration

log = logging.getLogger(__name__)
_IDLE_SECONDS = 3600
_UNUSED_SECONDS = 2  # for a daemon whose starter left before it asked for anything


class Daemon:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._path: str = listener.getsockname()
        self._service = Service()
        self._connections: set[asyncio.Task[None]] = set()
        self._commands: set[asyncio.Task[Reply]] = set()
        self._closed = asyncio.Event()
        self._last_use = time.monotonic()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._service.closing.set)
        server = await asyncio.start_unix_server(
            self._serve, sock=self._listener, limit=protocol.MAX_REQUEST_BYTES, backlog=1024
        )
        log.info("listening on %s", self._path)
        log.info("ending: %s", await self._reason_to_end())
        server.close()
        with suppress(OSError):
            os.unlink(self._path)
        self._service.closing.set()
        for command in self._commands:
            command.cancel()
        await self._service.close()
        self._closed.set()
        if self._connections:
            await asyncio.wait(self._connections, timeout=1)

    async def _reason_to_end(self) -> str:
        service, idle_seconds = self._service, _idle_seconds()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(service.closing.wait(), 0.5)
                return "it was closed, or Chromium ended"
            if not os.path.exists(self._path):
                return "its socket was removed"
            if service.chromium and service.chromium.has_ended:
                return "Chromium ended"
            if self._connections or any(slot.holder for slot in service.board.slots.values()):
                self._last_use = time.monotonic()
            limit = idle_seconds if service.in_use else _UNUSED_SECONDS
            has_window = service.chromium and not service.chromium.headless
            if limit and not has_window and time.monotonic() - self._last_use > limit:
                return "it was idle"

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.current_task()
        assert connection is not None
        self._connections.add(connection)
        try:
            with suppress(ConnectionError, ValueError):
                writer.write(protocol.greeting())
                reply = await self._answer(json.loads(await reader.readline()), reader)
                if not self._service.in_use and not self._commands and reply.code:
                    self._service.closing.set()  # it failed to start, and the next try may have better settings
                if self._service.closing.is_set():
                    await self._closed.wait()
                writer.write(reply.encode())
                writer.close()
                await writer.wait_closed()
        finally:
            writer.close()
            self._connections.discard(connection)
            self._last_use = time.monotonic()

    async def _answer(self, request: dict[str, object], reader: asyncio.StreamReader) -> Reply:
        if self._service.closing.is_set():
            return Reply.of_error(UserError("the browser is closing. Try again.", protocol.NO_TAB))
        command = asyncio.create_task(self._service.answer(request))
        hang_up = asyncio.create_task(_until_closed(reader))
        hang_up.add_done_callback(lambda _: command.cancel())
        self._commands.add(command)
        await asyncio.wait([command])
        self._commands.discard(command)
        hang_up.cancel()
        if command.cancelled():
            what = "the browser" if self._service.closing.is_set() else "its tab"
            return Reply.of_error(UserError(f"the command was cancelled: {what} was closed"))
        if error := command.exception():
            log.error("a command failed", exc_info=error)
            return Reply.of_error(UserError(f"the browser failed ({type(error).__name__}). See {protocol.log_path()}"))
        return command.result()


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with suppress(ConnectionError):
        await reader.read(1)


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
    asyncio.new_event_loop().run_until_complete(Daemon(socket.socket(fileno=listener)).run())
    os._exit(0)  # a thread that is stuck in a name lookup must not keep the lock


if __name__ == "__main__":
    main()
