"""Two machines that can reach only the relay, from an invite to a streamed call."""

import subprocess
import warnings
from contextlib import ExitStack

import pytest

from support.hosts import ALLOW_SH, CO
from support.machines import IP, OWN_NETWORK, Machine, namespaces_permitted, wire_up

HOST_SIDE, CLIENT_SIDE = "192.0.2", "198.51.100"  # the relay is .1 on each, and has no route between them to offer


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
