"""The end of an outbound WebSocket, such as a host's link to its relay."""

import asyncio
from types import SimpleNamespace

from websockets.server import ServerProtocol

from connectonion.core.url import Url
from connectonion.net import websocket


def test_a_server_that_says_close_and_never_hangs_up_is_dropped(monkeypatch):
    monkeypatch.setattr(websocket, "_CLOSE_SECONDS", 0.05)

    async def close_and_linger(reader, writer):
        core = ServerProtocol()
        core.receive_data(await reader.readuntil(b"\r\n\r\n"))
        core.send_response(core.accept(core.events_received()[0]))
        writer.write(b"".join(core.data_to_send()))
        await reader.read(1)  # the client is open
        core.send_close()
        writer.write(b"".join(core.data_to_send()))
        await reader.read()
        writer.close()

    async def main():
        closed = asyncio.Event()
        async with await asyncio.start_server(close_and_linger, "127.0.0.1", 0) as server:
            url = Url.parse(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            link = await websocket.dial(url, SimpleNamespace(on_closed=closed.set), max_size=1024, timeout=30)
            link.send("hello")
            await asyncio.wait_for(closed.wait(), 30)

    asyncio.run(main())
