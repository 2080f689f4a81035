"""A TCP proxy on loopback that can delay, freeze, cut or corrupt what passes, or act as an HTTP CONNECT proxy."""

import queue
import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress


class Proxy:
    """`delay` is one way, in seconds. `tamper(data, to_host)` returns the bytes to pass on, or None to cut."""

    def __init__(self, port, *, delay=0.0, tamper=None, http_connect=False):
        self._target, self._delay, self._http_connect = port, delay, http_connect
        self.tamper = tamper
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.port = self._listener.getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}"
        self.flowing = threading.Event()
        self.flowing.set()
        self.connections = 0
        self.requests = []
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self.cut()
        self.flowing.set()

    def cut(self):
        while self._sockets:
            _shut(self._sockets.pop())

    def _accept(self):
        with suppress(OSError):
            while True:
                _start(self._join, self._listener.accept()[0])

    def _join(self, caller):
        self.connections += 1
        try:
            if self._http_connect:
                self.requests.append(caller.recv(4096).decode())
                caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            host = socket.create_connection(("127.0.0.1", self._target))
            for end in (caller, host):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:
            _shut(caller)
            return
        self._sockets += [caller, host]
        opens_at = time.monotonic() + 2 * self._delay  # loopback hides the round trip of TCP's own handshake
        for source, sink in ((caller, host), (host, caller)):
            in_transit = queue.Queue(4096)
            _start(self._read, source, in_transit, source is caller, opens_at)
            _start(self._write, source, sink, in_transit)

    def _read(self, source, in_transit, to_host, opens_at):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if self.tamper and (data := self.tamper(data, to_host)) is None:
                    break
                in_transit.put((max(time.monotonic(), opens_at) + self._delay, data))
        in_transit.put((0, None))

    def _write(self, source, sink, in_transit):
        with suppress(OSError):
            while True:
                due, data = in_transit.get()
                self.flowing.wait()
                if data is None:
                    break
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
        _shut(source)
        _shut(sink)


class Faults:
    """A proxy's `tamper`. `rate` is how often each kind of fault strikes a piece in transit."""

    def __init__(self, rate, longest_stall=4):
        self._rng, self._rate, self._longest_stall = random.Random(10), rate, longest_stall
        self.struck = Counter()

    def __call__(self, data, _to_host):
        weights = [1, 10 * self._rate, self._rate / 2, self._rate, self._rate]
        [fault] = self._rng.choices([None, "delay", "stall", "cut", "corrupt"], weights)
        if fault:
            self.struck[fault] += 1
        if fault == "corrupt":
            data = bytearray(data)
            data[self._rng.randrange(len(data))] ^= 1 << self._rng.randrange(8)
        elif fault in ("delay", "stall"):
            time.sleep(self._rng.uniform(0, 0.05 if fault == "delay" else self._longest_stall))
        return None if fault == "cut" else data


def _start(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


def _shut(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()
