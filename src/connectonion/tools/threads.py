"""Threads for blocking tools: one for each call in flight, so that none waits for another.

They are daemons, unlike ThreadPoolExecutor's, because a tool that never returns must not keep a host from stopping.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_IDLE_SECONDS = 30


class Job:
    """A thread cannot be stopped: cancelling `ended` only stops the waiting."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        # The value, or what was raised.
        self.ended: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.get_running_loop().create_future()
        self.is_running = True
        self.on_late_return: Callable[[], None] | None = None

    def finish(self, value: object, error: BaseException | None) -> None:
        self.is_running = False
        if not self.ended.cancelled():
            self.ended.set_result((value, error))
        if self.on_late_return:
            self.on_late_return()


class Threads:
    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Job]] = []

    def start(self, function: Callable[..., Any], *args: object) -> Job:
        """Raises RuntimeError if the system has no thread to give."""
        job = Job(partial(contextvars.copy_context().run, function, *args))
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="co-tool", daemon=True).start()
        inbox.put(job)
        return job

    def _work(self, inbox: queue.SimpleQueue[Job]) -> None:
        while True:
            try:
                self._do(inbox, inbox.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with suppress(ValueError):  # already taken, so a job is on its way
                    self._idle.remove(inbox)
                    return

    def _do(self, inbox: queue.SimpleQueue[Job], job: Job) -> None:
        value, raised = None, None
        try:
            value = job.work()
        except BaseException as error:  # even sys.exit() in a tool only fails its own call
            raised = error
        self._idle.append(inbox)
        with suppress(RuntimeError):  # the host has stopped
            job.ended.get_loop().call_soon_threadsafe(job.finish, value, raised)
