"""The `_async` methods: the waiting is done on a thread, while callbacks run on the caller's loop and may be async."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from connectonion.client.conversation.handlers import TICK_SECONDS, Handlers

T = TypeVar("T")


async def off_loop(handlers: Handlers, work: Callable[[], T]) -> T:
    """Cancelling it stops the turn."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    for name in ("on_onboard", "on_approval", "on_ask", "on_event"):
        if callback := getattr(handlers, name):
            setattr(handlers, name, _on_this_loop(callback, handlers))
    threading.Thread(target=run, name="co-input", daemon=True).start()
    try:
        return await asyncio.wrap_future(done)
    finally:
        handlers.cancelled = True


def _on_this_loop(callback: Callable[..., Any], handlers: Handlers) -> Callable[..., object]:
    loop = asyncio.get_running_loop()

    async def call(*args: object) -> object:
        value = callback(*args)
        return await value if isinstance(value, Awaitable) else value

    def relay(*args: object) -> object:
        answer = asyncio.run_coroutine_threadsafe(call(*args), loop)
        while not wait([answer], TICK_SECONDS).done:
            if handlers.cancelled:
                answer.cancel()
                raise InterruptedError("cancelled")
        return answer.result()

    return relay
