"""Our client and our host, with a relay between them."""

import asyncio
import hashlib
import os
import socket
import sys
import time

import pytest

from connectonion import address, connect
from connectonion.client.discovery import STEP_SECONDS
from support.hosts import co, is_alive, wait_for
from support.relayed_hosts import RelayedHost
from support.relays import new_keys
from support.standin_relays import PlainRelay, Tap

pytestmark = pytest.mark.xdist_group("relayed calls")


@pytest.fixture(scope="module")
def behind_ours(relay, tmp_path_factory):
    with RelayedHost(tmp_path_factory.mktemp("host"), relay.url) as host:
        relay.wait_until_listed(host.address)
        yield host, relay.url


@pytest.fixture(scope="module")
def behind_plain(tmp_path_factory):
    with PlainRelay() as relay, RelayedHost(tmp_path_factory.mktemp("host"), relay.url) as host:
        wait_for(lambda: relay.host, "the host to announce")
        yield host, relay.url


@pytest.fixture(params=["behind_ours", "behind_plain"])
def relayed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def remote(relayed):
    host, url = relayed
    with host.connect(relay_url=url) as remote:
        yield remote


def test_calls_are_pipelined_and_a_slow_one_delays_no_other(remote):
    async def run():
        slow = asyncio.create_task(remote.call_async("bash", command="sh -c 'sleep 100'", timeout=200))
        sums = await asyncio.gather(*(remote.call_async("add", a=n, b=1) for n in range(200)))
        assert [result.text for result in sums] == [str(n + 1) for n in range(200)]
        assert not slow.done()
        slow.cancel()

    asyncio.run(run())


def test_output_streams_and_cancelling_ends_the_process(remote):
    events = remote.stream("bash", command="sh -c 'echo $$; exec sleep 100'")
    pid = int(next(events).data)
    assert is_alive(pid)
    events.close()
    wait_for(lambda: not is_alive(pid), "the command to end")


def test_hanging_up_ends_the_process(remote):
    events = remote.stream("bash", command="sh -c 'echo $$; exec sleep 100'")
    pid = int(next(events).data)
    remote.close()
    wait_for(lambda: not is_alive(pid), "the command to end")


def test_bytes_pass_exactly_in_both_directions(remote):
    data = os.urandom(6 << 20)
    result = remote.call("bash", command="sh -c 'cat; echo done >&2; exit 3'", stdin=data)
    assert hashlib.sha256(result.stdout).digest() == hashlib.sha256(data).digest()
    assert (result.stderr, result.exit_code) == (b"done\n", 3)


def test_a_stranger_onboards_and_is_cut_off_when_blocked(relayed, private_home):
    host, url = relayed
    with connect(host.address, relay_url=url) as stranger:
        token = host.co("trust", "invite").out.strip()
        assert stranger.call("add", a=1, b=2).error_kind == "onboarding"
        assert co("join", token, "--name", "box").returncode == 0
        events = stranger.stream("bash", command="sh -c 'echo $$; exec sleep 100'")
        pid = int(next(events).data)
        host.co("trust", "block", address.load(private_home / ".co")["address"])
        assert next(events).error_kind == "auth"
    wait_for(lambda: not is_alive(pid), "the command to end")


def test_the_largest_request_passes_our_relay(behind_ours):
    host, url = behind_ours
    size = (16 << 20) - 1000
    assert host.connect(relay_url=url).call("measure", text="x" * size).text == str(size)


def test_a_request_too_large_for_a_plain_relay_is_refused_by_name(behind_plain):
    host, url = behind_plain
    remote = host.connect(relay_url=url)
    assert remote.call("measure", text="x" * (2 << 20)).error_kind == "limit"
    assert remote.call("measure", text="x" * 700_000).text == "700000"


def test_many_bulk_calls_are_slowed_and_not_cut_off(behind_ours):
    host, url = behind_ours
    remote = host.connect(relay_url=url)

    async def size_of_output():
        return len((await remote.call_async("bash", command="head -c 3000000 /dev/zero")).stdout)

    async def run():
        return await asyncio.gather(*(size_of_output() for _ in range(48)))

    assert asyncio.run(run()) == [3_000_000] * 48


def test_an_absent_host_is_a_clear_error(relay):
    result = connect(new_keys()["address"], relay_url=relay.url).call("add", a=1, b=2)
    assert result.error_kind == "transport"
    assert "Agent not connected" in result.error


def test_a_direct_route_is_preferred(start_relay, tmp_path):
    relay = start_relay()
    with RelayedHost(tmp_path, relay.url, relay_only=False) as host:
        relay.wait_until_listed(host.address)
        assert host.url + "/ws" in relay.lookup(host.address)["endpoints"]

        def connected_directly():  # on a loaded machine the relay may now and then win the race
            with host.connect(relay_url=relay.url) as remote:
                return remote.call("add", a=1, b=2).text == "3" and relay.metric("co_relay_clients") == 0

        assert any(connected_directly() for _ in range(5))


def test_endpoints_that_are_silent_or_another_hosts_give_way_to_the_relay(behind_ours, behind_plain):
    (host, url), (impostor, _) = behind_ours, behind_plain
    with socket.create_server(("127.0.0.1", 0)) as silent, Tap(url) as tap:
        tap.endpoints = [f"http://127.0.0.1:{silent.getsockname()[1]}", impostor.url]
        started = time.monotonic()
        assert host.connect(relay_url=tap.url).call("mark", label="fallback").ok
        assert time.monotonic() - started < STEP_SECONDS  # it did not wait for the silent one to time out
    assert (host.marks("fallback"), impostor.marks("fallback")) == (["fallback"], [])


def test_a_full_pipe_passes_a_relay_with_small_messages(start_relay, tmp_path):
    relay = start_relay("--max-buffer", "4M", "--max-message", "1M")
    fill = "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20); os.write(1, bytes(1 << 20)); os._exit(0)"
    (tmp_path / "fill.py").write_text(fill)
    with RelayedHost(tmp_path, relay.url) as host:
        relay.wait_until_listed(host.address)
        remote = host.connect(relay_url=relay.url)
        for _ in range(5):
            assert remote.call("bash", command=f"sh -c '{sys.executable} -S ../fill.py'").stdout == bytes(1 << 20)


def test_a_host_with_a_wrong_clock_links_and_lets_a_newcomer_in(relay, tmp_path):
    host = RelayedHost(tmp_path, relay.url)
    host.script = f"import time; real = time.time; time.time = lambda: real() - 3600\n{host.script}"
    with host:
        relay.wait_until_listed(host.address)
        assert co("join", host.co("trust", "invite").out.strip(), "--name", "late").returncode == 0
        assert co("call", "--tool", "add", "late", "a=1", "b=2").out.strip() == "3"
