"""Real relay and NATS processes on loopback, and bare sockets that play a host or a client at them."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from connectonion import address
from connectonion.protocol.relay import announce, sign_announce
from support.hosts import wait_for

PATIENCE = 30


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def new_keys():
    return address.from_seed(os.urandom(32))


class Server:
    """A process that can be killed, and started again on the port that it had."""

    listening = ""  # a pattern for the line of its log that gives the port

    def __init__(self, *options):
        self.options = [str(option) for option in options]
        self.port = None
        self.start()

    def command(self):
        raise NotImplementedError

    def start(self):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(self.command(), stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)
        try:
            wait_for(lambda: re.search(self.listening, self.log) or self.process.poll() is not None, "it to listen")
            found = re.search(self.listening, self.log)
            assert found, self.log
        except BaseException:
            self.kill()
            raise
        self.port = int(found[1])

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        log = self.log
        self._log.close()
        assert "Traceback" not in log, log


class RelayProcess(Server):
    listening = r"relay listening on wss?://\S+:(\d+)\n"

    def command(self):
        place = ["--bind", "127.0.0.1", "--port", str(self.port or 0)]
        return [sys.executable, "-m", "connectonion", "relay", *place, *self.options]

    @property
    def url(self):
        return f"ws://127.0.0.1:{self.port}"

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def lookup(self, host):
        return json.loads(self.get(f"/api/agents/{host}")[1])

    def wait_until_listed(self, host, online=True, seconds=PATIENCE):
        wait_for(lambda: self.lookup(host)["online"] == online, f"online to be {online}", seconds)

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.get("/metrics")[1]) for s in family.samples)
        return next(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    def drops(self, reason):
        return self.metric("co_relay_drops_total", reason=reason)


class NatsProcess(Server):
    listening = r"(?s)client connections on 127\.0\.0\.1:(\d+)\n.*Server is ready"

    def command(self):
        program = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
        assert program, "nats-server is not installed; `make test` installs it"
        return [program, "--addr", "127.0.0.1", "--port", str(self.port or -1), *self.options]

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"


class Wire:
    """A bare WebSocket."""

    def __init__(self, url, **options):
        self._stack = ExitStack()
        defaults = {"proxy": None, "max_size": None, "open_timeout": PATIENCE, "close_timeout": 0.2}
        self.socket = self._stack.enter_context(connect(url, **defaults | options))

    def send(self, message):
        self.socket.send(json.dumps(message) if isinstance(message, dict) else message)

    def receive(self):
        return self.socket.recv(PATIENCE)

    def frame(self):
        return json.loads(self.receive())

    def until_closed(self):
        messages = []
        try:
            while True:
                messages.append(self.receive())
        except ConnectionClosed:
            return messages

    def refusal(self):
        """The text of the ERROR with which the other end hangs up."""
        last = json.loads(self.until_closed()[-1])
        assert last["type"] == "ERROR"
        return last["message"]

    def close(self):
        self._stack.close()


def plain_announce(keys, relay_url, **fields):
    """An ANNOUNCE as upstream makes it."""
    frame = {"type": "ANNOUNCE", "address": keys["address"], "timestamp": int(time.time()), "summary": "test"}
    frame |= {"endpoints": [], "relay": relay_url, "relay_features": ["conn_id"]}
    return sign_announce(keys, frame | fields)


class Wires:
    """Opens bare sockets, and closes them all in the end."""

    def __init__(self):
        self.opened = []

    def open(self, url, first=None, **options):
        wire = Wire(url, **options)
        self.opened.append(wire)
        if first is not None:
            wire.send(first)
        return wire

    def announce(self, relay, frame):
        return self.open(f"{relay.url}/ws/announce", frame)

    def plain_host(self, relay, keys=None, **fields):
        keys = keys or new_keys()
        wire = self.announce(relay, plain_announce(keys, relay.url, **fields))
        assert wire.frame() == {"type": "ANNOUNCE_OK"}
        wire.address = keys["address"]
        return wire

    def own_host(self, relay, keys=None):
        """Registers as our uplink does, and keeps the two ANNOUNCEs in `sent`."""
        keys = keys or new_keys()
        first = announce(keys, relay.url, [], "test")
        wire = self.announce(relay, first)
        wire.sent = [first, announce(keys, relay.url, [], "test", wire.frame()["challenge"])]
        wire.send(wire.sent[1])
        assert wire.frame()["type"] == "ANNOUNCE_OK"
        wire.address = keys["address"]
        return wire

    def client(self, relay, host, *, options=None, **fields):
        return self.open(f"{relay.url}/ws/input", {"type": "CONNECT", "to": host, **fields}, **options or {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for wire in self.opened:
            wire.close()


@pytest.fixture
def wires():
    with Wires() as opened:
        yield opened


@pytest.fixture(scope="module")
def relay():
    """A relay with the default settings, shared by a module's tests."""
    with RelayProcess() as process:
        yield process


@pytest.fixture
def start_relay():
    with ExitStack() as stack:
        yield lambda *options: stack.enter_context(RelayProcess(*options))
