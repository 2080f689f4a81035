import asyncio
import socket
from contextlib import ExitStack

import pytest
import uvloop
from websockets.exceptions import ConnectionClosed

from connectonion import address
from connectonion.net.listen import Acceptor, listen
from support.hosts import ALLOW_SH, wait_for
from support.raw import RawCaller


@pytest.fixture
def limited(start_host):
    return lambda limits, *args: start_host(*args, yaml=f"{ALLOW_SH}limits: {{{limits}}}\n")


def assert_over(result, limit):
    assert (result.error_kind, limit in result.error) == ("limit", True), result


def test_a_large_frame_before_authentication_ends_the_connection(box):
    with RawCaller(box) as caller:
        caller.send({"type": "NOTHING", "padding": "x" * 65_000})
        assert "authenticate first" in caller.receive()["message"]
        caller.send({"type": "NOTHING", "padding": "x" * 66_000})
        with pytest.raises(ConnectionClosed, match="1009"):
            caller.receive()


def test_time_to_authenticate(limited):
    host = limited("handshake_seconds: 1.5")
    with RawCaller(host) as caller, socket.create_connection(("127.0.0.1", host.port), 30) as mute:
        assert "handshake_seconds" in caller.receive()["message"]
        assert mute.recv(1) == b""


def test_a_crowd_of_strangers_drops_the_oldest_and_no_caller(limited):
    host = limited("unauthenticated_connections: 4, handshake_seconds: 100")
    admitted = host.connect()
    running = admitted.stream("bash", command="sh -c 'echo; sleep 2'")
    next(running)
    with ExitStack() as stack:
        crowd = [stack.enter_context(socket.create_connection(("127.0.0.1", host.port), 30)) for _ in range(12)]
        assert [mute.recv(1) for mute in crowd[:8]] == [b""] * 8
        assert host.connect().call("bash", command="pwd").ok
    assert next(running).ok


def test_request_size(remote):
    assert len(remote.call("same", value="x" * (16 * 2**20 - 200)).text) == 16 * 2**20 - 200
    assert_over(remote.call("same", value="x" * 16 * 2**20), "request_bytes")


def test_a_first_call_may_be_large(box):
    assert len(box.connect().call("same", value="x" * 300_000).text) == 300_000


def test_the_host_does_not_rely_on_the_client_to_check_size(limited):
    with RawCaller(limited("request_bytes: 1000")) as caller:
        caller.seal().connect().send({"type": "EXEC", "exec_id": "1", "tool": "read", "args": {"path": "x" * 1000}})
        assert caller.result()["error_kind"] == "limit"


def test_command_line_and_subcommands(remote):
    assert remote.call("bash", command="echo " + "x" * (128 * 1024 - 5)).ok
    assert_over(remote.call("bash", command="echo " + "x" * 128 * 1024), "command_bytes")
    assert remote.call("bash", command="echo a" + " | cat" * 255).text == "a\n"
    assert_over(remote.call("bash", command="echo;" * 257), "subcommands")


def test_held_output_is_limited_and_streaming_is_not(limited):
    host = limited("output_bytes: 1000000")
    remote = host.connect()
    assert len(remote.call("bash", command="head -c 1000000 /dev/zero").stdout) == 1_000_000
    assert_over(remote.call("bash", command="cat /dev/zero"), "output_bytes")
    assert_over(remote.call("bash", command="head -c 1000001 /dev/zero"), "output_bytes")
    assert not host.commands()
    assert len(host.call("head -c 5000000 /dev/zero").stdout) == 5_000_000


def test_the_default_time_for_a_call(limited):
    result = limited("call_seconds: 0.5").connect().call("bash", command="sh -c 'sleep 100'", timeout=None)
    assert (result.error_kind, "call_seconds" in result.error) == ("timeout", True)


def test_a_noisy_caller_fills_only_its_own_share(limited):
    host = limited("running_calls: 2, waiting_calls: 3", "--trust", "open")
    noisy, quiet = host.connect(keys=address.generate()), host.connect()
    line = "sh -c 'until [ -e go ]; do sleep 0.05; done'"

    async def main():
        calls = [asyncio.create_task(noisy.call_async("bash", command=line)) for _ in range(5)]
        await asyncio.to_thread(wait_for, lambda: len(host.commands()) >= 2)
        assert_over(await noisy.call_async("bash", command="pwd"), "waiting_calls")
        assert (await quiet.call_async("bash", command="pwd")).ok
        (host.project / "go").touch()
        assert [result.ok for result in await asyncio.gather(*calls)] == [True] * 5

    asyncio.run(main())


def test_the_stdin_of_waiting_calls_counts_against_their_limit(limited):
    host = limited("running_calls: 1, request_bytes: 64KiB")
    remote = host.connect()

    async def main():
        first = asyncio.create_task(remote.call_async("bash", command="sh -c 'until [ -e go ]; do sleep 0.05; done'"))
        await asyncio.to_thread(wait_for, host.commands)
        calls = [
            asyncio.create_task(remote.call_async("bash", command="wc -c", stdin=bytes(400_000))) for _ in range(6)
        ]
        await asyncio.to_thread(wait_for, lambda: sum(call.done() for call in calls) >= 4)
        (host.project / "go").touch()
        return await asyncio.gather(*calls), await first

    results, _ = asyncio.run(main())
    assert [result.text for result in results if result.ok] == ["400000\n"] * 2
    assert all("request_bytes" in result.error for result in results if not result.ok)


def test_a_crowd_that_waits_is_accepted_in_one_turn_of_the_loop():
    made = []

    class Newcomer(asyncio.Protocol):
        def connection_made(self, transport):
            made.append(transport)

    async def main():
        with listen("127.0.0.1", 0) as listener, ExitStack() as crowd:
            for _ in range(100):
                crowd.enter_context(socket.create_connection(listener.getsockname()))
            acceptor = Acceptor(listener, Newcomer)
            for _ in range(10):
                await asyncio.sleep(0)
            acceptor.close()
            for transport in made:
                transport.abort()

    uvloop.run(main())
    assert len(made) == 100
