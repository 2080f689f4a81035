"""Random specs, SOCKS handshakes and entries of `forward:`."""

import os
import random
from ipaddress import ip_address

import pytest

from connectonion.access.network import authority, host_and_port, is_localhost
from connectonion.access.ports import Ports
from connectonion.client.forward_spec import Spec, parse_spec
from connectonion.config.parse import port_problem
from connectonion.core.errors import CallError, ProtocolError, UsageError
from connectonion.protocol import socks

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))
PIECES = [
    *("0", "80", "80", "5432", "5432", "65535", "65536", "08", "-1", "٣", "[", "]", "*", "%", "é", "/s", "", " "),
    *("localhost", "db.internal", "*.a", "127.0.0.1", "0.0.0.0", "[::1]", "[::]", "::1", "\n", "\0"),
]


def random_text(rng):
    return rng.choice([":", ":", ":", ""]).join(rng.choices(PIECES, k=rng.randint(1, 5)))


@pytest.mark.parametrize(
    ("option", "text", "spec"),
    [
        ("", "5173", Spec(5173, "localhost", 5173)),
        ("-L", "15432:db.internal:5432", Spec(15432, "db.internal", 5432)),
        ("-R", "[::1]:0:[fd00::5]:80", Spec(0, "fd00::5", 80, "::1", is_remote=True)),
        ("-R", "1080", Spec(1080, is_remote=True)),
        ("-D", "127.0.0.1:1080", Spec(1080, bind="127.0.0.1")),
    ],
)
def test_specs_mean_what_they_do_in_ssh(option, text, spec):
    assert parse_spec(option, text) == spec


def test_any_spec_is_refused_in_one_line_or_is_on_loopback_and_reads_back():
    rng, read = random.Random(1), 0
    for _ in range(10000 * SCALE):
        option, text = rng.choice(["", "-L", "-R", "-D"]), random_text(rng)
        try:
            spec = parse_spec(option, text)
        except UsageError as error:
            assert str(error).isprintable()
            continue
        read += 1
        assert is_localhost(spec.bind) and 0 <= spec.port < 65536, text
        again = authority(spec.bind, spec.port) + (f":{authority(spec.host, spec.host_port)}" if spec.host else "")
        assert parse_spec(option or "-L", again) == spec, text
    assert read > 200


def test_any_entry_is_refused_or_permits_its_own_port_alone():
    rng, read = random.Random(2), 0
    for entry in (random_text(rng) for _ in range(4000 * SCALE)):
        if port_problem(entry, "forward") is None:
            host, port = ("localhost", int(entry)) if entry.isdecimal() else host_and_port(entry)
            ports, read = Ports(forward=(entry,)), read + 1
            assert ports.to_reach(host.replace("*", "x"), port).entry == "forward", entry
            with pytest.raises(CallError):
                ports.to_reach(host.replace("*", "x"), port ^ 1)
    assert read > 100


def shake_hands(data):
    """The request, or None, and the bytes that were left unread."""
    handshake = socks.handshake()
    try:
        step = next(handshake)
        while isinstance(step, bytes) or step <= len(data):
            size = 0 if isinstance(step, bytes) else step
            given, data = data[:size], data[size:]
            step = handshake.send(given)
    except StopIteration as finished:
        return finished.value, data
    except ProtocolError:
        pass
    return None, data


def random_request(rng):
    port, name = rng.randrange(65536), "".join(rng.choices("ab.-", k=rng.choice([1, 9, 255])))
    ip, number = ip_address(b"\x0a" + rng.randbytes(rng.choice([3, 15]))), port.to_bytes(2)
    hello = b"\5\2\2\0\5\1\0"
    forms = [
        (5, name, hello + bytes([3, len(name)]) + name.encode() + number),
        (5, str(ip), hello + (b"\1" if ip.version == 4 else b"\4") + ip.packed + number),
        (4, name, b"\4\1" + number + b"\0\0\0\1user\0" + name.encode() + b"\0"),
        (4, str(ip_address(ip.packed[:4])), b"\4\1" + number + ip.packed[:4] + b"\0"),
    ]
    version, host, data = rng.choice(forms)
    return (version, host, port), data


def test_socks_reads_each_request_exactly_and_takes_no_part_of_one_for_the_whole():
    rng = random.Random(3)
    for _ in range(1000 * SCALE):
        (expected, data), payload = random_request(rng), rng.randbytes(rng.randrange(4))
        assert shake_hands(data + payload) == (expected, payload)
        assert shake_hands(data[: rng.randrange(len(data))])[0] is None
        damaged = bytearray(data + rng.randbytes(300))
        damaged[rng.randrange(min(12, len(data)))] = rng.choice([0, 1, 2, 3, 4, 5, 255])
        if request := shake_hands(bytes(damaged))[0]:
            command = damaged[1] if request.version == 4 else damaged[3 + damaged[1]]
            assert (request.version, command) == (damaged[0], 1) and len(request.host) <= 255
