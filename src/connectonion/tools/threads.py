"""Run blocking code from an event loop: tools, hooks, a model's SDK, the conversation store, a caller's `input()`.

Each piece of work in flight has a thread of its own, so that none waits for another. The threads are daemons, unlike
those of `asyncio.to_thread`, because a tool that never returns must not keep a host from stopping.
"""

import asyncio
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from connectonion.core.errors import UserError

T = TypeVar("T")

_IDLE_SECONDS = 30


def in_thread(function: Callable[..., T], *args: object) -> asyncio.Future[T]:
    """Start the function with the caller's context variables. Cancelling the future does not stop the thread."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="co-tool", daemon=True).start()
    inbox.put(partial(_run, partial(contextvars.copy_context().run, function, *args), future, inbox))
    return future


def _run(function: Callable[[], T], future: asyncio.Future[T], inbox: "_Inbox") -> None:
    try:
        settle = partial(future.set_result, function())
    except BaseException as error:
        # sys.exit() must fail only this call, and a future cannot hold StopIteration.
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            error = UserError(f"{type(error).__name__}: {error}")
        settle = partial(future.set_exception, error)
    _idle.append(inbox)
    with suppress(RuntimeError):  # the event loop has closed
        future.get_loop().call_soon_threadsafe(lambda: future.done() or settle())


_Inbox = queue.SimpleQueue[Callable[[], None]]
_idle: list[_Inbox] = []  # one for each thread that waits for work
os.register_at_fork(after_in_child=_idle.clear)  # a child has none of those threads


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with suppress(ValueError):  # the inbox was just taken, so work is on its way
                _idle.remove(inbox)
                return
