"""Real hosts, as processes on loopback, and the `co` command to call them with."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from connectonion import address, connect
from connectonion.config.load import init_project

CO = str(Path(sys.executable).with_name("co"))
ALLOW_SH = 'permissions:\n  "Bash(sh *)": true\n'


def wait_for(condition, what="a condition", seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def co(*args, cwd=None, home=None, env=None, input=None, timeout=60):
    """Run `co` to its end. Output is bytes; `.out` and `.err` are the same as text."""
    environment = {**os.environ, **({"HOME": str(home)} if home else {}), **(env or {})}
    command = [CO, *map(str, args)]
    cwd = cwd or environment["HOME"]
    stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
    done = subprocess.run(command, cwd=cwd, env=environment, **stdin, capture_output=True, timeout=timeout)
    done.out, done.err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert "Traceback" not in done.err, done.err
    return done


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    """Zombies included."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


class Host:
    """`co host ARGS` in `project`, or a Python `script` that calls host() with port=PORT and bind="127.0.0.1"."""

    command = None  # in place of either

    def __init__(self, project, home, *args, yaml=None, script=None, env=None, wrapper=()):
        self.project, self.home, self.args, self.script = Path(project), Path(home), list(map(str, args)), script
        (self.project / ".co").mkdir(parents=True, exist_ok=True)
        self.home.mkdir(parents=True, exist_ok=True)
        if yaml is not None:
            self.write_yaml(yaml)
        self.env = {**os.environ, "HOME": str(home), **(env or {})}
        self.address = address.load_or_create(self.project / ".co")["address"]
        self.keys = address.load_or_create(self.home / ".co")  # the owner's
        self.log_path = self.project / ".co" / "test-host.log"
        self.wrapper = list(wrapper)
        self.port, self.process, self._remotes, self._placeholder = 0, None, [], None

    def start(self):
        """After a stop, it comes back on the same port."""
        if self.process is None and (self.project / ".co/trust.json").exists():
            init_project(str(self.project))  # with callers and no host.yaml it would not start
        if self.command:
            command = self.command
        elif self.script:
            command = [sys.executable, "-c", f"PORT = {self.port}\n{self.script}"]
        else:
            command = [CO, "host", "--port", str(self.port), "--bind", "127.0.0.1", *self.args]
        with open(self.log_path, "w") as log:
            self.process = subprocess.Popen(
                self.wrapper + command, cwd=self.project, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_for(lambda: "Try it:" in self.log or self.process.poll() is not None, "the host to start", 60)
        assert self.process.poll() is None, self.log
        self.url = json.loads((self.home / ".co" / "hosts" / f"{self.address}.json").read_text())["url"]
        self.port = int(self.url.rpartition(":")[2])
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(20)
            finally:
                self.process.kill()
            self._keep_port()

    def _keep_port(self):
        """Hold the port without listening, or another test's socket could take it before a restart."""
        if self.port and self._placeholder is None:
            self._placeholder = socket.socket()
            self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with suppress(OSError):
                self._placeholder.bind(("127.0.0.1", self.port))

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        for remote in self._remotes:
            remote.close()
        self.stop()
        if self._placeholder:
            self._placeholder.close()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self.log_path.read_text()

    def write_yaml(self, text):
        draft = self.project / ".co" / "host.yaml.new"
        draft.write_text(text)
        draft.replace(draft.with_suffix(""))

    def connect(self, **options):
        """As the owner, unless `keys=` says otherwise."""
        route = {} if "relay_url" in options else {"url": self.url}
        self._remotes.append(connect(self.address, **{"keys": self.keys, **route, **options}))
        return self._remotes[-1]

    def co(self, *args, **options):
        """`co ARGS` as the owner, in the project."""
        return co(*args, **{"cwd": self.project, "home": self.home, **options})

    def call(self, *words, options=(), **run):
        """`co call OPTIONS ADDRESS WORDS` as the owner."""
        return self.co("call", *options, self.address, *words, **run)

    def audit(self):
        return [json.loads(line) for line in self.co("log", "--json").out.splitlines()]

    def commands(self):
        """Pids of what it has started, less its own spawners."""
        pids = []
        for pid in descendants(self.process.pid):
            with suppress(OSError):
                if b"import main; main(" not in Path(f"/proc/{pid}/cmdline").read_bytes():
                    pids.append(pid)
        return pids

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))
