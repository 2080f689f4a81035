"""A caller that sends whatever frames a test gives it, over the `websockets` client."""

import json

from websockets.sync.client import connect

from connectonion.protocol import frames, handshake


class RawCaller:
    def __init__(self, host, keys=None, **options):
        self.host, self.keys, self.channel = host, keys or host.keys, handshake.UNSEALED
        self.socket = connect(f"{host.url}/ws", max_size=None, proxy=None, **options)

    def __enter__(self):
        self.socket = self.socket.__enter__()
        return self

    def __exit__(self, *_):
        self.socket.close_timeout = 0
        self.socket.close()

    def seal(self, extensions=handshake.EXTENSIONS):
        offer = handshake.SealOffer(self.keys, self.host.address)
        self.socket.send(json.dumps(offer.hello | {"ext": list(extensions)}))
        self.channel = offer.finish(self.receive_clear())._replace(offered=tuple(extensions))
        return self

    def connect(self):
        self.send(handshake.connect_frame(self.keys, self.host.address, self.channel))
        assert self.receive()["type"] == "CONNECTED"
        return self

    def wrap(self, frame):
        return self.channel.cipher.encrypt(frames.encode(frame))

    def send(self, frame):
        self.socket.send(self.wrap(frame))

    def receive(self):
        return frames.decode(self.channel.cipher.decrypt(self.socket.recv(30)))

    def receive_clear(self):
        return json.loads(self.socket.recv(30))

    def result(self):
        while isinstance(frame := self.receive(), frames.Data) or frame["type"] == "PING":
            pass
        return frame


def exec_frame(command, exec_id="1", **fields):
    return {"type": "EXEC", "exec_id": exec_id, "tool": "bash", "args": {"command": command}, **fields}
