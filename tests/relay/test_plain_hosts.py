"""The forwarding rules that upstream's hosts and clients rely on."""

import json

import pytest

from support.hosts import wait_for
from support.relays import new_keys, plain_announce

pytestmark = pytest.mark.xdist_group("plain hosts")


def test_an_absent_host_is_reported_under_both_names(relay, wires):
    nobody = new_keys()["address"]
    text = f"Agent not connected: {nobody}"
    assert [*map(json.loads, wires.client(relay, nobody).until_closed())] == [
        {"type": "ERROR", "message": text, "error": text, "code": "HOST_OFFLINE"}
    ]


@pytest.mark.parametrize("first", ["[", "{}", '{"type": "CONNECT"}', '{"type": "SEAL", "to": 5}', b"\xff"])
def test_a_first_frame_must_name_a_host(relay, wires, first):
    refusal = wires.open(f"{relay.url}/ws/input", first).refusal()
    assert refusal.startswith(("Invalid JSON", "the first frame must name"))


def test_frames_are_stamped_and_otherwise_unchanged(relay, wires):
    host = wires.plain_host(relay)
    client = wires.client(relay, host.address, session_id="talk", conn_id="chosen")
    first = host.frame()
    stamp = {"session_id": "talk", "conn_id": first["conn_id"]}
    assert first["conn_id"] != "chosen"
    for kind in ("close", "ERROR", "ANNOUNCE_OK"):
        client.send({"type": kind})
    sealed = {"type": "SEALED", "n": 1, "c": "café \ud800", "big": 10**30}
    client.send(sealed | {"session_id": "other", "conn_id": "other"})
    assert host.frame() == sealed | stamp
    host.send(reply := json.dumps({"type": "SEALED", **stamp}, indent=1))
    assert client.receive() == reply
    client.close()
    assert host.frame() == {"type": "close", **stamp}


def test_clients_that_share_a_session_id_get_only_their_own_frames(relay, wires):
    host, other = wires.plain_host(relay), wires.plain_host(relay)
    clients, ids = [], []
    for _ in range(2):
        clients.append(wires.client(relay, host.address, session_id="same"))
        ids.append(host.frame()["conn_id"])
    other.send({"type": "FROM_ANOTHER_HOST", "conn_id": ids[0], "session_id": "same"})
    host.send({"type": "FOR_EITHER", "session_id": "same"})
    for conn_id in ids:
        host.send({"type": "OWN", "conn_id": conn_id})
    assert [client.frame() for client in clients] == [{"type": "OWN", "conn_id": conn_id} for conn_id in ids]


def test_a_host_that_tells_clients_apart_only_by_their_own_session_id_is_refused(relay, wires):
    frame = plain_announce(new_keys(), relay.url, relay_features=[])
    assert "upstream 1.9 or later" in wires.announce(relay, frame).refusal()


@pytest.mark.parametrize(
    ("message", "refusal"),
    [(b"\0binary", "only JSON"), ("{", "Invalid JSON")],
    ids=["binary", "not JSON"],
)
def test_what_would_break_a_plain_hosts_link_never_reaches_it(relay, wires, message, refusal):
    host = wires.plain_host(relay)
    client = wires.client(relay, host.address)
    host.frame()
    client.send(message)
    assert refusal in client.refusal()
    assert host.frame()["type"] == "close"


def test_a_client_that_never_reads_is_cut_off_alone(start_relay, wires):
    relay = start_relay("--max-buffer", "4M", "--max-message", "1M")
    host = wires.plain_host(relay)
    wires.client(relay, host.address, options={"max_queue": 1})
    stalled = host.frame()["conn_id"]
    healthy = wires.client(relay, host.address)
    healthy_id = host.frame()["conn_id"]
    bulk = json.dumps({"type": "SEALED", "conn_id": stalled, "c": "x" * 1_000_000})
    wait_for(lambda: host.send(bulk) or relay.drops("slow_reader"))
    assert host.frame()["type"] == "close"
    host.send({"type": "SEALED", "conn_id": healthy_id})
    assert healthy.frame()["type"] == "SEALED"
    host.send({"type": "SEALED", "conn_id": healthy_id, "c": "x" * (1 << 20)})
    assert "limit: a message" in healthy.refusal()
    assert relay.lookup(host.address)["online"]
