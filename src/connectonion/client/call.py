"""`CallHandle`: one call, as the Python API, groups, `co` and the MCP server all hold it.

Waiting is the same for one call and for a group of them: every channel delivers to one queue, so no thread waits for
any one host, and a blocking caller never loads asyncio.
"""

import _queue as queue  # all that is used of `queue`, without the cost of its other classes
import json
import os
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing, closing, suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from connectonion.core.errors import ConnectError, UsageError, UserError
from connectonion.core.result import CANCELLED, Chunk, ExecResult, Outcome, exit_status
from connectonion.protocol.channel import RESULT_SECONDS, ClientChannel, Event
from connectonion.protocol.messages import LISTING, Request, TerminalSize

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from connectonion.client.stdin import Feeder, Stdin

T = TypeVar("T")

# Python overlooks a Ctrl-C that lands just before a wait until that wait has ended, so long waits are made in slices.
SLICE_SECONDS = 0.2


class Driver(Protocol):
    """Does a connection's I/O. A channel is not thread-safe, so every step on one goes through its driver."""

    def run(self, step: Callable[[], T], *, at_once: bool = True) -> T:
        """Take the step, and send what it queued: at once, or together with what follows shortly."""

    def retire(self) -> None:
        """The connection may be dead, so close it unless something else is using it."""


class Transport(Protocol):
    """A way to one host."""

    def open(self, channel: ClientChannel) -> Driver:
        """Start a call, which is sent at most once. Raises ConnectError if it cannot even be tried."""


class CallHandle:
    """One call. It starts when it is first waited for, and leaving that wait early ends its remote processes."""

    resumes = False  # whether it goes on over a new connection, so that its stdin outlasts a channel

    def __init__(
        self, transport: Transport, request: Request, *, stdin: "Stdin | None" = None, streamed: bool = False
    ) -> None:
        self._transport, self._request, self._stdin, self._is_streamed = transport, request, stdin, streamed
        self._driver: Driver | None = None
        self._feeder: Feeder | None = None
        self.channel: ClientChannel  # made by `start`

    @property
    def is_running(self) -> bool:
        """Whether a transport has taken it, and it has not finished."""
        return self._driver is not None and not self.channel.is_finished

    def events(self) -> Generator[Event, None, None]:
        """Each `Chunk` of output if the call is streamed, and last the result."""
        with closing(events_of([self])) as events:
            for _, event in events:
                yield event

    async def events_async(self) -> AsyncGenerator[Event, None]:
        async with aclosing(events_of_async([self])) as events:
            async for _, event in events:
                yield event

    def wait(self) -> ExecResult:
        *_, (_, result) = events_of([self])
        assert isinstance(result, ExecResult)
        return result

    async def wait_async(self) -> ExecResult:
        [result] = [event async for _, event in events_of_async([self]) if isinstance(event, ExecResult)]
        return result

    def cancel(self, outcome: Outcome = CANCELLED) -> None:
        self.step(lambda: self.channel.cancel(outcome))

    def resize(self, size: TerminalSize) -> None:
        self.step(lambda: self.channel.resize(size))

    def step(self, step: Callable[[], T], *, at_once: bool = True) -> T | None:
        """Call one of the channel's methods, from any thread, unless the call is over."""
        return self._driver.run(step, at_once=at_once) if self._driver and not self.channel.is_finished else None

    def start(self, deliver: Callable[[Event], None], loop: "AbstractEventLoop | None") -> None:
        """Open the channel, whose timeout counts from here. `loop` is the one that an async stdin belongs to."""
        if self._stdin is not None:
            from connectonion.client.stdin import Feeder

            self._feeder = Feeder(self, self._stdin, loop)
        self.channel = self._new_channel(self._request, deliver)
        try:
            self._driver = self._transport.open(self.channel)
            if self._feeder:
                self._feeder.start(self)
        except ConnectError as failure:
            self.channel.lose(failure)

    def expire(self) -> None:
        if self.step(self.channel.expire) and self._driver:
            self._driver.retire()

    def _new_channel(self, request: Request, deliver: Callable[[Event], None]) -> ClientChannel:
        stdin = self._feeder.queue if self._feeder else None
        return ClientChannel(request, deliver, streamed=self._is_streamed, stdin=stdin)


Delivery = tuple[CallHandle, Event]


def events_of(calls: Iterable[CallHandle], parallel: int = 1) -> Generator[Delivery, None, None]:
    """Run calls, `parallel` at a time, and yield their events as they come. Leaving early starts no more."""
    inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
    running = _Running(calls, parallel, inbox.put, None)

    def take() -> Delivery | None:
        # A function of its own: Python 3.11 skips a `finally` if Ctrl-C lands on a `while` that opens its `try`.
        while running.start_more():
            try:
                return inbox.get(timeout=running.expire(SLICE_SECONDS))
            except queue.Empty:
                continue
        return None

    try:
        for delivery in iter(take, None):
            yield delivery
            running.acknowledge(*delivery)
    finally:
        if running.calls:  # wait a little for the results, so that the interrupted caller knows the processes are gone
            deadline = time.monotonic() + RESULT_SECONDS
            running.cancel()
            with suppress(queue.Empty):
                while any(call.is_running for call in running.calls):
                    inbox.get(timeout=max(0.0, deadline - time.monotonic()))


