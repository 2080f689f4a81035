"""Relays that are not ours: one written from upstream's protocol alone, and a tap that records and meddles."""

import json
import threading
import uuid
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve


class _Threaded:
    def __init__(self, max_size):
        self._server = serve(
            self._handle, "127.0.0.1", 0, process_request=self._lookup, max_size=max_size, close_timeout=0.2
        )
        self.url = f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}"
        self._sockets = []
        self.endpoints = []  # what it answers to any lookup
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _lookup(self, connection, request):
        if not request.path.startswith("/ws/"):
            return connection.respond(200, json.dumps({"online": True, "endpoints": self.endpoints}))
        return None

    def _handle(self, socket):
        self._sockets.append(socket)
        with suppress(ConnectionClosed):
            self.serve(socket)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for socket in self._sockets:
            socket.close()
        self._server.shutdown()


class PlainRelay(_Threaded):
    """For one host. JSON only, frames of at most 1 MiB, and no answer to ANNOUNCE."""

    def __init__(self, *, conn_id=True):
        self._key = "conn_id" if conn_id else "session_id"
        self._clients = {}
        self.host = None
        self.from_host = []
        super().__init__(max_size=1 << 20)

    def serve(self, socket):
        if socket.request.path == "/ws/announce":
            self._serve_host(socket)
        else:
            self._serve_client(socket)

    def _serve_host(self, socket):
        for text in socket:
            self.from_host.append(text)
            frame = json.loads(text) if isinstance(text, str) else {"type": "binary"}
            if frame["type"] == "ANNOUNCE":
                self.host = socket
            elif client := self._clients.get(str(frame.get(self._key))):
                with suppress(ConnectionClosed):
                    client.send(text)

    def _serve_client(self, socket):
        frame = json.loads(socket.recv())
        stamp = {self._key: uuid.uuid4().hex, "session_id": frame.get("session_id") or str(uuid.uuid4())}
        self._clients[stamp[self._key]] = socket
        try:
            while True:
                self.host.send(json.dumps(frame | stamp))
                frame = json.loads(socket.recv())
        finally:
            self.host.send(json.dumps({"type": "close", **stamp}))


class Tap(_Threaded):
    """Stands in front of a relay, as a dishonest one would stand. `seen` has every message, in both directions.

    `to_host` and `to_client` take a client's n-th message (from 0), and return the messages to pass on in its place.
    """

    def __init__(self, relay_url, *, to_host=None, to_client=None):
        self._relay_url = relay_url
        self._meddlers = to_host, to_client
        self.seen = []
        super().__init__(max_size=None)

    def serve(self, near):
        path = near.request.path
        to_host, to_client = self._meddlers if path == "/ws/input" else (None, None)
        with connect(self._relay_url + path, proxy=None, max_size=None, close_timeout=0.2) as far:
            threading.Thread(target=self._pump, args=(far, near, to_client), daemon=True).start()
            self._pump(near, far, to_host)

    def _pump(self, source, sink, meddle):
        with suppress(ConnectionClosed):
            for number, message in enumerate(source):
                self.seen.append(message)
                for passed in meddle(number, message) if meddle else [message]:
                    sink.send(passed)
        sink.close()
