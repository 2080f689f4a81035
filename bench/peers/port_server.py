"""What the forwards lead to. A connection's first byte says what it wants: a download, an upload's size, or echoes."""

import asyncio
import sys

import uvloop

BLOCK = bytes(1 << 20)


class Service(asyncio.Protocol):
    wanted, received, blocks, is_paused = b"", 0, 0, False

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.wanted = self.wanted or data[:1]
        if self.wanted == b"d":
            self.blocks = int(data[1:])
            self.resume_writing()
        elif self.wanted == b"u":
            self.received += len(data)
        else:
            self.transport.write(data)

    def eof_received(self):
        if self.wanted == b"u":
            self.transport.write(str(self.received - 1).encode())

    def pause_writing(self):
        self.is_paused = True

    def resume_writing(self):
        self.is_paused = False
        while self.blocks and not self.is_paused:
            self.blocks -= 1
            self.transport.write(BLOCK)


async def main():
    server = await asyncio.get_running_loop().create_server(Service, "127.0.0.1", int(sys.argv[1]), backlog=2048)
    await server.serve_forever()


uvloop.run(main())
