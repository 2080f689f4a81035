"""The proxy on random requests and replies. Its sockets are pairs, so nothing here reaches a network."""

import base64
import gzip
import os
import random
import socket
from types import SimpleNamespace
from urllib.parse import quote

import h11
import pytest

from connectonion.access.credentials import placeholder
from connectonion.access.network import is_listed
from connectonion.config.settings import Credential
from connectonion.proxy import destinations, server
from connectonion.proxy.destinations import Route, Rules
from connectonion.proxy.swapping import Values, decompressed
from connectonion.proxy.wire import Target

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
HEADERS = ["Proxy-Authorization: x", "Connection: keep-alive", "Proxy-Connection: keep-alive", "Accept: */*"]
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
    head = "\r\n".join(
        [first, rng.choice(["Host: c.test", "hOsT:a.test"]), *rng.choices(HEADERS, k=rng.randrange(4)), "", ""]
    )
    return head.encode(), (host, port, is_permitted)


class Pair(socket.socket):
    def setsockopt(self, *_):
        pass  # it has none of TCP's options


@pytest.fixture
def through_proxy(monkeypatch):
    """Gives the proxy's answer to some bytes, the targets that it refused, and what it sent to each of the others."""

    def send(data):
        refused, servers = [], []

        def connect(target, rules, _, *, is_tunnel):
            if not rules.permits(target):
                raise destinations.UnlistedError("unlisted")
            near, far = socket.socketpair()
            far.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            far.shutdown(socket.SHUT_WR)
            servers.append((target, is_tunnel, far))
            return Route(near)

        monkeypatch.setattr(server, "connect", connect)
        host = SimpleNamespace(log_use=lambda *_: None, socket_inside=None)
        host.log_refusal = lambda target, reason, **_: refused.append(target) or reason
        proxy = server.Proxy(host)
        proxy.rules = Rules(tuple(LISTED))
        client, near = socket.socketpair()
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        proxy.serve(Pair(fileno=near.detach()))
        return all_of(client), refused, [(target, is_tunnel, all_of(far)) for target, is_tunnel, far in servers]

    return send


def all_of(sock):
    with sock:
        try:
            return sock.recv(1 << 16)
        except ConnectionResetError:
            return b""


def check_sent(target, sent):
    """It is one request, or the start of one, that names its target and says nothing meant for the proxy."""
    reader = h11.Connection(h11.SERVER)
    reader.receive_data(sent)
    request = reader.next_event()
    headers = dict(request.headers)
    assert Target.parse(headers[b"host"].decode(), 80) == target and request.target.startswith(b"/")
    assert not {b"connection", b"proxy-connection", b"proxy-authorization"} & set(headers)
    assert type(reader.next_event()) is h11.EndOfMessage and not reader.trailing_data[0]


def test_a_request_goes_to_the_host_of_its_target_and_names_no_other(through_proxy):
    rng = random.Random(1)
    for _ in range(500 * SCALE):
        head, (host, port, is_permitted) = request(rng)
        answer, refused, reached = through_proxy(head)
        assert answer.startswith(b"HTTP/1.1 200" if is_permitted else b"HTTP/1.1 403"), head
        assert ([target for target, *_ in reached] if is_permitted else refused) == [(host, port)], head
        for target, is_tunnel, sent in reached:
            if not is_tunnel:
                check_sent(target, sent)


def test_damaged_requests_reach_only_listed_hosts(through_proxy):
    rng, statuses = random.Random(2), set()
    for _ in range(1500 * SCALE):
        data = bytearray(request(rng)[0] + request(rng)[0])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 4])] = rng.choice(NOISE)
        answer, refused, reached = through_proxy(bytes(data))
        statuses.add(answer[9:12])
        for host, port in refused + [target for target, *_ in reached]:
            assert host.isascii() and host.isprintable() and not set(host) & set(" /@?#*") and 0 < port < 65536, data
        for target, is_tunnel, sent in reached:
            assert is_listed(*target, LISTED), data
            if not is_tunnel:
                check_sent(target, sent)
    assert statuses == {b"200", b"400", b"403"}


def pieces_of(data, rng):
    cuts = sorted(rng.sample(range(len(data)), rng.randrange(min(len(data), 20))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_a_value_is_taken_out_of_a_reply_however_that_is_cut_up():
    rng, stand_in = random.Random(3), placeholder("T").encode()
    for _ in range(500 * SCALE):
        value = "".join(rng.choices("ghijkXYZ0189/+=", k=rng.randint(12, 80)))
        values, login = Values(), base64.b64encode(b"u" * rng.randrange(4) + b":" + stand_in)
        values.variables = {"REAL": value}
        [(_, sent)], scrubber = values.swap([(b"Authorization", b"Basic " + login)], [Credential("T", (), "REAL")])
        assert base64.b64decode(sent[6:]).endswith(f":{value}".encode())
        spellings = [(text.encode(), stand_in) for text in (value, quote(value, safe=""), value.replace("/", "\\/"))]
        spellings += [(sent[6:], login), *((text, text) for text in (b"\n", b"\r", b"." * 200, value[:6].encode()))]
        reply, expected = map(b" ".join, zip(*rng.choices(spellings, k=rng.randint(1, 8)), strict=True))
        assert b"".join(scrubber.clean_stream(pieces_of(reply, rng))) == expected
        packed = b"".join(map(gzip.compress, (reply[:9], reply[9:])))
        assert b"".join(scrubber.clean_stream(decompressed(pieces_of(packed, rng)))) == expected
        stored = base64.b64encode(rng.randbytes(rng.randrange(9)) + value.encode() + rng.randbytes(rng.randrange(9)))
        assert value[2:-2].encode() not in base64.b64decode(scrubber.clean(stored))


def test_what_waits_for_the_next_piece_does_not_depend_on_the_value():
    values = Values()
    values.variables = {"REAL": "secret-0123456789"}
    _, scrubber = values.swap([(b"authorization", placeholder("T").encode())], [Credential("T", (), "REAL")])
    right, wrong = (list(map(len, scrubber.clean_stream([b"." * 99 + guess]))) for guess in (b"secret", b"sxxxxx"))
    assert right == wrong
    assert next(scrubber.clean_stream([b"data: an event\n\n"])) == b"data: an event\n\n"
