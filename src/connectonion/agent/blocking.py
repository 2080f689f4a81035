"""Run blocking code from a turn without holding up the host, or its exit."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, cast

from connectonion.tools.threads import Threads

T = TypeVar("T")

_threads = Threads()


async def in_thread(function: Callable[..., T], *args: object) -> T:
    value, error = await asyncio.shield(_threads.start(function, *args))
    if error:
        raise error if isinstance(error, Exception) else RuntimeError(repr(error))
    return cast(T, value)
