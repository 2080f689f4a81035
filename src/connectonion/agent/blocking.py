"""Run blocking code from a turn without holding up the host, or its exit."""

from collections.abc import Callable
from typing import TypeVar, cast

from connectonion.tools.threads import Threads

T = TypeVar("T")

_threads = Threads()


async def in_thread(function: Callable[..., T], *args: object) -> T:
    value, error = await _threads.start(function, *args).ended
    if error:
        raise error if isinstance(error, Exception) else RuntimeError(repr(error))
    return cast(T, value)
