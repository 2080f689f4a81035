"""Two machines that can reach only the relay, from an invite to a streamed call."""

import os
import re
import shutil
import subprocess
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.hosts import ALLOW_SH, CO, wait_for

IP = shutil.which("ip") or "/usr/sbin/ip"
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
HOST_SIDE, CLIENT_SIDE = "192.0.2", "198.51.100"  # the relay is .1 on each, and has no route between them to offer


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


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_from_an_invite_to_a_streamed_call(stack, tmp_path):
    isolated = namespaces_permitted()
    if isolated:
        relay = Machine(stack, tmp_path).inner(tmp_path / "relay", OWN_NETWORK)
        host, client = (relay.inner(tmp_path / name, ["unshare", "--net"]) for name in ("host", "client"))
        wire_up(relay, host, "to-host", HOST_SIDE)
        wire_up(relay, client, "to-client", CLIENT_SIDE)
        client.run(IP, "route", "add", f"{HOST_SIDE}.1/32", "dev", "eth0").check_returncode()
        relay_ip, host_options = f"{HOST_SIDE}.1", ["--port", "8000"]
    else:
        warnings.warn("network namespaces are not permitted here, so --relay-only stands in for them", stacklevel=1)
        relay, host, client = (Machine(stack, tmp_path / name) for name in ("relay", "host", "client"))
        relay_ip, host_options = "127.0.0.1", ["--port", "0", "--relay-only"]

    url = relay.serve("relay", "--bind", relay_ip, "--port", "0", until=r"listening on (\S+)\n")[1]
    project = host.home / "project"
    (project / ".co").mkdir(parents=True)
    (project / ".co" / "host.yaml").write_text(ALLOW_SH)
    host.serve("host", "--relay", url, *host_options, cwd=project, until="connected to the relay")

    token = host.run(CO, "trust", "invite", cwd=project).stdout.strip()
    joined = client.run(CO, "join", token, "--name", "box")
    assert joined.returncode == 0, joined.stderr

    command = "sh -c 'echo first; until test -e go; do sleep 0.05; done; echo second; exit 7'"
    call = client.start(CO, "call", "box", command, stdout=subprocess.PIPE)
    assert call.stdout.readline() == "first\n"  # while the command still waits
    (project / "go").touch()
    assert (call.stdout.read(), call.wait()) == ("second\n", 7)

    if isolated:
        direct = client.run(CO, "call", "--url", f"ws://{HOST_SIDE}.2:8000", "box", "uname")
        assert (direct.returncode, "unreachable" in direct.stderr) == (255, True)