async def events_of_async(calls: Iterable[CallHandle], parallel: int = 1) -> AsyncGenerator[Delivery, None]:
    """As `events_of`, suspending a task."""
    import asyncio

    loop = asyncio.get_running_loop()
    inbox: deque[Delivery] = deque()
    wakeup = loop.create_future()

    def wake() -> None:
        if not wakeup.done():
            wakeup.set_result(None)

    def deliver(delivery: Delivery) -> None:
        inbox.append(delivery)
        with suppress(RuntimeError):  # its loop has closed
            loop.call_soon_threadsafe(wake)

    running = _Running(calls, parallel, deliver, loop)
    try:
        while running.start_more():
            seconds = running.expire(3600)
            if inbox:
                yield (delivery := inbox.popleft())
                running.acknowledge(*delivery)
                continue
            wakeup, timer = loop.create_future(), loop.call_later(seconds, wake)
            try:
                await wakeup
            finally:
                timer.cancel()
    finally:
        running.cancel()


class _Running:
    """The calls that have started and whose results have not been taken: all that the two waits above share."""

    def __init__(
        self,
        waiting: Iterable[CallHandle],
        parallel: int,
        deliver: Callable[[Delivery], None],
        loop: "AbstractEventLoop | None",
    ) -> None:
        self._waiting, self._parallel, self._deliver, self._loop = iter(waiting), parallel, deliver, loop
        self.calls: list[CallHandle] = []

    def start_more(self) -> bool:
        """Start as many calls as there is room for. False once none is left."""
        for call in islice(self._waiting, self._parallel - len(self.calls)):
            self.calls.append(call)  # first, so that a Ctrl-C from here on cancels it
            call.start(partial(self._pass_on, call), self._loop)
        return bool(self.calls)

    def _pass_on(self, call: CallHandle, event: Event) -> None:
        self._deliver((call, event))

    def expire(self, longest: float) -> float:
        """End the calls whose time is up, and say how long to wait for the next event."""
        for call in self.calls:
            if (left := call.channel.time_left()) == 0:
                call.expire()
            elif left:
                longest = min(longest, left)
        return longest

    def acknowledge(self, call: CallHandle, event: Event) -> None:
        if not isinstance(event, Chunk):
            self.calls.remove(call)
        elif (channel := call.channel).note_consumed(len(event.data)):
            call.step(channel.give_credit)

    def cancel(self) -> None:
        for call in self.calls:
            call.cancel()


def new_request(tool: str, args: dict[str, Any], timeout: float | None, **options: Any) -> Request:
    """A request with a new id. `options` are further fields of `Request`."""
    if not tool or not isinstance(tool, str):
        raise UsageError(f"the tool must be a name, such as 'bash', and not {tool!r}")
    args = {name: _as_json(value) for name, value in args.items()}
    return Request(os.urandom(8).hex(), tool, args, checked_timeout(timeout), **options)


def _as_json(value: object) -> object:
    """An argument that holds an Enum, a date, a path or a model, in the form from which a host makes it again."""
    try:
        if not isinstance(value, str):
            json.dumps(value)
    except TypeError:
        from pydantic_core import to_jsonable_python

        with suppress(ValueError):
            return to_jsonable_python(value, by_alias=True, round_trip=True)
    except (ValueError, RecursionError):
        pass
    return value  # if it has no JSON form, the call is not sent, and its result says why


def checked_timeout(timeout: float | None) -> float | None:
    """The timeout, once it is known to be valid. Both 0 and None mean no limit, and give None."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"timeout must be a number of seconds, or None or 0 for no limit, and not {timeout!r}")
    return min(timeout, 1e9) if timeout else None


def answer_in(result: ExecResult) -> Any:
    """The JSON that a host answered to a question. Raises UserError if the call failed."""
    if not result.ok:
        raise UserError(str(result.error), exit_status(result))
    try:
        return json.loads(result.stdout)
    except ValueError:
        raise UserError("the host's answer is malformed") from None


def list_tools(transport: Transport, timeout: float = 30) -> dict[str, Any]:
    """What this caller may run: `tools` (each with `name`, `description` and `parameters`), `patterns`, and more."""
    listing = answer_in(CallHandle(transport, new_request(LISTING, {}, timeout, kind=LISTING)).wait())
    match listing:
        case {"tools": list(), "patterns": list(), "scope": dict(), "version": str()}:
            return dict(listing)
    raise UserError("the host's list of tools is malformed. If that host is old, upgrade connectonion-exec there")


def refuse_running_loop(method: str) -> None:
    asyncio = sys.modules.get("asyncio")  # not loaded means no loop, and loading it would slow every script
    running_loop = getattr(asyncio, "_get_running_loop", None)  # another thread may have it half imported
    if running_loop and running_loop():
        raise RuntimeError(f"{method}() would block the running event loop. Use {method}_async() here.")
