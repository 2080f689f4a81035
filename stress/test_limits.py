"""Each default limit, just under and far over, on a host whose memory is capped. Others are served throughout."""

import asyncio
import socket
import time
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import ConnectionClosed

from connectonion.config.settings import Limits
from stress.rig import YAML, figure, megabytes, script
from support.hosts import wait_for
from support.raw import RawCaller
from support.relays import new_keys

pytestmark = pytest.mark.timeout(90)
LIMITS = Limits()
PEAK_MEGABYTES = 400


@pytest.fixture
def host(start_capped_host):
    host = start_capped_host(yaml=YAML, script=script(trust="open"))
    bystander = host.connect(keys=new_keys())
    assert bystander.call("bash", command="uname; cat .co/host.yaml").ok  # which starts both confined spawners
    idle = host.descriptors()
    yield host
    assert bystander.call("bash", command="uname", timeout=10).ok
    wait_for(lambda: host.descriptors() <= idle + 1 and not host.commands(), "the host to be idle again")
    peak = megabytes(host.process.pid, "VmHWM")
    figure(f"peak {peak:.0f} MB")
    assert peak < PEAK_MEGABYTES


def assert_over(result, limit):
    assert (result.error_kind, limit in result.error) == ("limit", True), result.error


def assert_hangs_up(caller, message):
    with pytest.raises(ConnectionClosed):
        caller.socket.send(message)
        caller.receive()


def test_frame_before_authentication(host):
    with RawCaller(host) as caller:
        caller.send({"type": "NOTHING", "padding": "x" * (LIMITS.handshake_bytes - 100)})
        assert "authenticate first" in caller.receive()["message"]
        assert_hangs_up(caller, bytes(500 << 20))


def test_time_to_authenticate(host):
    with RawCaller(host) as slow, RawCaller(host) as mute:
        time.sleep(LIMITS.handshake_seconds - 2)
        slow.seal().connect()
        assert "handshake_seconds" in mute.receive()["message"]


def test_unauthenticated_connections(host):
    def is_open(sock):
        with suppress(BlockingIOError):
            return bool(sock.recv(1))
        return True

    with ExitStack() as stack:

        def crowd(size):
            sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", host.port))) for _ in range(size)]
            for sock in sockets:
                sock.setblocking(False)
            with host.connect() as remote:
                assert remote.call("same", value="in").ok
            return sockets

        first = crowd(LIMITS.unauthenticated_connections - 2)
        assert all(map(is_open, first))
        crowd(8 * LIMITS.unauthenticated_connections)
        assert not any(map(is_open, first))
        assert host.descriptors() < LIMITS.unauthenticated_connections + 50


def test_request_size(host):
    remote, under = host.connect(), "x" * (LIMITS.request_bytes - 200)
    assert remote.call("same", value=under).text == under
    assert_over(remote.call("same", value=under * 10), "request_bytes")
    with RawCaller(host) as caller:  # one that does not check the size itself
        caller.seal().connect().send({"type": "EXEC", "exec_id": "1", "tool": "same", "args": {"value": under * 2}})
        assert "request_bytes" in caller.result()["error"]
        assert_hangs_up(caller, bytes(500 << 20))


def test_command_line_and_subcommands(host):
    remote = host.connect()
    assert remote.call("bash", command="echo" + " x" * (LIMITS.command_bytes // 2 - 2)).ok
    assert_over(remote.call("bash", command="echo" + " x" * 50 * LIMITS.command_bytes), "command_bytes")
    assert remote.call("bash", command="echo a" + " | cat" * (LIMITS.subcommands - 1)).text == "a\n"
    assert_over(remote.call("bash", command="echo a" + " | cat" * 80 * LIMITS.subcommands), "subcommands")


def test_held_output(host):
    remote = host.connect()
    assert len(remote.call("bash", command=f"head -c {LIMITS.output_bytes} /dev/zero").stdout) == LIMITS.output_bytes
    assert len(remote.call("blob", size=LIMITS.output_bytes).stdout) == LIMITS.output_bytes
    assert_over(remote.call("bash", command="cat /dev/zero"), "output_bytes")
    assert_over(remote.call("blob", size=2 * LIMITS.output_bytes), "output_bytes")


def test_running_and_waiting_calls(host):
    remote, room = host.connect(), LIMITS.running_calls + LIMITS.waiting_calls

    async def main():
        held = [asyncio.create_task(remote.call_async("doze", value="", seconds=80)) for _ in range(room)]
        await asyncio.sleep(0)
        for result in await asyncio.gather(*(remote.call_async("doze", value="") for _ in range(5 * room))):
            assert_over(result, "waiting_calls")
        assert not any(task.done() for task in held)
        with host.connect(keys=new_keys()) as other:
            assert (await other.call_async("bash", command="uname", timeout=5)).ok

    asyncio.run(main())
    wait_for(lambda: remote.call("same", value="again").ok)


def test_large_requests_that_wait(host):
    remote, value = host.connect(), "x" * (4 << 20)

    async def main():
        held = [remote.call_async("doze", value="", seconds=80) for _ in range(LIMITS.running_calls)]
        held = list(map(asyncio.create_task, held))
        for _ in range(300):  # far fewer than may wait, and more than the host's memory
            held.append(asyncio.create_task(remote.call_async("same", value=value)))
            await asyncio.sleep(0)
        assert_over(await held[-1], "waiting")

    asyncio.run(main())


def test_time_for_a_call(host):
    """The one limit that is lowered, since its default is a day."""
    host.write_yaml(YAML + "limits: {call_seconds: 2}\n")
    remote = host.connect()
    assert remote.call("bash", command="sleep 1", timeout=None).ok
    result = remote.call("bash", command="sleep 100000", timeout=None)
    assert (result.error_kind, "call_seconds" in result.error) == ("timeout", True)


def test_readers_that_stall(host):
    remote = host.connect()
    streams = [remote.stream("bash", command="cat /dev/zero") for _ in range(LIMITS.running_calls - 1)]
    assert all(next(stream).data for stream in streams)
    time.sleep(2)
    assert remote.call("bash", command="uname", timeout=5).ok
    remote.close()
