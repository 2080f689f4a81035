"""Run blocking code from the host's event loop: tools, hooks, a model's SDK, the conversation store.

Each piece of work in flight has a thread of its own, so that none waits for another. The threads are daemons, unlike
those of `asyncio.to_thread`, because a tool that never returns must not keep a host from stopping.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from connectonion.core.errors import UserError

T = TypeVar("T")

_IDLE_SECONDS = 30


def in_thread(function: Callable[..., T], *args: object, wait: float = 0) -> asyncio.Future[T]:
    """Start the function with the caller's context variables. Cancelling the future does not stop the thread.

    This blocks for up to `wait` seconds. Work that ends by then is spared the way back through the event loop.
    """
    work = _Work(partial(contextvars.copy_context().run, function, *args), is_waited_for=wait > 0)
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="co-tool", daemon=True).start()
    inbox.put(work)
    if wait:
        work.wait(wait)
    return work.future


class _Work:
    """A function on its way to a thread, and its result on the way back."""

    def __init__(self, function: Callable[[], object], *, is_waited_for: bool) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._function, self._is_waited_for = function, is_waited_for
        self._ended: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def wait(self, seconds: float) -> None:
        try:
            self._ended.get(timeout=seconds)()
        except queue.Empty:
            self._is_waited_for = False
            self._settle()  # it may have ended just before that

    def run(self, inbox: "_Inbox") -> None:
        try:
            settle = partial(self.future.set_result, self._function())
        except BaseException as error:
            # sys.exit() must fail only this call, and a future cannot hold StopIteration.
            if isinstance(error, StopIteration) or not isinstance(error, Exception):
                error = UserError(f"{type(error).__name__}: {error}")
            settle = partial(self.future.set_exception, error)
        _idle.append(inbox)
        self._ended.put(settle)
        if not self._is_waited_for:
            with suppress(RuntimeError):  # the host has stopped
                self.future.get_loop().call_soon_threadsafe(self._settle)

    def _settle(self) -> None:
        if not self.future.done() and not self._ended.empty():
            self._ended.get()()


_Inbox = queue.SimpleQueue[_Work]
_idle: list[_Inbox] = []  # one for each thread that waits for work


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS).run(inbox)
        except queue.Empty:
            with suppress(ValueError):  # the inbox was just taken, so work is on its way
                _idle.remove(inbox)
                return
