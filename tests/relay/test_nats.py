"""Several relay processes on one real NATS server."""

import asyncio
import json
import os
import signal
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import nats
import pytest
import uvloop

from connectonion.core.errors import ProtocolError
from connectonion.relay.admission import AllowList
from connectonion.relay.limits import RelayLimits
from connectonion.relay.nats import Cluster, _NatsNode
from connectonion.relay.node_link import NodeLink
from connectonion.relay.state import RelayState
from support.hosts import wait_for
from support.relays import NatsProcess, RelayProcess, new_keys, plain_announce

pytestmark = pytest.mark.xdist_group("nats")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = tmp_path_factory.mktemp("nats") / "nats.conf"
    settings.write_text("max_payload: 65536\nmax_pending: 8388608\n")  # far below the defaults, which then hold too
    with ExitStack() as stack:
        server = stack.enter_context(NatsProcess("--config", settings))
        a, b = (stack.enter_context(RelayProcess("--nats", server.url)) for _ in range(2))
        yield SimpleNamespace(nats=server, a=a, b=b)


def across(cluster, wires, host, **options):
    cluster.b.wait_until_listed(host.address)
    client = wires.client(cluster.b, host.address, options=options)
    assert client.frame()["type"] == "CONNECT"
    return client


def test_a_host_at_one_node_is_found_and_reached_at_another(cluster, echo_host, wires):
    host = echo_host(cluster.a.url, endpoints=["http://127.0.0.1:1"])
    client = across(cluster, wires, host)
    assert cluster.b.lookup(host.address)["endpoints"] == ["http://127.0.0.1:1"]
    for message in ("café", b"", os.urandom(17 << 20)):
        client.send(message)
        assert client.receive() == message
    client.close()
    wait_for(lambda: host.sessions[0].is_closed)
    client = across(cluster, wires, host)
    host.stop()
    assert client.until_closed() == []
    cluster.b.wait_until_listed(host.address, online=False)
    assert "Agent not connected" in wires.client(cluster.b, host.address).refusal()


def test_upstreams_hosts_are_reached_too(cluster, wires):
    host = wires.plain_host(cluster.a)
    cluster.b.wait_until_listed(host.address)
    client = wires.client(cluster.b, host.address)
    host.send({"type": "CONNECTED", "conn_id": host.frame()["conn_id"]})
    assert client.frame()["type"] == "CONNECTED"
    host.close()
    assert client.frame().items() >= {"message": f"Agent not connected: {host.address}", "code": "HOST_OFFLINE"}.items()


def test_200_mb_pass_whole_beside_a_stalled_client(cluster, echo_host, wires):
    host = echo_host(cluster.a.url)
    across(cluster, wires, host, max_queue=1).send("flood 800")
    client = across(cluster, wires, host)
    client.send("flood 800")
    assert all(client.receive() == number.to_bytes(4) * (64 << 10) for number in range(800))
    assert host.sessions[0].flooded < 200


def test_a_frozen_node_is_not_flooded_and_goes_on_afterwards(cluster, echo_host, wires):
    host = echo_host(cluster.a.url)
    clients = [across(cluster, wires, host) for _ in range(16)]
    cluster.b.process.send_signal(signal.SIGSTOP)
    try:
        for session in host.sessions:
            host.loop.call_soon_threadsafe(session.receive, "flood 10")
        time.sleep(1)
    finally:
        cluster.b.process.send_signal(signal.SIGCONT)
    for client in clients:
        assert all(client.receive() == number.to_bytes(4) * (64 << 10) for number in range(10))
    assert "Slow Consumer" not in cluster.nats.log


def test_missed_heartbeats_end_a_frozen_nodes_sessions(cluster, relay_in_process, echo_host, wires, monkeypatch):
    monkeypatch.setattr("connectonion.relay.nats.DEAD_SECONDS", 1.9)
    host = echo_host(relay_in_process(nats_urls=[cluster.nats.url]).url)
    client = across(cluster, wires, host)
    cluster.b.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: host.sessions[0].is_closed)
    finally:
        cluster.b.process.send_signal(signal.SIGCONT)
    assert "Agent not connected" in client.refusal()


def test_a_new_link_evicts_the_old_one_at_another_node(cluster, wires):
    keys = new_keys()
    old = wires.own_host(cluster.a, keys)
    cluster.b.wait_until_listed(old.address)
    new = wires.own_host(cluster.b, keys)
    assert "another connection announced" in old.refusal()
    wires.client(cluster.a, new.address)
    assert new.address.encode() in new.receive()


