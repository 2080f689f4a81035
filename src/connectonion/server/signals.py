"""SIGTERM and Ctrl-C stop the host, but only when they are meant for it."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable

_STOPPING = (signal.SIGTERM, signal.SIGINT)


def on_stop_signal(stop: Callable[[], None]) -> None:
    if threading.current_thread() is not threading.main_thread():
        return  # only that one gets signals
    loop = asyncio.get_running_loop()
    for number in _STOPPING:
        loop.add_signal_handler(number, stop)
    _keep_from_forks(loop)


def _keep_from_forks(loop: asyncio.AbstractEventLoop) -> None:
    """A tool's forked child, such as a `multiprocessing` worker, would ignore its own SIGTERM and pass it to the loop.

    The signals are held across the fork, since one may come before the child has run a line.
    """
    host, forking = os.getpid(), threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(_STOPPING) - forking.mask)

    def reset() -> None:
        if os.getppid() == host and not loop.is_closed():
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset)
