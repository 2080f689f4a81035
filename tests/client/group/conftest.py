"""One set of real hosts for the whole folder. Each test saves the groups that it wants in its own HOME."""

import os
import socket
from contextlib import ExitStack

import pytest

from connectonion import address
from connectonion.state import remotes
from support.hosts import Host
from support.relays import free_port

SCRIPT = """
import base64
from connectonion import Agent, host

def add(a: int, b: int) -> int:
    return a + b

def picture(count: int = 1) -> str:
    name = open("name").read().strip()
    images = (base64.b64encode(f"{name} {n}".encode()).decode() for n in range(count))
    return " ".join(f"data:image/png;base64,{image}" for image in images)

host(Agent("box", tools=[add, picture]), port=PORT, bind="127.0.0.1", trust="open")
"""
PERMISSIVE = 'permissions:\n  "Bash(sh *)": true\n  add: true\n  picture: true\n'


@pytest.fixture(scope="package")
def hosts(tmp_path_factory):
    """`a`, `b` and `slow` run `sh`; `refusing` does not. Each project has the files `name` and `delay`."""
    with ExitStack() as stack:
        started = {}
        for name in ("a", "b", "slow", "refusing"):
            project = tmp_path_factory.mktemp(name)
            (project / "name").write_text(f"{name}\n")
            (project / "delay").write_text("600" if name == "slow" else "0")
            yaml = "permissions: {}\n" if name == "refusing" else PERMISSIVE
            started[name] = stack.enter_context(
                Host(project, tmp_path_factory.mktemp("home"), yaml=yaml, script=SCRIPT)
            )
        yield started


@pytest.fixture
def group(hosts):
    """`group("a", "dead")` saves them as @web. `dead` refuses connections, and `mute` takes them and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as mute:
        ports = {"dead": free_port(), "mute": mute.getsockname()[1]}

        def save(*names):
            for name in names:
                if name in hosts:
                    who, url = hosts[name].address, hosts[name].url
                else:
                    who, url = address.from_seed(os.urandom(32))["address"], f"ws://127.0.0.1:{ports[name]}"
                remotes.save(remotes.SavedRemote(name, who, (url,), None, ("web",)))
            return "@web"

        yield save
