"""Only the holder of a key can be reached at its address."""

import json
import socket
import time
from pathlib import Path

import pytest

from connectonion import address
from connectonion.core.errors import ProtocolError
from connectonion.protocol.relay import Announcement, announce, sign_announce
from support.relays import new_keys, plain_announce

pytestmark = pytest.mark.xdist_group("announce")

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "vectors.json").read_text())


def still_serves(wires, relay, host):
    wires.client(relay, host.address, marker="mine")
    return host.frame()["marker"] == "mine"


@pytest.mark.parametrize("version", ["1.3.0", "1.9.2"])
def test_upstreams_frames_verify_and_are_signed_alike(version, monkeypatch):
    frame = VECTORS["announce"][version]["frame"]
    monkeypatch.setattr(time, "time", lambda: frame["timestamp"])
    assert Announcement.verify(frame).endpoints == frame["endpoints"]
    assert sign_announce(address.from_seed(b"\x11" * 32), frame) == frame
    with pytest.raises(ProtocolError, match="invalid signature"):
        Announcement.verify(frame | {"endpoints": ["http://127.0.0.1:1"]})


def test_lookup_follows_the_link(relay, wires):
    keys = new_keys()
    assert relay.lookup(keys["address"]) == {"online": False, "endpoints": []}
    host = wires.plain_host(relay, keys, endpoints=["http://127.0.0.1:1", 7])
    assert relay.lookup(keys["address"].upper()) == {"online": True, "endpoints": ["http://127.0.0.1:1"]}
    host.send(plain_announce(keys, relay.url, endpoints=["http://127.0.0.1:2"]))
    assert host.frame() == {"type": "ANNOUNCE_OK"}
    assert relay.lookup(keys["address"])["endpoints"] == ["http://127.0.0.1:2"]
    host.close()
    relay.wait_until_listed(keys["address"], online=False)
    assert relay.get("/api/agents/nobody")[0] == 400


def test_anothers_address_cannot_be_announced(relay, wires):
    host = wires.plain_host(relay)
    forged = plain_announce(new_keys(), relay.url, address=host.address)
    assert wires.announce(relay, forged).refusal() == "invalid signature"
    assert still_serves(wires, relay, host)


def test_a_link_keeps_to_one_address(relay, wires):
    host = wires.plain_host(relay)
    host.send(plain_announce(new_keys(), relay.url))
    assert "one address" in host.refusal()


@pytest.mark.parametrize("skew", [-400, 400])
def test_a_stale_announce_names_the_clock(relay, wires, skew):
    frame = plain_announce(new_keys(), relay.url, timestamp=int(time.time()) + skew)
    assert "clock" in wires.announce(relay, frame).refusal()


def test_a_copy_is_refused_while_the_host_is_there_and_after_it_left(relay, wires):
    keys = new_keys()
    frame = plain_announce(keys, relay.url)
    host = wires.announce(relay, frame)
    host.address = keys["address"]
    assert host.frame()["type"] == "ANNOUNCE_OK"
    for spelling in (frame["signature"], "0x" + frame["signature"], frame["signature"].upper()):
        assert "already used" in wires.announce(relay, frame | {"signature": spelling}).refusal()
    assert still_serves(wires, relay, host)
    host.close()
    relay.wait_until_listed(host.address, online=False)
    assert "already used" in wires.announce(relay, frame).refusal()


@pytest.mark.parametrize("register", ["plain_host", "own_host"])
def test_an_older_announce_does_not_evict_a_newer_link(relay, wires, register):
    keys = new_keys()
    older = plain_announce(keys, relay.url, timestamp=int(time.time()) - 5)
    getattr(wires, register)(relay, keys)
    assert "a newer one" in wires.announce(relay, older).refusal()
    assert relay.lookup(keys["address"])["online"]


def test_the_newest_link_wins(relay, wires):
    keys = new_keys()
    old = wires.plain_host(relay, keys, timestamp=int(time.time()) - 5)
    client = wires.client(relay, old.address)
    old.frame()
    new = wires.plain_host(relay, keys)
    assert "another connection announced" in old.refusal()
    assert client.refusal() == f"Agent not connected: {old.address}"
    assert still_serves(wires, relay, new)


def test_an_announce_for_another_relay_is_refused_whatever_the_host_header(relay, wires):
    frame = plain_announce(new_keys(), "ws://127.0.0.1:1")
    sock = socket.create_connection(("127.0.0.1", relay.port))
    assert "--public-url" in wires.open("ws://127.0.0.1:1/ws/announce", frame, sock=sock).refusal()


def test_our_own_announces_are_useless_as_copies(relay, start_relay, wires):
    host = wires.own_host(relay)
    for target in (relay, start_relay()):
        for opening in host.sent:
            thief = wires.announce(target, opening)
            assert thief.frame()["type"] == "ANNOUNCE_CHALLENGE"
            thief.send(host.sent[1])
            assert "challenge" in thief.refusal()
    assert not target.lookup(host.address)["online"]
    assert target.drops("replayed_announce") == 2
    wires.client(relay, host.address)
    assert host.address.encode() in host.receive()


def test_a_public_url_admits_its_name_and_stops_a_passed_on_challenge(start_relay, wires):
    relay, keys = start_relay("--public-url", "wss://relay.test"), new_keys()
    assert wires.announce(relay, plain_announce(new_keys(), "wss://Relay.test/")).frame()["type"] == "ANNOUNCE_OK"
    middleman = wires.announce(relay, announce(keys, "wss://other.test", [], "host"))
    middleman.send(announce(keys, "wss://other.test", [], "host", middleman.frame()["challenge"]))
    assert "other.test" in middleman.refusal()


def test_only_listed_hosts_register_and_the_file_is_read_again(start_relay, wires, tmp_path):
    by_flag, by_file, later = new_keys(), new_keys(), new_keys()
    listed = tmp_path / "hosts.txt"
    listed.write_text(f"\ufeff# ours\r\n {by_file['address'].upper()}  # the lab\r\n")
    relay = start_relay("--allow", by_flag["address"], "--allow-file", listed)
    wires.plain_host(relay, by_flag)
    wires.own_host(relay, by_file)
    assert f"--allow {later['address']}" in wires.announce(relay, plain_announce(later, relay.url)).refusal()
    listed.write_text(later["address"])
    wires.plain_host(relay, later)
    listed.unlink()
    assert "only listed hosts" in wires.announce(relay, plain_announce(later, relay.url, summary="again")).refusal()
