"""The sandbox proxy's reader of requests, on random ones. Nothing here opens a connection."""

import os
import random

import pytest

from connectonion.access.network import is_listed
from connectonion.proxy.server import parse_request

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))

# Each host as a client writes it, as the proxy must read it, and whether LISTED has it.
LISTED = ["a.test", "*.b.test"]
HOSTS = [
    ("a.test", "a.test", True),
    ("A.Test.", "a.test", True),
    ("x.y.b.test", "x.y.b.test", True),
    ("b.test", "b.test", False),
    ("xb.test", "xb.test", False),
    ("x.a.test", "x.a.test", False),
    ("a.test.c.test", "a.test.c.test", False),
    ("[2001:db8::1]", "2001:db8::1", False),
]
HEADERS = ["Host: c.test", "hOsT:a.test", "Connection: keep-alive", "Proxy-Connection: keep-alive", "Accept: */*"]
NOISE = [*(bytes([byte]) for byte in b"@:/?#[]\\. \t\n\r\0\xff%0-"), b"\r\n", b"99999", b"http://"]


def request(rng):
    """Its bytes, and the host, port and verdict that they stand for. The other names in it are decoys."""
    (written, host, is_permitted), port = rng.choice(HOSTS), rng.choice([None, 1, 80, 443, 65535])
    authority = rng.choice(["", "", "a.test@", "a.test:80@"]) + written + (f":{port}" if port else "")
    if rng.random() < 0.4:
        first, port = f"CONNECT {authority} HTTP/1.1", port or 443
    else:
        path = rng.choice(["", "/", "/@a.test", "?@a.test", "#@a.test", "//a.test/", "/?to=http://a.test"])
        first, port = f"{rng.choice(['GET', 'POST'])} http://{authority}{path} HTTP/1.1", port or 80
    head = "\r\n".join([first, *rng.choices(HEADERS, k=rng.randrange(4)), "", ""])
    return head.encode(), (host, port, is_permitted)


def test_a_request_goes_to_the_host_of_its_target_and_names_no_other():
    rng = random.Random(1)
    for _ in range(2000 * SCALE):
        head, expected = request(rng)
        host, port, forwarded = parse_request(head)
        assert (host, port, is_listed(host, port, LISTED)) == expected, head
        if forwarded:
            lines = forwarded.decode().lower().split("\r\n")
            [named] = (line for line in lines if line.startswith("host:"))
            assert named.removeprefix("host: ").lstrip("[").startswith(host), head
            assert [line for line in lines if "connection:" in line] == ["connection: close"], head


def test_a_damaged_request_is_refused_or_has_a_plain_host_and_port():
    rng, outcomes = random.Random(2), set()
    for _ in range(3000 * SCALE):
        head = bytearray(request(rng)[0])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(head))
            head[at : at + rng.choice([0, 1, 4])] = rng.choice(NOISE)
        try:
            host, port, forwarded = parse_request(bytes(head))
        except ValueError:
            outcomes.add("refused")
            continue
        outcomes.add(is_listed(host, port, LISTED))
        assert host.isascii() and host.isprintable() and not set(host) & set(" /@?#") and 0 < port < 65536, head
        assert forwarded is None or forwarded.partition(b"\r\n")[0].decode().isprintable(), head
    assert outcomes == {"refused", True, False}
