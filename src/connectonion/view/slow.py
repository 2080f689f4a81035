"""Run work that is usually quick on the event loop, and move it to a thread when it turns out not to be."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from connectonion.core.quick_work import OnlyQuickWork

T = TypeVar("T")


async def off_loop_if_slow(work: Callable[[], T]) -> T:
    """The result of `work`, which is started again on a thread if it calls `may_take_long`."""
    with OnlyQuickWork():
        return work()
    return await asyncio.to_thread(work)
