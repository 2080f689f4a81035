"""A direct call on the host: a job whose output and stdin are one channel of its caller's connection."""

import asyncio
from collections.abc import Callable

from connectonion.core.calls import Call, Caller
from connectonion.core.output import too_much_output
from connectonion.core.result import Outcome
from connectonion.protocol.channel import HostChannel
from connectonion.server.jobs import Job
from connectonion.server.state import HostState


class Attachment:
    """A channel as an `Output` and an `Input` that a task can wait on.

    `writable` is the connection's own, and `flush` is called after each thing that the channel may have sent.
    """

    def __init__(
        self, channel: HostChannel, writable: asyncio.Event, flush: Callable[[HostChannel], None], held_bytes: int
    ) -> None:
        self.channel = channel
        self.job: Job[Attachment] | None = None
        self._writable, self._flush = writable, flush
        # With no window the caller holds all the output in memory, so `output_bytes` bounds it instead.
        self._limit = None if channel.request.window else held_bytes
        self._written = 0
        self._changed: asyncio.Event | None = None  # made on first use, since most calls never wait

    @property
    def ready(self) -> bool:
        return self.channel.has_credit and self._writable.is_set()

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
        while (data := self.channel.read()) is None:
            await self._wait_for_change()
        self._flush(self.channel)
        return data

    def finish(self, outcome: Outcome) -> None:
        self.channel.finish(outcome)
        self._flush(self.channel)

    def wake(self) -> None:
        """Stdin or credit has come."""
        changed, self._changed = self._changed, None
        if changed:
            changed.set()

    async def _wait_for_change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()


class CallJob(Job[Attachment]):
    """A call that lasts only as long as its caller waits for it."""

    def __init__(self, host: HostState, caller: Caller, attachment: Attachment) -> None:
        super().__init__(caller)
        self._host, self._attachment = host, attachment
        attachment.job = self

    def detach(self, follower: Attachment, why: Outcome) -> None:
        self.stop(why)

    async def work(self) -> Outcome:
        attachment, request, dispatcher = self._attachment, self._attachment.channel.request, self._host.dispatcher
        args = request.args
        if request.as_typed and (tool := dispatcher.tools.get(request.tool)):
            args = args | {name: text for name, text in request.as_typed.items() if tool.takes_text(name, text)}
        return await dispatcher.execute(
            Call(request.tool, args, self.caller, request.exec_id, kind=request.kind),
            attachment,
            stdin=attachment if request.stdin else None,
            timeout=request.timeout,
            approve=self._host.approvals.for_direct_call(attachment, has_stdin=request.stdin) if request.ask else None,
            request_bytes=request.size,
        )

    def finish(self, outcome: Outcome) -> None:
        self._attachment.job = None  # or the two would wait for the cycle collector
        self._attachment.finish(outcome)
