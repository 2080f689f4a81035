"""What the sandbox's proxy makes of a request and a list. Nothing here opens a connection."""

import random
from contextlib import suppress

import pytest

from connectonion.access.network import is_listed, is_local
from connectonion.proxy.server import parse_request

LISTED = ("mirror.example.com", "*.example.org:443", "192.0.2.7:8080", "[2001:db8::1]:80", "*.7")


@pytest.mark.parametrize(
    ("target", "listed"),
    [
        ("CONNECT mirror.example.com:8443", True),
        ("GET http://MIRROR.example.com./a", True),
        ("CONNECT a.b.example.org:443", True),
        ("GET http://192.0.2.7:8080", True),
        ("GET http://[2001:db8::1]/", True),
        ("CONNECT example.org:443", False),
        ("CONNECT badexample.org:443", False),
        ("GET http://a.example.org/", False),
        ("GET http://192.0.2.7/", False),
        ("GET http://mirror.example.com@other.test/", False),
        ("GET http://mirror.example.com.other.test/", False),
        ("GET http://other.test#@mirror.example.com/", False),
    ],
)
def test_the_list(target, listed):
    host, port, _ = parse_request(f"{target} HTTP/1.1\r\n\r\n".encode())
    assert is_listed(host, port, LISTED) == listed


def test_a_plain_request_goes_on_with_the_host_that_was_checked():
    head = b"GET http://me:pw@a.test:81/p?q HTTP/1.1\r\nhost: b.test\r\nProxy-Authorization: x\r\nAccept: */*\r\n\r\n"
    assert (
        parse_request(head).head == b"GET /p?q HTTP/1.1\r\nHost: a.test:81\r\nConnection: close\r\nAccept: */*\r\n\r\n"
    )


@pytest.mark.parametrize(
    "line", ["GET / HTTP/1.1", "GET ftp://a/ HTTP/1.1", "CONNECT a:x HTTP/1.1", "", "GET http://a\n/ 1"]
)
def test_anything_else_is_an_error(line):
    with pytest.raises(ValueError):
        parse_request(f"{line}\r\n\r\n".encode())


def test_local_addresses():
    assert all(map(is_local, ["127.0.0.2", "::1", "0.0.0.0", "::", "169.254.0.9", "fe80::1%lo", "::ffff:127.0.0.1"]))
    assert not any(map(is_local, ["192.0.2.7", "10.0.0.5", "2001:db8::1"]))


@pytest.mark.fuzz
def test_any_bytes_give_a_request_or_a_value_error():
    rng = random.Random(14)
    pieces = [b"http://", b"a", b".", b":", b"80", b"@", b"[", b"]", b"/", b"\xff", b"\0", b"\n", b"?", b"::1", b" "]
    for _ in range(3000):
        target = b"".join(rng.choices(pieces, k=rng.randrange(7)))
        with suppress(ValueError):
            host, port, _ = parse_request(rng.choice([b"CONNECT ", b"GET http://"]) + target + b" HTTP/1.1\r\n\r\n")
            assert host.isprintable() and 0 < port < 65536