def test_an_announce_cannot_be_replayed_at_another_node(cluster, start_relay, wires):
    keys = new_keys()
    frame = plain_announce(keys, "")  # as if both nodes had one --public-url
    host = wires.announce(cluster.a, frame)
    assert host.frame()["type"] == "ANNOUNCE_OK"
    cluster.b.wait_until_listed(keys["address"])
    assert "already used" in wires.announce(cluster.b, frame).refusal()
    newcomer = start_relay("--nats", cluster.nats.url)
    assert wires.announce(newcomer, frame).refusal()
    wires.client(newcomer, keys["address"], marker="mine")
    assert host.frame()["marker"] == "mine"
    newcomer.process.terminate()
    assert newcomer.process.wait(30) == 0
    assert host.frame()["type"] == "close"


def test_a_chunk_out_of_sequence_ends_the_session(cluster, echo_host, wires):
    host = echo_host(cluster.a.url)
    client = across(cluster, wires, host)

    async def repeat_a_chunk():
        async with await nats.connect(cluster.nats.url) as bus:
            chunk = await (await bus.subscribe("co.node.>")).next_msg(10)
            await bus.publish(chunk.subject, chunk.data, chunk.reply)

    def gaps():
        return cluster.a.drops("nats_gap") + cluster.b.drops("nats_gap")

    while not host.sessions[0].is_closed:  # earlier tests may have left other links
        asyncio.run(repeat_a_chunk())
        time.sleep(0.1)
    assert "Agent not connected" in client.refusal()
    assert gaps() >= 1
    across(cluster, wires, host)


def test_nothing_behind_a_lost_chunk_is_delivered():
    async def run():
        state, chunks = RelayState(RelayLimits(), AllowList([], None, print), []), []
        sender, receiver = NodeLink(chunks.append, 1024, state), NodeLink(lambda chunk: None, 1024, state)
        sender.streams.open(new_keys()["address"]).send(bytes(3000))
        await asyncio.sleep(0)
        assert max(map(len, chunks)) == 1024
        sender.beat()
        for chunk in chunks[:-2]:
            receiver.receive(chunk)
        with pytest.raises(ProtocolError, match="missing"):
            receiver.receive(chunks[-1])  # the heartbeat shows that the tail was lost

    asyncio.run(run())


def test_without_nats_a_node_serves_its_own_and_then_rejoins(cluster, echo_host, wires):
    host = echo_host(cluster.a.url)
    far = across(cluster, wires, host)
    near = wires.client(cluster.a, host.address)
    near.frame()
    cluster.nats.kill()
    assert "Agent not connected" in far.refusal()
    wait_for(lambda: json.loads(cluster.a.get("/health")[1])["status"] == "degraded")
    near.send("still here")
    assert near.receive() == "still here"
    cluster.nats.start()
    across(cluster, wires, host)
    assert cluster.a.log.count("lost NATS") == 1
    assert cluster.a.metric("co_relay_nats_connected") == 1


def test_a_nats_user_without_the_permissions_is_told(tmp_path, start_relay):
    user = '{user: relay, password: dummy, permissions: {subscribe: "other.>"}}'
    (tmp_path / "nats.conf").write_text(f"authorization {{users: [{user}]}}")
    with NatsProcess("-c", tmp_path / "nats.conf") as bus:
        relay = start_relay("--nats", bus.url.replace("//", "//relay:dummy@"))
        wait_for(lambda: "subscribe to co.>" in relay.log, "the advice")


def test_losing_nats_with_data_unsent_is_a_clean_close(cluster):
    async def run():
        node = _NatsNode(RelayState(RelayLimits(), AllowList([], None, print), []), print)
        await node.connect([cluster.nats.url])
        client = node._client
        client._flusher_task.cancel()  # so that what is published stays unsent
        await client._send_command(b"PING\r\n")
        client._transport._io_writer.transport.abort()
        await asyncio.wait_for(node.serve(), 10)
        assert node._closed.is_set() and client.stats["reconnects"] == 0
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    uvloop.run(run())


def test_a_server_that_hangs_is_passed_over_at_start_and_when_rejoining(monkeypatch):
    monkeypatch.setattr("nats.aio.client.shuffle", lambda servers: None)  # so that the one that hangs comes first
    with socket.create_server(("127.0.0.1", 0)) as silent, NatsProcess() as bus:
        urls, said = [f"nats://127.0.0.1:{silent.getsockname()[1]}", bus.url], asyncio.Queue()

        async def run():
            state = RelayState(RelayLimits(), AllowList([], None, print), [])
            cluster = Cluster(urls, state, said.put_nowait)
            await cluster.start()
            assert state.directory
            running = asyncio.create_task(cluster.run())
            bus.kill()
            bus.start()
            assert "lost NATS" in await said.get()
            assert await said.get() == "connected to NATS again"
            running.cancel()

        uvloop.run(asyncio.wait_for(run(), 30))
