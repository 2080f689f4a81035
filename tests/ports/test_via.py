"""A host that is reached through another."""

import json
import os
import re
from contextlib import ExitStack

import pytest

from connectonion import address, connect
from connectonion.state import remotes
from support.hosts import CO, co, wait_for
from support.machines import OWN_NETWORK, Machine, namespaces_permitted, wire_up
from support.ports import exchange, open_sockets
from support.proxy import Proxy
from support.relays import free_port

OUTSIDE, INSIDE = "192.0.2", "198.51.100"  # the middle machine is .1 on each, and routes nothing between them
SOME = [address.from_seed(bytes([n]) * 32)["address"] for n in range(3)]


@pytest.mark.skipif(not os.environ.get("CI") and not namespaces_permitted(), reason="needs network namespaces")
def test_a_host_that_only_another_can_reach(tmp_path):
    with ExitStack() as stack:
        box = Machine(stack, tmp_path).inner(tmp_path / "box", OWN_NETWORK)
        inner, laptop = (box.inner(tmp_path / name, ["unshare", "--net"]) for name in ("inner", "laptop"))
        wire_up(box, laptop, "outside", OUTSIDE)
        wire_up(box, inner, "inside", INSIDE)

        def on(machine, *words):
            return machine.run(CO, *words, cwd=machine.home / "project")

        for machine, ip in ((box, f"{OUTSIDE}.1"), (inner, "0.0.0.0")):
            (machine.home / "project/.co").mkdir(parents=True)
            machine.serve("host", "--bind", ip, cwd=machine.home / "project", until="Try it")
        laptop.run(CO, "join", on(box, "trust", "invite").stdout.strip(), "--name", "box").check_returncode()
        join = CO, "join", on(inner, "trust", "invite").stdout.strip(), "--name", "inner", "--new-key"

        assert laptop.run(*join).returncode == 255
        refused = laptop.run(*join, "--via", "box")
        assert (refused.returncode, refused.stderr.count("\n")) == (126, 1), refused.stderr
        line = re.search(r"co (allow .*)", refused.stderr)[1]
        assert line == f"allow --forward {INSIDE}.2:8000"
        on(box, *line.split()).check_returncode()
        joined = laptop.run(*join, "--via", "box")
        assert joined.returncode == 0, joined.stderr
        assert laptop.run(CO, "call", "inner", "pwd").stdout == f"{inner.home / 'project'}\n"

        [own_key] = (row["key"] for row in json.loads(laptop.run(CO, "remote", "list", "--json").stdout) if row["via"])
        [call] = (row for row in map(json.loads, on(inner, "log", "--json").stdout.splitlines()) if "tool" in row)
        assert (call["caller"], call["source"]) == (own_key, f"{INSIDE}.1")
        far = json.loads(on(inner, "status", "--json").stdout)["address"]
        laptop.run(CO, "remote", "add", f"{INSIDE}.2", far, "--via", "box")  # no route, so its name is dialled
        assert (
            f"co trust add {address.load_or_create(laptop.home / '.co')['address']}"
            in laptop.run(CO, "doctor", f"{INSIDE}.2").stdout
        )
        on(box, *line.split(), "--remove").check_returncode()
        assert laptop.run(CO, "call", "inner", "pwd").returncode == 126


def test_the_middle_sees_only_ciphertext_and_its_link_closes_with_the_last_user(host, server, monkeypatch):
    monkeypatch.setenv("CO_KEY", address.to_text(host.keys))
    seen = bytearray()

    def record(data, to_host):
        seen.extend(data)
        return data

    with Proxy(host.port, tamper=record) as beyond:  # the host plays all three parts
        co("remote", "add", "box", host.address, "--url", host.url)
        co("remote", "add", "second", host.address, "--url", host.url, "--via", "box")
        co("remote", "add", "third", host.address, "--url", beyond.url, "--via", "second")
        before = open_sockets(host)
        with connect("third") as remote, remote.forward(server.port) as port:
            assert exchange(port, b"canary " * 300_000) == b"canary " * 300_000
            assert open_sockets(host) >= before + 5
        wait_for(lambda: open_sockets(host) <= before, "every link to close")
    assert len(seen) > 4_000_000 and b"canary" not in seen


def test_a_middle_host_that_is_down_is_named():
    url = f"ws://127.0.0.1:{free_port()}"
    remotes.save(remotes.SavedRemote("box", SOME[0], (url,)))
    remotes.save(remotes.SavedRemote("inner", SOME[1], (url,), via="box"))
    said = connect("inner").call("bash", command="pwd").error
    assert said.endswith(f"via box: cannot reach box: {url}: Connection refused. Is its host running?")
    assert "the host in between" in co("doctor", "inner").out


def test_a_way_that_cannot_work_is_not_saved(private_home):
    assert "'box', which is no name" in co("remote", "add", "inner", SOME[1], "--via", "box").err
    co("remote", "add", "box", SOME[0])
    assert co("remote", "add", "inner", SOME[1], "--via", "box").returncode == 0
    assert "in a circle: box, inner" in co("remote", "add", "box", SOME[0], "--via", "inner").err
    assert "these are reached via box" in co("remote", "remove", "box").err
    stored = private_home / ".co/remotes.json"
    kept = stored.read_text()
    stored.write_text(kept.replace('"via": "box"', '"via": "inner"'))
    assert "in a circle" in co("call", "inner", "pwd").err
    stored.write_text(kept)
    co("remote", "add", "inner", SOME[1], "--via", "")
    assert co("remote", "remove", "box").returncode == 0
