"""An SSH session, which is a command, a terminal or SFTP, as one call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

import asyncssh
from asyncssh import constants

from connectonion.client.call import CallHandle, new_request
from connectonion.client.connection import Connector
from connectonion.client.terminal import LOGIN_SHELL, on_terminal, terminal_call
from connectonion.core.errors import CLOSED_PIPE, UNREACHABLE
from connectonion.core.result import SHELL_TOOL, Chunk, ExecResult, exit_status
from connectonion.core.text import printable_lines
from connectonion.protocol.sftp import SFTP

_SETTINGS = {number: name[4:] for name, number in vars(constants).items() if name.startswith("PTY_")}
_ENDING_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "KILL")


class Session(asyncssh.SSHServerSession[bytes]):
    """Its task is in `tasks` while the call runs, so that the proxy can wait for the host to hear of its end."""

    _channel: asyncssh.SSHServerChannel[bytes]

    def __init__(self, connector: Connector, tasks: set[asyncio.Task[None]]) -> None:
        self._connector, self._tasks = connector, tasks
        self._call: CallHandle | None = None
        self._is_closed, self._has_reader = False, True
        self._unread, self._is_at_end = bytearray(), False
        self._has_input, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()

    def connection_made(self, chan: asyncssh.SSHServerChannel[bytes]) -> None:
        self._channel = chan
        # AsyncSSH looks on the channel for a request's handler. A subclass would need its private constructor.
        vars(chan)["_process_eow_at_openssh_dot_com_request"] = self._reader_left

    def _reader_left(self, packet: object) -> bool:
        """Handle `eow@openssh.com`: ssh's stdout has closed, as in `ssh box.co tail -f log | head`."""
        self._has_reader = False
        return True

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == SFTP

    def session_started(self) -> None:
        self._tasks.add(task := asyncio.create_task(self._run()))
        task.add_done_callback(self._tasks.discard)

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self._call and self._has_terminal:
            self._call.resize(self._size())

    def signal_received(self, signal: str) -> None:
        if self._call and signal in _ENDING_SIGNALS:
            self._call.cancel()

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        self._unread += data
        self._has_input.set()
        # AsyncSSH grants the client a whole window again whenever reading resumes. So a whole one is taken before
        # each pause, or what waits in the channel would grow without end.
        if len(self._unread) >= self._channel.get_recv_window():
            self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._is_at_end = not self._has_terminal  # as under sshd, a terminal hears of no end
        self._has_input.set()
        return True

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._has_room.set()
        if self._call:
            self._call.cancel()

    @property
    def _has_terminal(self) -> bool:
        return self._channel.get_terminal_type() is not None and not self._channel.get_subsystem()

    def _size(self) -> tuple[int, int]:
        columns, rows, *_ = self._channel.get_terminal_size()
        return min(rows, 0xFFFF) or 24, min(columns, 0xFFFF) or 80

    async def _stdin(self) -> AsyncIterator[bytes]:
        while self._unread or not self._is_at_end:
            if self._unread:
                data, self._unread = bytes(self._unread), bytearray()
                self._channel.resume_reading()
                yield data
            else:
                self._has_input.clear()
                await self._has_input.wait()

    async def _new_call(self) -> CallHandle:
        channel, connector = self._channel, self._connector
        if channel.get_subsystem():
            request = new_request(SFTP, {}, None, kind=SFTP, stdin=True)
        else:
            request = new_request(SHELL_TOOL, {"command": channel.get_command() or LOGIN_SHELL}, None, stdin=True)
        if not self._has_terminal:
            return CallHandle(connector, request, stdin=self._stdin(), streamed=True)
        driver = await asyncio.to_thread(connector.after_handshake)
        modes = channel.get_terminal_modes()
        settings = {_SETTINGS[number]: value for number, value in modes.items() if number in _SETTINGS}
        request = on_terminal(request, channel.get_terminal_type(), self._size(), settings)
        return terminal_call(connector, driver, request, lambda _: self._stdin())

    async def _run(self) -> None:
        code = UNREACHABLE
        try:
            self._call = await self._new_call()
            if self._is_closed:
                return
            async with aclosing(self._call.events_async()) as events:
                async for event in events:
                    if isinstance(event, ExecResult):
                        code = exit_status(event)
                        if not event.ok and event.exit_code is None:  # a command that ran has had its say
                            said = f"{printable_lines(str(event.error))}\n"
                            self._write(Chunk("stderr", said.encode(errors="replace")))
                    elif event.stream == "stdout" and not self._has_reader:
                        code = CLOSED_PIPE
                        return
                    else:
                        self._write(event)
                        await self._has_room.wait()
        finally:
            self._channel.write_eof()
            self._channel.exit(code)

    def _write(self, chunk: Chunk) -> None:
        if self._channel.is_closing():
            return
        if chunk.stream != "stderr":
            self._channel.write(chunk.data)
        else:  # under a terminal it is a notice of ours, for a screen that is in raw mode
            self._channel.write_stderr(chunk.data.replace(b"\n", b"\r\n") if self._has_terminal else chunk.data)
