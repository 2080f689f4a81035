"""Wait on an event loop until a descriptor is ready, without reading or writing it."""

import asyncio


async def until_ready(fd: int, *, to_write: bool = False, seconds: float | None = None) -> None:
    """Return once it can be read, or with `to_write` written. Raises TimeoutError after `seconds`."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(fd, ready.set)
    try:
        async with asyncio.timeout(seconds):
            await ready.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)
