"""Work that outlasts a connection, and the one way to attach to it: from where the caller had got to.

Output resumes from the offset that the caller names, and input from the position that the host names. Named jobs and
terminals resume both ways over a channel. A turn has no channel on upstream's wire, so it uses only `Resumable`.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator, Mapping
from contextlib import aclosing, suppress
from typing import Any, Protocol

from connectonion.core.calls import Caller
from connectonion.core.errors import CallError
from connectonion.core.output import InputReader, write_paced
from connectonion.core.result import CANCELLED, Outcome
from connectonion.dispatch.kinds import Execution
from connectonion.protocol.frames import NOTE, STDOUT
from connectonion.protocol.messages import TERMINAL, Request, count
from connectonion.server.calls import Attachment
from connectonion.server.jobs import Job
from connectonion.server.screen import Screen
from connectonion.server.state import HostState

_STDIN_RECONNECT_SECONDS = 5  # a command that waits for its input may hold a lock, so this is short
_FIRST_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 0.02, 5
_CUT_OFF = "its input was cut off, so it was ended"
_TAKEN_OVER = Outcome("failed", "the terminal is now attached somewhere else")


class Reader(Protocol):
    def pieces(self) -> Iterator[tuple[int, int, bytes]]:
        """Each new piece, as its offset, stream and data. An offset jumps where output was dropped."""


class KeptOutput(Protocol):
    """A call's output, for a caller to read from any offset."""

    @property
    def size(self) -> int:
        """All that was written, kept or not."""

    def reader(self, offset: int) -> Reader: ...


class Resumable(Job):
    """A job that runs on when its caller's connection ends, and that any number of connections can follow."""

    def __init__(self, caller: Caller, key: Hashable) -> None:
        super().__init__(caller, key)
        self.outcome: Outcome | None = None
        self._followers: set[asyncio.Event] = set()

    async def changes(self) -> AsyncGenerator[Outcome | None, None]:
        """Yield None now and whenever it has said more, and last its outcome."""
        self._followers.add(changed := asyncio.Event())
        try:
            while self.outcome is None:
                changed.clear()
                yield None
                await changed.wait()
            yield self.outcome
        finally:
            self._followers.discard(changed)

    def wake_followers(self) -> None:
        for changed in self._followers:
            changed.set()

    def finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.wake_followers()


