"""Servers on loopback for forwards to lead to, and `co forward` as a process."""

import os
import re
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from connectonion import address
from connectonion.trust import manage
from support.hosts import CO, wait_for

PATIENCE = 30


class Server:
    """Runs `serve(sock)` on a thread for each connection."""

    def __init__(self, serve, ip="127.0.0.1", port=0):
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._listener, self._serve = socket.create_server((ip, port), family=family, backlog=2048), serve
        self.port, self.connections = self._listener.getsockname()[1], 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock = self._listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self._run, args=(sock,), daemon=True).start()

    def _run(self, sock):
        with sock, suppress(OSError):
            self._serve(sock)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def echo(sock):
    while data := sock.recv(1 << 18):
        sock.sendall(data)


def web_page(sock):
    sock.recv(4096)
    sock.sendall(b"HTTP/1.0 200 OK\r\n\r\nthe page")


def dial(port, ip="127.0.0.1"):
    return socket.create_connection((ip, port), PATIENCE)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def exchange(port, data=b"ping", ip="127.0.0.1"):
    """Send, half-close, and return all that comes back."""
    with dial(port, ip) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        return read_all(sock)


def echoes(sock):
    sock.sendall(b"?")
    return sock.recv(1) == b"?"


def answers(port):
    """Whether an echo server is reached at this port."""
    with suppress(OSError):
        return exchange(port) == b"ping"
    return False


def add_caller(host, name, role=None):
    """The keys of a new caller, who has been let in."""
    keys = address.generate()
    manage.add(str(host.project), keys["address"], name=name, named_role=role)
    return keys


def as_caller(keys):
    return {"CO_KEY": address.to_text(keys)}


class Forwarding:
    """`co forward WORDS`, once it listens. `ports` are those that it printed."""

    def __init__(self, *words, env=None):
        self._errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [CO, "forward", *map(str, words)],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        self.lines = self.process.stdout.read1().decode().splitlines()
        assert self.lines, self.err
        self.ports = [int(re.search(r":(\d+) ", line)[1]) for line in self.lines]

    @property
    def err(self):
        return Path(self._errors.name).read_text()

    def wait_to_say(self, text):
        wait_for(lambda: text in self.err, repr(text))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE)
        err = self.err
        self._errors.close()
        assert "Traceback" not in err and "Exception" not in err, err


def open_sockets(host):
    count = 0
    for link in Path(f"/proc/{host.process.pid}/fd").iterdir():
        with suppress(OSError):
            count += os.readlink(link).startswith("socket:")
    return count
