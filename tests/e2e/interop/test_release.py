"""The release's client, host and relay against today's, in each pairing."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from connectonion import address, connect
from support.hosts import Host
from support.relays import RelayProcess

pytestmark = [pytest.mark.xdist_group("release"), pytest.mark.timeout(300)]

ROOT = Path(__file__).parents[3]
PYTHONS = {"released": str(ROOT / ".peers/release-f3925cd/bin/python"), "current": sys.executable}
PAIRINGS = [
    pytest.param(pairing, id="{} client, {} host, {} relay".format(*pairing))
    for pairing in itertools.product(PYTHONS, PYTHONS, ["no", *PYTHONS])
    if {*PYTHONS} <= {*pairing}
]

YAML = 'permissions:\n  "Bash(sh *)": true\n  add: true\n'
SCRIPT = """
from types import SimpleNamespace as Object
from connectonion import Agent, host

def add(a: int, b: int) -> int:
    return a + b

def unlisted() -> str:
    return "approved"

def complete(messages, tools=None):
    if results := [message["content"] for message in messages if message["role"] == "tool"]:
        return Object(content=" ".join(results), tool_calls=[])
    calls = [Object(name="add", arguments=dict(a=1, b=2), id="1"), Object(name="unlisted", arguments=dict(), id="2")]
    return Object(content=None, tool_calls=calls)

agent = Agent("box", tools=[add, unlisted], llm=Object(complete=complete))
host(agent, port=PORT, bind="127.0.0.1", relay_url={relay!r}, relay_only=True)
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A relay of each version, a host of each version at each relay, and their owner's key in a home of its own."""
    assert os.path.exists(PYTHONS["released"]), "the release is not built; `make setup` does that"
    hosts_home, home = tmp_path_factory.mktemp("hosts-home"), tmp_path_factory.mktemp("home")
    address.save(address.load_or_create(hosts_home / ".co"), home / ".co")
    with ExitStack() as stack:
        relays = {v: stack.enter_context(type("Relay", (RelayProcess,), {"python": p})()) for v, p in PYTHONS.items()}
        ways = {}
        for version, relay in itertools.product(PYTHONS, relays):
            scope = "write: [uploads]\n" if version == "current" else ""
            host = Host(tmp_path_factory.mktemp("project"), hosts_home, yaml=YAML + scope)
            host.python, host.script = PYTHONS[version], SCRIPT.format(relay=relays[relay].url)
            relays[relay].wait_until_listed(stack.enter_context(host).address)
            ways[version, relay] = host.address, {"relay_url": relays[relay].url}
            ways[version, "no"] = host.address, {"url": host.url}
        yield SimpleNamespace(ways=ways, home=home)


def run(world, client, *words, **options):
    environment = {**os.environ, "HOME": str(world.home)}
    return subprocess.run([PYTHONS[client], *words], cwd=world.home, env=environment, capture_output=True, **options)


@pytest.fixture(scope="module", params=PAIRINGS)
def pairing(request):
    return request.param


@pytest.fixture(scope="module")
def seen(world, pairing):
    done = run(world, pairing[0], ROOT / "tests/peers/release_client.py", json.dumps(world.ways[pairing[1:]]))
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_calls(seen):
    assert seen["tool"]["text"] == "42"
    assert seen["at once"] == [str(n + 1) for n in range(20)]
    assert seen["failure"].items() >= {"text": "out\n", "error_kind": "failed", "exit_code": 3}.items()


def test_streams_and_stdin(seen):
    assert seen["streams"] == {"stdout": "out\n", "stderr": "err\n"}
    assert seen["bulk"] == hashlib.sha256(bytes(range(256)) * (20 << 10)).hexdigest()


def test_a_closed_stream_and_a_timeout_end_the_command(seen):
    assert seen["cancel"]["exit_code"] == 0
    assert seen["timeout"]["error_kind"] == "timeout"


def test_refusals(seen, pairing):
    assert seen["blocked"]["error_kind"] == "blocked"
    assert seen["blocked"]["error"].startswith("blocked: command not in the permission whitelist.")
    assert seen["stranger"]["error_kind"] in ("auth", "onboarding")
    assert seen["absent"]["error_kind"] == ("auth" if pairing[2] == "no" else "transport")


def test_a_turn_with_a_tool_and_an_approval(seen):
    assert seen["turn"] == "3 approved"


def test_the_command_line(world, pairing):
    host, route = world.ways[pairing[1:]]
    way = ["--url", route["url"]] if "url" in route else ["--relay", route["relay_url"]]
    words = ["-m", "connectonion", "call", "-i", *way, host, "sh -c 'cat; echo err >&2; exit 3'"]
    done = run(world, pairing[0], *words, input=b"\xff\n")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"\xff\n", b"err\n")


@pytest.mark.parametrize("way", [*itertools.product(PYTHONS, ["no", *PYTHONS])], ids="{0[0]} host, {0[1]} relay".format)
def test_a_copy_passes_any_relay_and_a_released_host_is_told_to_upgrade(world, way, tmp_path):
    host, route = world.ways[way]
    (tmp_path / "sent").write_bytes(data := os.urandom(3_000_000))
    with connect(host, keys=address.load_or_create(world.home / ".co"), **route) as remote:
        results = remote.put(tmp_path / "sent", "uploads"), remote.get("uploads", tmp_path / "back")
    if way[0] == "released":
        assert all("Upgrade connectonion-exec there" in result.error for result in results)
    else:
        assert (tmp_path / "back").read_bytes() == data


@pytest.mark.parametrize("verb", ["call --detach WAY uname", "call -t WAY uname", "job list WAY", "shell WAY"])
def test_a_released_host_is_told_to_upgrade_for_jobs_and_terminals(world, verb):
    host, route = world.ways["released", "no"]
    words = verb.replace("WAY", f"--url {route['url']} {host}").split()
    done = run(world, "current", "-m", "connectonion", *words, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"Upgrade connectonion-exec there" in done.stderr
