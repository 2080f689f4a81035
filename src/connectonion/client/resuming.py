"""`ResumingCall`: a call that attaches to work on the host, and goes on where it was after a lost connection.

Jobs and terminals are both this. `server/resuming.py` is the host's side.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from connectonion.client.call import CallHandle, Transport, checked_timeout, new_request
from connectonion.client.reconnection import Reconnection, may_pass
from connectonion.core.errors import ConnectError, ErrorKind
from connectonion.core.result import CANCELLED, Chunk, ExecResult, Outcome
from connectonion.protocol.channel import Event
from connectonion.protocol.messages import JOB, Request, TerminalSize

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from connectonion.client.stdin import Stdin

T = TypeVar("T")

GIVE_UP_SECONDS = 600
# What describes the caller's end, and so goes with each attachment and not with the call that the first one starts.
_OWN_FIELDS = ("stdin", "offered", "window", "term", "terminal_size", "terminal_modes")


class ResumingCall(CallHandle):
    """Output goes on from `offset`, and stdin from where the host says, so no byte is lost or repeated either way.

    `call` is started if `starts` and its name is new; otherwise only its stdin and terminal count. With no `offset`,
    no output is sent, and this ends as soon as the work exists.
    """

    resumes = True

    def __init__(
        self,
        transport: Transport,
        kind: str,
        args: dict[str, Any],
        call: Request | None,
        *,
        starts: bool,
        offset: int | None = 0,
        stdin: "Stdin | None" = None,
        timeout: float | None = None,
        exists: bool = False,
    ) -> None:
        self.offset = offset  # of the next byte of output
        self.dropped_bytes = 0  # of output that the host no longer had
        self.exists = exists  # the host has confirmed it
        self.has_ended = False  # true once the result is the work's own, as opposed to a lost connection's
        self.terminal_seconds: float | None = None  # if the work is a terminal: how long the host waits for us
        self._kind, self._args, self._start = kind, args, call if starts else None
        self._own = {name: getattr(call, name) for name in _OWN_FIELDS} if call else {}
        if call and call.stdin:
            self._args = {**args, "input": os.urandom(8).hex()}
        self._timeout = checked_timeout(timeout)
        self._was_sent, self._is_leaving = exists, False  # a host that was never reached is not tried again
        self._outage: Reconnection | None = None
        self._reopening = threading.RLock()
        self._feeder = None
        super().__init__(transport, self._next_request(self._timeout), stdin=stdin, streamed=True)

    def start(self, deliver: Callable[[Event], None], loop: "AbstractEventLoop | None") -> None:
        self._deliver, self._started = deliver, time.monotonic()
        super().start(self._receive, loop)

    def cancel(self, outcome: Outcome = CANCELLED) -> None:
        self._is_leaving = True
        super().cancel(outcome)

    def resize(self, size: TerminalSize) -> None:
        self._own["terminal_size"] = size
        super().resize(size)

    def step(self, step: Callable[[], T], *, at_once: bool = True) -> T | None:
        with self._reopening:  # the driver may be about to change
            return super().step(step, at_once=at_once)

    def _next_request(self, timeout: float | None) -> Request:
        if self._feeder and self._feeder.queue.refusal:
            self._own["stdin"] = self._own["offered"] = False
        args = {**self._args, "new": not self.exists} | ({} if self.offset is None else {"offset": self.offset})
        # Only a job's name is on the host's disk, so only a job can safely be started a second time.
        if self._start and not self.exists and (self._kind == JOB or not self._was_sent):
            return new_request("start", {**args, "call": self._start.frame()}, timeout, kind=self._kind, **self._own)
        return new_request("attach", args, timeout, kind=self._kind, **self._own)

    def _receive(self, event: Event) -> None:
        if isinstance(event, Chunk):
            self._deliver(event)
            return
        channel = self.channel
        if channel.offset is not None:
            self.exists, self.offset = True, None if self.offset is None else channel.offset
            self.terminal_seconds, self._outage = channel.terminal_seconds, None
        self.dropped_bytes += channel.dropped_bytes
        self._was_sent |= channel.was_sent
        self.has_ended = channel.is_at_end and channel.failure is None
        if self.has_ended or self._is_leaving or not self._was_sent or not self._is_worth_retrying(event):
            self._finish(event)
        else:
            self._try_again(event)

    def _is_worth_retrying(self, result: ExecResult) -> bool:
        """Whether attaching again may go better: the link broke, or the host is busy, stopping or out of time."""
        if failure := self.channel.failure:
            return may_pass(failure, was_let_in=self.exists or self._outage is not None)
        return result.error_kind == "transport" or (result.error_kind == "timeout" and self.exists)

    def _try_again(self, result: ExecResult) -> None:
        is_new_outage = self._outage is None
        patience = GIVE_UP_SECONDS if self._kind == JOB or self.terminal_seconds is None else self.terminal_seconds
        outage = self._outage = self._outage or Reconnection(patience)
        time_left = self._timeout and self._started + self._timeout - time.monotonic()
        if (pause := outage.next_pause()) is None:
            self._give_up("transport", f"the host could not be reached for {patience:g} s ({result.error})")
        elif time_left is not None and time_left <= pause:
            self._give_up("timeout", f"gave up waiting after {self._timeout:g}s")
        else:
            self.channel = self._new_channel(self._next_request(time_left), self._receive)
            if is_new_outage and self._own.get("term"):
                self._deliver(Chunk("stderr", b"\nco: the link is lost; reconnecting. To leave: Enter ~ .\n"))
            timer = threading.Timer(pause, self._reopen)
            timer.daemon = True
            timer.start()

    def _reopen(self) -> None:
        with self._reopening:
            if self._is_leaving:
                self.channel.finish(CANCELLED)
                return
            try:
                self._driver = self._transport.open(self.channel)
            except ConnectError as failure:
                self.channel.lose(failure)

    def _finish(self, result: ExecResult) -> None:
        if self._feeder:
            self._feeder.queue.close()
        self._deliver(result)

    def _give_up(self, kind: ErrorKind, why: str) -> None:
        if self._kind == JOB:
            why += f". The job {self._args['id']!r} may still be running: attach to it again."
        self._finish(ExecResult(None, "error", error=why, error_kind=kind))
