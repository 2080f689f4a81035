"""A job's terminal, for a model: Ghostty's emulator turns its output into a screen of text.

This runs on the caller's side, so that the host parses no screen.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from connectonion.client.call import Transport
from connectonion.client.jobs import JobCall
from connectonion.core.result import Chunk, ExecResult
from connectonion.protocol.messages import TERMINAL, Request

ROWS, COLUMNS = 40, 120
_SCROLLBACK_ROWS = 10_000  # the emulator drops the oldest a few hundred at a time
_QUIET_SECONDS = 0.3  # a program that has printed nothing for this long has probably finished drawing
_POLL_SECONDS = 0.02
_WAITING_ANSWERS = 64  # the most replies to queue for a program that queries its terminal and never reads
_APPLICATION_ARROWS, _FULL_SCREEN = 1, (47, 1047, 1049)  # DEC private modes
_ARROW = re.compile(r"\x1b\[([ABCDFH])")
_FORGET_SCROLLBACK = b"\x1b[3J"


class JobTerminal:
    """Stays attached to a job's terminal, and follows its screen.

    `request` is started as the job. With none, this attaches to a job that exists. Only one attachment can type, and
    `has_keys` takes that from any other. Without it, this one only watches.
    """

    def __init__(self, transport: Transport, job_id: str, request: Request | None, *, has_keys: bool) -> None:
        import pyghostty  # type: ignore[import-untyped]  # slow to load, and most sessions open no terminal

        self.has_keys = has_keys
        self.result: ExecResult | None = None  # once the job, or this attachment, has ended
        self._emulator = pyghostty.Terminal(COLUMNS, ROWS, scrollback=_SCROLLBACK_ROWS)
        # Lift the scrollback's limit in bytes, which would keep only a few hundred rows. The binding has no method.
        lib, ffi = pyghostty.core.lib, pyghostty.core.ffi
        lib.ghostty_terminal_set(self._emulator._t[0], lib.GHOSTTY_TERMINAL_OPT_SCROLLBACK_MAX_BYTES, ffi.NULL)
        self._keys: asyncio.Queue[bytes] = asyncio.Queue()
        self._notes = b""  # what `co` itself has said, such as that output was dropped
        self._printed_at: float | None = None  # None if nothing was printed since the last look
        if has_keys:
            self._emulator.on_reply(self._answer)
            call = (request or Request("", "", {}))._replace(
                kind=TERMINAL,
                stdin=True,
                term="xterm-256color",
                terminal_size=(ROWS, COLUMNS),
                terminal_modes={"IUTF8": 1},
            )
            self.call = JobCall(transport, job_id, call=call, starts=request is not None, stdin=self._typed())
        else:
            self.call = JobCall(transport, job_id)
        self._following = asyncio.create_task(self._follow())

    async def attached(self) -> bool:
        """Wait for the host to confirm the job. If it does not, `result` says why."""
        try:
            while True:
                await asyncio.wait([self._following], timeout=_POLL_SECONDS)
                if self._following.done():
                    self._following.result()
                    return self.call.exists
                if self.call.exists or self.call.channel.offset is not None:
                    return True
        except asyncio.CancelledError:
            self.detach()
            raise

    def detach(self) -> None:
        self._following.cancel()

    def type(self, text: str) -> None:
        """Send text as a keyboard would: a line end is Enter, and arrows take the form that the program asked for."""
        text = re.sub(r"\r?\n", "\r", text)
        if self._emulator.mode(_APPLICATION_ARROWS):
            text = _ARROW.sub("\x1bO\\1", text)
        self._printed_at = None
        self._keys.put_nowait(text.encode(errors="replace"))

    async def settle(self, seconds: float) -> None:
        """Wait until it has printed something new and gone quiet, or has ended, for at most this long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._following.done() and not self._has_settled():
                    await asyncio.wait([self._following], timeout=_POLL_SECONDS)

    def look(self) -> list[Chunk]:
        """The screen as stdout, below the lines that scrolled off it since the last look, and any notes as stderr."""
        emulator = self._emulator
        text = emulator.text() if any(map(emulator.mode, _FULL_SCREEN)) else emulator.contents()
        if emulator.get("scrollback_rows", "size_t") > 0.9 * _SCROLLBACK_ROWS:
            text = f"[earlier lines may be lost: a terminal keeps about {_SCROLLBACK_ROWS:,}]\n{text}"
        if emulator.feed_until_ground(b"") == 0:  # not in the middle of one of the program's own sequences
            emulator.feed(_FORGET_SCROLLBACK)
        notes, self._notes, self._printed_at = self._notes, b"", None
        return [Chunk("stdout", text.encode()), Chunk("stderr", notes)]

    @property
    def cursor(self) -> str:
        column, row = self._emulator.cursor
        return f"row {row + 1}, column {column + 1}"

    def _has_settled(self) -> bool:
        return self._printed_at is not None and time.monotonic() - self._printed_at >= _QUIET_SECONDS

    def _answer(self, reply: bytes) -> None:
        if self._keys.qsize() < _WAITING_ANSWERS:
            self._keys.put_nowait(reply)

    async def _typed(self) -> AsyncIterator[bytes]:
        while True:
            yield await self._keys.get()

    async def _follow(self) -> None:
        async with aclosing(self.call.events_async()) as events:
            async for event in events:
                if isinstance(event, ExecResult):
                    self.result = event
                elif event.stream == "stderr":
                    self._notes = (self._notes + event.data)[-1000:]
                else:
                    self._emulator.feed(event.data)
                    self._printed_at = time.monotonic()
                    await asyncio.sleep(0)  # a flood of output must not hold up other requests
