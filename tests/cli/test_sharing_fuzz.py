"""The sharing process's reader of requests: random words through a launcher, and random bytes on its socket."""

import os
import random
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from connectonion import address
from connectonion.state import remotes
from support.hosts import CO, co
from support.proxy import Proxy

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SHARED = {"CO_SHARE": "1"}
OPTIONS = ["-i", "--timeout=1m", "--timeout=soon", "--timeout", "--tool", "--no-such-option", "--", "--help", ""]
WORDS = ["a", "", " ", "a b", "'", "\n", "é", "\udcff", "--", "-i", "--json", "@web", "$HOME", "x" * 70_000]


@pytest.fixture
def proxy(box, private_home):
    """It stands before the host that is saved as `box`, and a sharing process has one connection through it."""
    address.save(box.keys, private_home / ".co")
    with Proxy(box.port) as proxy:
        remotes.save(remotes.SavedRemote("box", box.address, (proxy.url,)))
        assert co("call", "box", "echo", "hi", env=SHARED).out == "hi\n"
        yield proxy
        shutil.rmtree(private_home / ".co" / "share")


def test_any_words_give_the_same_with_sharing_as_without(proxy):
    rng, shared_calls = random.Random(1), 0
    for _ in range(12 * SCALE):
        options = rng.choices(OPTIONS, k=rng.choice([0, 0, 1]))
        words = ["call", *options, "box", "echo", *rng.choices(WORDS, k=rng.randrange(4))]
        alone, connections = co(*words), proxy.connections
        shared = co(*words, env=SHARED)
        assert (shared.returncode, shared.stdout, shared.err) == (alone.returncode, alone.stdout, alone.err), words
        shared_calls += shared.returncode == 0 and bool(shared.stdout) and proxy.connections == connections
    assert shared_calls >= 4


def test_no_request_harms_the_process(proxy, private_home, monkeypatch):
    rng, folder = random.Random(2), private_home / ".co" / "share"
    [path] = folder.glob("*.sock")
    pieces = [os.fsencode(word) for word in [str(Path(CO).parent), "box", "echo", *OPTIONS, *WORDS]]
    monkeypatch.chdir(folder)  # a socket's path must be short
    with open("lock", "r+b") as lock, open("lock", "rb") as read_only, open(os.devnull, "r+b") as null:
        for _ in range(200 * SCALE):
            request = rng.choice([rng.randbytes(rng.randrange(9)), b"\0".join(rng.choices(pieces, k=3))])
            files = rng.choices([lock, lock, read_only, null], k=rng.randrange(3))
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
                control.settimeout(30)
                control.connect(path.name)
                socket.send_fds(control, [request[:100_000]], [file.fileno() for file in files])
                with suppress(ConnectionResetError):
                    assert control.recv(1) == b"", request[:200]
    assert co("call", "box", "echo", "hi", env=SHARED).out == "hi\n"
    assert proxy.connections == 1
