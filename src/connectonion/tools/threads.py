"""Threads for blocking tools: one for each call in flight, so that none waits for another.

They are daemons, unlike ThreadPoolExecutor's, because a tool that never returns must not keep a host from stopping.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_IDLE_SECONDS = 30

Ended = tuple[Any, BaseException | None]  # the value, or what was raised
_Job = tuple[Callable[[], Any], asyncio.Future[Ended]]


class Threads:
    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[_Job]] = []

    def start(self, function: Callable[..., Any], *args: object) -> asyncio.Future[Ended]:
        """Done when the function has really returned. Raises RuntimeError if the system has no thread to give."""
        ended: asyncio.Future[Ended] = asyncio.get_running_loop().create_future()
        context = contextvars.copy_context()
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="co-tool", daemon=True).start()
        inbox.put((lambda: context.run(function, *args), ended))
        return ended

    def _work(self, inbox: queue.SimpleQueue[_Job]) -> None:
        while True:
            try:
                self._do(inbox, *inbox.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with suppress(ValueError):  # already taken, so a job is on its way
                    self._idle.remove(inbox)
                    return

    def _do(self, inbox: queue.SimpleQueue[_Job], job: Callable[[], Any], ended: asyncio.Future[Ended]) -> None:
        result: Ended
        try:
            result = job(), None
        except BaseException as error:  # even sys.exit() in a tool only fails its own call
            result = None, error
        self._idle.append(inbox)
        with suppress(RuntimeError):  # the host has stopped
            ended.get_loop().call_soon_threadsafe(ended.set_result, result)
