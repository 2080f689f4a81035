"""A direct call on the host: a job whose output and stdin are one channel of its caller's connection."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from connectonion.core.calls import Call, Caller
from connectonion.core.errors import CallError, ProtocolError
from connectonion.core.output import InputReader, Output, too_much_output
from connectonion.core.result import Outcome
from connectonion.protocol.channel import HostChannel
from connectonion.protocol.frames import STDOUT
from connectonion.protocol.messages import FORWARD, TERMINAL, Request, read_request
from connectonion.protocol.stdin import OFFERED_BYTES
from connectonion.runner.terminal import Terminal
from connectonion.server.jobs import Job
from connectonion.server.state import HostState

_FIRST_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 0.001, 0.05  # a pipe gives no sign when it has been emptied


class Attachment:
    """A channel as an `Output` and an `Input` that a task can wait on.

    `writable` is the connection's own, and `flush` is called after each thing that the channel may have sent.
    """

    def __init__(
        self, channel: HostChannel, writable: asyncio.Event, flush: Callable[[HostChannel], None], held_bytes: int
    ) -> None:
        self.channel = channel
        self.job: Job | None = None
        request = channel.request
        self.terminal: Terminal | None = None  # which takes this caller's size
        if request.kind == TERMINAL:
            self.terminal = Terminal(request.term or "", *channel.terminal_size, request.terminal_modes)
        self._writable, self._flush = writable, flush
        # With no window the caller holds all the output in memory, so `output_bytes` bounds it instead.
        self._limit = None if request.window else held_bytes
        self._written = 0
        self._report_stdin: Callable[[int], None] | None = None
        self._reader: InputReader | None = None
        self._changed: asyncio.Event | None = None  # made on first use, since most calls never wait

    @property
    def ready(self) -> bool:
        return self.channel.has_credit and self._writable.is_set()

    @property
    def is_live(self) -> bool:
        return not (self.channel.has_stdin_ended or self.channel.request.offered)

    async def wait_ready(self) -> None:
        while not self.channel.has_credit:
            await self._wait_for_change()
        await self._writable.wait()

    def write(self, stream: int, data: bytes) -> None:
        self._written += len(data)
        if self._limit and self._written > self._limit:
            raise too_much_output(self._limit)
        self.channel.write(stream, data)
        self._flush(self.channel)

    async def read(self) -> bytes:
        if (data := await self.next_piece()) is None:
            raise CallError("transport", "the call's stdin was cut off")
        return data

    async def next_piece(self) -> bytes | None:
        """As `read`, or None once the channel has finished with no end of file."""
        await self._report_once_read()
        while (data := self.channel.read()) is None and not self.channel.is_finished:
            await self._wait_for_change()
        self._flush(self.channel)
        return data

    def read_now(self) -> bytes | None:
        """The next piece of stdin: empty at its end, and None if it has not come yet."""
        if data := self.channel.read():
            self._flush(self.channel)
        return data

    def forward(self, data: bytes) -> None:
        """Send what a forwarded connection has read, or with no bytes, that it has ended."""
        if data:
            self.channel.write(STDOUT, data)
        else:
            self.channel.end_output()
        self._flush(self.channel)

    def widen_stdin(self, more: int) -> None:
        self.channel.widen_stdin(more)
        self._flush(self.channel)

    def flows_into(self, reader: InputReader) -> None:
        self._reader = reader

    def watch(self, report: Callable[[int], None] | None) -> None:
        self._report_stdin = report
        self.wake()

    def finish(self, outcome: Outcome) -> None:
        if self._reader:
            self.channel.report_taken(self._reader.taken)
        self.channel.finish(outcome)
        self._flush(self.channel)
        self._note_change()

    def seek(
        self, offset: int, *, is_end: bool = False, stdin: int | None = None, terminal: float | None = None
    ) -> None:
        self.channel.seek(offset, is_end=is_end, stdin=stdin, terminal=terminal)
        self._flush(self.channel)

    def wake(self) -> None:
        """Stdin, credit or a terminal's new size has come."""
        if self.terminal:
            self.terminal.resize(*self.channel.terminal_size)
        if self._report_stdin:
            self._report_stdin(self.channel.unread_bytes)
        self._note_change()

    def _note_change(self) -> None:
        changed, self._changed = self._changed, None
        if changed:
            changed.set()

    async def _report_once_read(self) -> None:
        """Wait until the command has read all that was offered, and say so, since only then does more come."""
        channel, reader, pause = self.channel, self._reader, _FIRST_LOOK_SECONDS
        while reader and channel.request.offered and channel.taken < reader.written <= OFFERED_BYTES:
            if channel.has_stdin or channel.is_finished:
                return
            if reader.taken == reader.written:
                channel.report_taken(reader.written)
                self._flush(channel)
            else:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_LOOK_SECONDS)

    async def _wait_for_change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()


class CallJob(Job):
    """A call that lasts only as long as its caller waits for it."""

    def __init__(self, host: HostState, caller: Caller, attachment: Attachment) -> None:
        super().__init__(caller)
        self._host, self._attachment = host, attachment
        self.gets_grace = attachment.channel.request.kind != FORWARD  # a forward never finishes by itself
        attachment.job = self

    def work(self) -> Awaitable[Outcome]:
        attachment, request = self._attachment, self._attachment.channel.request
        stdin = attachment if request.stdin else None
        # The result is sent before the job's task next yields, so `call_soon` runs deferred work just after that.
        options = {"stdin": stdin, "terminal": attachment.terminal, "defer": asyncio.get_running_loop().call_soon}
        return execute(self._host, request, self.caller, attachment, notes=attachment, **options)

    def finish(self, outcome: Outcome) -> None:
        self._attachment.job = None  # or the two would wait for the cycle collector
        self._attachment.finish(outcome)


def inner_request(outer: Request) -> Request:
    """The call that a `start` carries, as the fields of an EXEC. Its stdin and its terminal are the `start`'s own."""
    fields = outer.args.get("call")
    try:
        frame = {**(fields if isinstance(fields, dict) else {}), "type": "EXEC", "exec_id": outer.exec_id}
        inner = read_request(frame, 0)
    except ProtocolError as error:
        raise CallError("failed", str(error)) from None
    kind = TERMINAL if outer.term else None
    return outer._replace(
        tool=inner.tool, args=inner.args, timeout=inner.timeout, ask=inner.ask, as_typed=inner.as_typed, kind=kind
    )


def execute(
    host: HostState, request: Request, caller: Caller, output: Output, *, notes: Output, **options: Any
) -> Awaitable[Outcome]:
    """Pass a request to the dispatcher, with its further `options`. A wait for approval is announced on `notes`."""
    args = request.args
    if request.as_typed and (tool := host.dispatcher.tools.get(request.tool)):
        args = tool.with_text(args, request.as_typed)
    return host.dispatcher.execute(
        Call(request.tool, args, caller, request.exec_id, kind=request.kind),
        output,
        timeout=request.timeout,
        approve=host.approvals.for_direct_call(notes, has_stdin=request.stdin) if request.ask else None,
        request_bytes=request.size,
        **options,
    )
