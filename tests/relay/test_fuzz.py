"""Whatever a host, a client or a relay sends, the other side survives it and goes on serving."""

import json
import os
import random
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from connectonion.protocol.relay import CONN_ID, PACKETS, Packet
from connectonion.server import relay_client
from support.hosts import wait_for
from support.relays import Wires, new_keys, plain_announce
from support.standin_relays import PlainRelay

pytestmark = pytest.mark.fuzz
SCALE = int(os.environ.get("FUZZ_SCALE", 1))

TYPES = ["ANNOUNCE", "ANNOUNCE_OK", "ANNOUNCE_CHALLENGE", "SEAL", "CONNECT", "SEALED", "close", "PING", "ERROR"]
FIELDS = ["address", "timestamp", "signature", "relay", "endpoints", "relay_features", "challenge", "to"]
FIELDS += ["session_id", "conn_id", "max_message_bytes", "error"]
VALUES = [None, True, 0, -1, 0.5, 10**400, float("nan"), float("inf"), "", "a", "\ud800", "\0", "x" * 5000, {}, [[]]]
VALUES += [[PACKETS], [CONN_ID, {}], {"a": 1}, "0x" + "0" * 64, "ws://[", "ws://é" + "é" * 70]


def fields(rng):
    return {name: rng.choice(VALUES) for name in rng.sample(FIELDS, rng.randint(0, 3))}


def message(rng, types=TYPES):
    text = json.dumps({"type": rng.choice(types), **fields(rng)})
    depth = rng.randint(900, 1100)
    nested = f'{text[:-1]}, "deep": {"[" * depth}{"]" * depth}}}'
    packet = Packet(rng.randint(0, 5), rng.randint(0, 3), rng.randbytes(rng.randint(0, 12))).encode()
    rubbish = [text[: rng.randrange(len(text))], text.encode(), rng.randbytes(rng.randint(0, 12)), nested]
    return rng.choice([text, text, text, packet, packet, rng.choice(rubbish)])


def test_the_relay_survives(start_relay, wires):
    rng, relay = random.Random(1), start_relay()
    bystander = wires.plain_host(relay)
    for _ in range(60 * SCALE):
        with Wires() as round_:
            host = rng.choice([round_.own_host, round_.plain_host])(relay)
            sockets = [
                host,
                round_.client(relay, host.address, session_id=rng.choice(VALUES)),
                round_.client(relay, host.address, session_id="a"),
                round_.open(f"{relay.url}/ws/{rng.choice(['input', 'announce'])}"),
                round_.announce(relay, plain_announce(new_keys(), relay.url, **fields(rng))),
            ]
            for _ in range(25):
                with suppress(ConnectionClosed):
                    rng.choice(sockets).send(message(rng))
    wait_for(lambda: (relay.metric("co_relay_hosts"), relay.metric("co_relay_clients")) == (1, 0))
    wires.client(relay, bystander.address, marker="alive")
    assert bystander.frame()["marker"] == "alive"
    assert "Traceback" not in relay.log


def test_the_relay_client_survives(wires, echo_host, monkeypatch):
    monkeypatch.setattr(relay_client, "QUIET_SECONDS", 0.05)
    rng, failures = random.Random(2), []
    with PlainRelay() as relay:
        host = echo_host(relay.url)
        host.loop.set_exception_handler(lambda _, context: failures.append(context))
        link = wait_for(lambda: relay.host)
        client = wires.client(relay, host.address)
        client.frame()
        for _ in range(3000 * SCALE):
            sent = message(rng)
            if "deep" not in str(sent):  # the stand-in could not read its echo
                link.send(sent)
        client.send({"type": "SEALED", "c": "alive"})
        assert client.frame()["c"] == "alive"
    assert not failures
