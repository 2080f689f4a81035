"""Machines, as network namespaces that a test makes and wires together."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support.hosts import CO, wait_for

IP = shutil.which("ip") or "/usr/sbin/ip"
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


class Machine:
    """A home folder, and a way to run programs in its network."""

    def __init__(self, stack, home, enter=()):
        self._stack, self.home, self._enter = stack, home, list(enter)
        home.mkdir(exist_ok=True)

    def start(self, *command, **options):
        command = [*self._enter, *map(str, command)]
        environment = {**os.environ, "HOME": str(self.home)}
        process = self._stack.enter_context(subprocess.Popen(command, env=environment, text=True, **options))
        self._stack.callback(process.terminate)
        return process

    def run(self, *command, cwd=None):
        process = self.start(*command, cwd=cwd or self.home, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, err = process.communicate(timeout=60)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def serve(self, *arguments, until, cwd=None):
        """Run `co ARGUMENTS` until its log matches."""
        log = self.home / "log"
        with log.open("w") as file:
            self.start(CO, *arguments, cwd=cwd, stderr=file)
        return wait_for(lambda: re.search(until, log.read_text()), until)

    def inner(self, home, unshare):
        """A machine in a new network namespace, which a sleeping process holds open."""
        pid = self.start(*unshare, "sleep", "600").pid
        wait_for(lambda: Path(f"/proc/{pid}/comm").read_text() == "sleep\n", "the namespace")
        inner = Machine(self._stack, home, ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"])
        inner.pid = pid
        return inner


def namespaces_permitted():
    probe = [*OWN_NETWORK, IP, "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True, check=False).returncode == 0


def wire_up(relay, machine, name, network):
    for side, command in (
        (relay, f"link add name {name} type veth peer name eth0 netns {machine.pid}"),
        (relay, f"address add {network}.1/24 dev {name}"),
        (relay, f"link set {name} up"),
        (machine, f"address add {network}.2/24 dev eth0"),
        (machine, "link set eth0 up"),
        (machine, "link set lo up"),
    ):
        side.run(IP, *command.split()).check_returncode()