class ResumedInput:
    """A call's stdin, which comes from one attachment after another. It ends only when a caller says so."""

    def __init__(self, *, is_keys: bool) -> None:
        self.position = 0  # how much of the present caller's input has been passed on
        self.source: Attachment | None = None
        self._is_keys = is_keys  # a terminal's keys never end, since another caller may attach
        self._reader: InputReader | None = None
        self._cut_off_at: float | None = None
        self._changed = asyncio.Event()

    @property
    def is_live(self) -> bool:
        return bool(self.source and self.source.is_live)

    def connect(self, source: Attachment) -> None:
        """Read from here on from this one. What the last one still holds is past `position`, so it is sent again."""
        self.source, self._cut_off_at = source, None
        if self._reader:
            source.flows_into(self._reader)
        self._changed.set()

    def cut_off_after(self, seconds: float) -> None:
        """Unless the caller is back by then, end the call as soon as it needs more than has come."""
        self._cut_off_at = asyncio.get_running_loop().time() + seconds
        self._changed.set()

    async def read(self) -> bytes:
        while True:
            source = self.source
            data = await source.next_piece() if source else None
            if source is not self.source:
                continue
            if data or (data is not None and not self._is_keys):
                self.position += len(data)
                return data
            await self._wait_for_another(source)

    def watch(self, report: Callable[[int], None] | None) -> None:
        if self.source:
            self.source.watch(report)

    def flows_into(self, reader: InputReader) -> None:
        self._reader = reader
        if self.source:
            self.source.flows_into(reader)

    async def _wait_for_another(self, last: Attachment | None) -> None:
        pause = _FIRST_LOOK_SECONDS
        while self.source is last:
            self._changed.clear()
            timeout = None
            if self._cut_off_at is not None and (timeout := self._cut_off_at - asyncio.get_running_loop().time()) <= 0:
                if self._reader and await self._reader.is_awaited() and self.source is last:
                    raise CallError("transport", _CUT_OFF)
                timeout = pause = min(2 * pause, _LONGEST_LOOK_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()


class ResumableCall(Resumable):
    """A call that callers attach to. One at a time gives it input, and is known again by the token in `input`."""

    def __init__(self, host: HostState, request: Request, starter: Execution, key: Hashable) -> None:
        super().__init__(starter.call.caller, key)
        self.host, self.request = host, request
        self.is_accepted = False  # until then no caller is told that it exists
        self.screen = Screen(request, self.wake_followers) if request.kind == TERMINAL else None
        self.stdin = ResumedInput(is_keys=bool(self.screen)) if request.stdin or self.screen else None
        self._token = self._starters_token = starter.call.args.get("input")
        self._abandoning: asyncio.TimerHandle | None = None

    def abandon(self, screen: Screen, why: Outcome) -> None:
        """Act on a terminal whose caller has left, or has not come back in time."""
        raise NotImplementedError

    async def attach(self, output: KeptOutput, attachment: Attachment, args: Mapping[str, Any]) -> Outcome:
        """Send the output from `offset` on, if one is given, and take input. With `follow`, go on until it ends."""
        is_new, is_known = args.get("new") is True, args.get("input") == self._token
        stdin = self.stdin if attachment.channel.request.stdin and (self.screen or is_known) else None
        if stdin and not (is_new or is_known):
            return _TAKEN_OVER
        screen, offset, sender = self.screen if stdin else None, count(args.get("offset")), None
        if stdin:
            self._connect(stdin, attachment, args.get("input"))
        try:
            async with aclosing(self.changes()) as changes:
                async for outcome in changes:
                    if not self.is_accepted:
                        continue
                    if sender is None:
                        if screen:
                            is_late = is_new and self._token != self._starters_token
                            offset = self._show(screen, attachment, offset, is_new=is_new, is_late=is_late)
                        seconds = self.host.settings.limits.terminal_reconnect_seconds if self.screen else None
                        attachment.seek(offset, stdin=stdin.position if stdin else None, terminal=seconds)
                        sender = OutputSender(output, attachment, offset, screen.note_sent if screen else None)
                    if "offset" in args:
                        await sender.send()
                    if "offset" not in args or not (outcome or args.get("follow")):
                        return Outcome()
            if sender:
                sender.end()
            return outcome or Outcome()
        finally:
            if stdin and stdin.source is attachment and not self.is_finished:
                self._disconnect(stdin, (attachment.job and attachment.job.stopped_as) or Outcome("transport"))

    def finish(self, outcome: Outcome) -> None:
        if self._abandoning:
            self._abandoning.cancel()
        super().finish(outcome)

    def _connect(self, stdin: ResumedInput, attachment: Attachment, token: object) -> None:
        if self._abandoning:
            self._abandoning.cancel()
        if stdin.source and stdin.source.job:
            stdin.source.job.stop(_TAKEN_OVER)
        if token != self._token:
            self._token, stdin.position = token, 0
        stdin.connect(attachment)
        if self.screen:
            attachment.terminal = self.screen.terminal
            attachment.wake()

    def _disconnect(self, stdin: ResumedInput, why: Outcome) -> None:
        has_left = why is CANCELLED
        if self.screen is None:
            stdin.cut_off_after(0 if has_left else _STDIN_RECONNECT_SECONDS)
            return
        self.screen.run_ahead()
        seconds = 0 if has_left else self.host.settings.limits.terminal_reconnect_seconds
        self._abandoning = asyncio.get_running_loop().call_later(seconds, self.abandon, self.screen, why)

    def _show(self, screen: Screen, attachment: Attachment, offset: int, *, is_new: bool, is_late: bool) -> int:
        """Bring a caller's screen up to date if it cannot simply go on, and return the offset to go on from."""
        if is_late or offset < screen.start:
            attachment.write(STDOUT, screen.recent())  # ahead of the first POSITION, so no offset counts it
            offset = screen.size
        if is_late or (not is_new and screen.modes.is_full_screen):  # the caller's own notice has spoilt the picture
            screen.terminal.ask_for_redraw()
        screen.note_sent(offset)
        return offset


class OutputSender:
    """Sends kept output over one attachment, at its caller's pace, and says where some is missing."""

    def __init__(
        self, output: KeptOutput, attachment: Attachment, offset: int, on_sent: Callable[[int], None] | None = None
    ) -> None:
        self._output, self._attachment, self._offset, self._on_sent = output, attachment, offset, on_sent
        self._reader = output.reader(offset)

    async def send(self) -> None:
        """Send all that is there now."""
        for start, stream, data in self._reader.pieces():
            self._skip_to(start)
            await write_paced(self._attachment, stream, data)
            self._offset = start + len(data)
            if self._on_sent:
                self._on_sent(self._offset)
            if self._offset < self._output.size:
                await asyncio.sleep(0)  # a long replay must not hold up other callers

    def end(self) -> None:
        """Say that the result which follows is the call's own."""
        self._skip_to(self._output.size)
        self._attachment.seek(self._offset, is_end=True)

    def _skip_to(self, offset: int) -> None:
        if offset > self._offset:
            why = "job_output_bytes, a full disk, or a terminal's short memory"
            note = f"co: {offset - self._offset} bytes of this job's output were dropped ({why})\n"
            self._attachment.write(NOTE, note.encode())
            self._attachment.seek(offset)
            self._offset = offset
