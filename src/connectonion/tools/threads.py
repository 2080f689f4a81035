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
_OnEnd = Callable[[asyncio.Future[Any]], None] | None
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any], _OnEnd]]

_IDLE_SECONDS = 30
_idle: list[_Inbox] = []  # one for each thread that waits for work


def in_thread(function: Callable[..., T], *args: object, on_end: _OnEnd = None) -> asyncio.Future[T]:
    """Start the function with the caller's context variables. Cancelling the future does not stop the thread.

    `on_end` is as a callback of the future, but saves a quick tool one iteration of the event loop.
    """
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="co-tool", daemon=True).start()
    inbox.put((partial(contextvars.copy_context().run, function, *args), future, on_end))
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            _run(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except queue.Empty:
            with suppress(ValueError):  # the inbox was just taken, so work is on its way
                _idle.remove(inbox)
                return


def _run(inbox: _Inbox, work: Callable[[], object], future: asyncio.Future[Any], on_end: _OnEnd) -> None:
    try:
        settle = partial(future.set_result, work())
    except BaseException as error:
        # sys.exit() must fail only this call, and a future cannot hold StopIteration.
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            error = UserError(f"{type(error).__name__}: {error}")
        settle = partial(future.set_exception, error)

    def end() -> None:
        if not future.cancelled():
            settle()
            if on_end:
                on_end(future)

    _idle.append(inbox)
    with suppress(RuntimeError):  # the host has stopped
        future.get_loop().call_soon_threadsafe(end)
