"""Copy bytes both ways between two connections."""

import asyncio

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def relay(client: Streams, server: Streams) -> None:
    """Copy both ways until the server has finished."""
    upload = asyncio.create_task(_copy(client[0], server[1]))
    try:
        await _copy(server[0], client[1])
    finally:
        upload.cancel()
        server[1].close()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    try:
        while data := await source.read(1 << 18):
            sink.write(data)
            await sink.drain()
        sink.write_eof()
    except (OSError, RuntimeError):
        sink.close()
