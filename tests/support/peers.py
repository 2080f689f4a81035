"""Upstream's own host and client, each run from a venv of its own by the scripts in tests/peers/.

    with UpstreamHost(NEW, folder, "--contact", caller) as host: ...     # host.address, host.url
    upstream_client(NEW, host_address, url, "--input", "hello")["results"]

Both are slow to start, so share a host among tests and keep those in one `xdist_group`.
"""

import json
import os
import socket
import subprocess
from pathlib import Path

from connectonion import address
from support.hosts import wait_for
from support.relays import free_port

NEW, OLD = "1.9.2", "1.3.0"
CLIENT_KEYS = address.from_seed(bytes.fromhex("22" * 32))  # the default identity of upstream_client.py

_ROOT = Path(__file__).parents[2]
_START_SECONDS = 100


def _command(version, script):
    python = _ROOT / ".peers" / f"upstream-{version}" / "bin" / "python"
    assert python.exists(), f"{python} is missing; `make test` installs it"
    return [python, _ROOT / "tests" / "peers" / script]


class UpstreamHost:
    """Starts at once, on loopback; entering waits until it listens, so that several can start together."""

    def __init__(self, version, folder, *options):
        seed, self.port = os.urandom(32), free_port()
        self.version = version
        self.address = address.from_seed(seed)["address"]
        self.url = f"ws://127.0.0.1:{self.port}"
        self._log = folder / "host.log"
        place = ["--port", str(self.port), "--dir", folder, "--seed", seed.hex()]
        with self._log.open("wb") as log:
            command = [*_command(version, "upstream_host.py"), *place, *options]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        try:
            wait_for(self._listens, f"upstream {self.version} to listen", _START_SECONDS)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()


def upstream_client(version, host, url, *options):
    """The script's report. A ws:// URL becomes the client's relay_url; an http:// one is the host's own."""
    command = [*_command(version, "upstream_client.py"), host, url, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_START_SECONDS, check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def upstream_calls(version, calls, *options):
    """Results by name, for {name: (host, url, tool, args)}. One process makes them all, as each is slow to start."""
    (host, url, tool, args), *rest = [(*call[:3], json.dumps(call[3])) for call in calls.values()]
    words = ["--call", tool, "--args", args, *(word for call in rest for word in ("--then", *call))]
    results = upstream_client(version, host, url, *words, *options)["results"]
    assert len(results) == len(calls), results[-1]
    return dict(zip(calls, results, strict=True))
