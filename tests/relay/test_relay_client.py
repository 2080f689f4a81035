"""A host's RelayClient, at our relay and at a plain one."""

import json
import os
import signal
import threading
import time

import pytest

from connectonion.net.backoff import backoff
from connectonion.protocol.relay import Packet, cost
from connectonion.server import relay_client
from support.hosts import wait_for
from support.relays import free_port, new_keys
from support.standin_relays import PlainRelay

pytestmark = pytest.mark.xdist_group("relay client")


def joined(wires, relay, host, **options):
    client = wires.client(relay, host.address, options=options)
    assert client.frame()["type"] == "CONNECT"
    return client, host.sessions[-1]


def settled(read):
    """A value, once it has stopped growing."""
    while (value := read()) != (time.sleep(0.3) or read()):
        pass
    return value


def test_text_and_binary_pass_as_they_are(relay, echo_host, wires):
    host = echo_host(relay.url, endpoints=["http://127.0.0.1:1"])
    assert relay.lookup(host.address) == {"online": True, "endpoints": ["http://127.0.0.1:1"]}
    client, session = joined(wires, relay, host)
    assert (session.link.carries_binary, session.link.max_message_bytes) == (True, 32 << 20)
    for message in ("", "café", '{"type": "ERROR"}', b"", os.urandom(22 << 20), b"after"):
        client.send(message)
        assert client.receive() == message
    client.close()
    wait_for(lambda: session.is_closed)


@pytest.mark.parametrize(
    ("sent", "last_words"), [(["close"], "bye"), (["limit", "x" * 101], "over the 100"), (["crash"], None)]
)
def test_the_host_ends_one_session_and_keeps_the_others(relay, echo_host, wires, sent, last_words):
    host = echo_host(relay.url)
    other, _ = joined(wires, relay, host)
    client, session = joined(wires, relay, host)
    for message in sent:
        client.send(message)
    heard = client.until_closed()
    assert last_words in heard[0] if last_words else not heard
    wait_for(lambda: session.is_closed)
    other.send("still here")
    assert other.receive() == "still here"


def test_a_stalled_client_pauses_only_itself_and_loses_nothing(start_relay, echo_host, wires):
    relay = start_relay("--max-buffer", "4M", "--max-message", "1M")
    host = echo_host(relay.url)
    slow, session = joined(wires, relay, host, max_queue=1)
    quick, other = joined(wires, relay, host)
    slow.send("flood 400")
    wait_for(lambda: not session.link.writable.is_set())
    assert settled(lambda: session.flooded) < 200
    assert other.link.writable.is_set()
    quick.send("hello")
    assert quick.receive() == "hello"
    assert all(slow.receive() == number.to_bytes(4) * (64 << 10) for number in range(400))


def test_a_client_that_outruns_its_host_is_slowed_and_loses_nothing(start_relay, wires):
    relay = start_relay("--max-buffer", "4M", "--max-message", "1M")
    host = wires.own_host(relay)
    client = wires.client(relay, host.address)
    connection = Packet.decode(host.receive()).stream
    host.receive()
    sent = []

    def send_all():
        for number in range(400):
            client.send(number.to_bytes(4) * (64 << 10))
            sent.append(number)

    threading.Thread(target=send_all, daemon=True).start()
    assert settled(lambda: len(sent)) < 200
    for number in range(400):
        message = Packet.decode(host.receive()).message
        assert message == number.to_bytes(4) * (64 << 10)
        host.send(Packet.credit(connection, cost(message)).encode())


def test_it_says_once_that_it_lost_the_relay_and_comes_back(start_relay, echo_host, wires):
    relay = start_relay()
    host = echo_host(relay.url)
    _, session = joined(wires, relay, host)
    relay.kill()
    wait_for(lambda: session.is_closed and not host.relay_client.connected)
    time.sleep(0.6)  # for some attempts to fail
    relay.start()
    wait_for(lambda: host.relay_client.connected)
    joined(wires, relay, host)
    assert [line.split(" the relay")[0] for line in host.said] == ["connected to", "lost", "connected to"]


def test_a_relay_that_stops_answering_is_given_up(start_relay, echo_host, monkeypatch):
    for name, seconds in (("QUIET_SECONDS", 0.05), ("PING_SECONDS", 0.05), ("DEAD_SECONDS", 1)):
        monkeypatch.setattr(relay_client, name, seconds)
    relay = start_relay()
    host = echo_host(relay.url)
    relay.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: any("stopped answering" in line for line in host.said))
    relay.process.send_signal(signal.SIGCONT)
    wait_for(lambda: host.relay_client.connected)


def test_a_refusal_and_an_absent_relay_are_explained(start_relay, echo_host):
    refused = echo_host(start_relay("--allow", new_keys()["address"]).url, wait=False)
    alone = echo_host(f"ws://127.0.0.1:{free_port()}", wait=False)
    assert f"--allow {refused.address}" in wait_for(lambda: refused.said)[0]
    assert "Connection refused" in wait_for(lambda: alone.said)[0]
    assert not refused.relay_client.connected


def test_the_backoff_is_jittered_short_at_first_and_bounded():
    delays = [backoff(10, 0.25, 30) for _ in range(100)]
    assert len(set(delays)) > 90
    assert max(delays) <= 2
    assert 0.1 < backoff(0, 0.25, 30) <= 0.25
    assert 15 <= backoff(86400, 0.25, 30) <= 30


def test_stopping_sends_what_is_queued(relay, echo_host, wires):
    host = echo_host(relay.url)
    client, session = joined(wires, relay, host, max_queue=None)
    host.loop.call_soon_threadsafe(lambda: [session.link.send(bytes(1 << 20)) for _ in range(6)])
    host.stop()
    assert client.until_closed() == [bytes(1 << 20)] * 6
    assert session.is_closed
    relay.wait_until_listed(host.address, online=False)


@pytest.mark.parametrize("conn_id", [True, False])
def test_a_plain_relay_gets_only_upstreams_frames(echo_host, wires, conn_id, monkeypatch):
    monkeypatch.setattr(relay_client, "QUIET_SECONDS", 0.05)
    with PlainRelay(conn_id=conn_id) as relay:
        host = echo_host(relay.url)
        wait_for(lambda: relay.host)
        for rubbish in ("{", b"\0" * 9, '{"type": "PING"}', '{"type": "close", "session_id": "unknown"}'):
            relay.host.send(rubbish)
        (leaving, left), (staying, stayed) = joined(wires, relay, host), joined(wires, relay, host)
        assert not left.link.carries_binary
        assert left.link.max_message_bytes < 1 << 20
        leaving.close()
        wait_for(lambda: left.is_closed)
        staying.send({"type": "SEALED", "c": "mine"})
        assert staying.frame()["c"] == "mine"
        host.loop.call_soon_threadsafe(stayed.link.close)
        assert staying.frame()["message"] == "the host closed the connection"
        staying.send({"type": "SEALED"})
        assert staying.frame()["type"] == "ERROR"
        assert len(host.sessions) == 2
        assert {json.loads(text)["type"] for text in relay.from_host} == {"ANNOUNCE", "CONNECT", "SEALED", "ERROR"}
