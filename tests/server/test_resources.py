"""A host that is short of something, or whose tools fork, goes on serving."""

import asyncio
import os
import resource
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from connectonion import address
from connectonion.core.calls import Call, Caller
from connectonion.dispatch.gate_executor import GateExecutor
from connectonion.protocol import websocket
from connectonion.trust import manage
from support.confinement import CONFINEMENTS
from support.hosts import ALLOW_SH, descendants, wait_for

FORKING = """
import multiprocessing, time
from connectonion import Agent, host

def fork_and_terminate() -> int:
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    child.start()
    time.sleep(0.3)
    child.terminate()
    child.join()
    return child.exitcode

host(Agent("box", tools=[fork_and_terminate]), port=PORT, bind="127.0.0.1")
"""


def test_a_signal_to_a_tools_forked_child_ends_the_child_and_not_the_host(start_host):
    remote = start_host(yaml="permissions: {fork_and_terminate: true}", script=FORKING).connect()
    assert remote.call("fork_and_terminate").text == "-15"
    assert remote.call("bash", command="pwd").ok


def test_out_of_descriptors_it_refuses_at_once_and_then_recovers(start_host):
    host, keys = start_host(yaml='permissions: ["Bash(sleep *)"]\n'), address.generate()
    remote, pid = host.connect(), host.process.pid
    assert remote.call("bash", command="uname").ok
    assert remote.jobs() == []  # by this answer the host has closed the command's pipes
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    held = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (min(set(range(1000)) - held), usual[1]))
    assert "Too many open files" in remote.call("bash", command="uname | cat").error
    # A lone command needs a descriptor only once it has turned out to be slow.
    assert remote.call("bash", command="uname").ok
    assert "too many open files" in remote.call("bash", command="sleep 100", timeout=30).error
    assert host.connect().call("bash", command="uname", timeout=5).error.startswith("cannot reach")
    manage.add(str(host.project), keys["address"], [], name=None, approver=False)
    time.sleep(0.3)
    assert not remote.call("bash", command="uname").ok
    resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    assert host.connect(keys=keys).call("bash", command="uname").ok


def test_strangers_cannot_take_every_descriptor(start_host):
    host = start_host(wrapper=["prlimit", "--nofile=128"])
    remote = host.connect()
    assert remote.call("bash", command="uname").ok
    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", host.port), 30))
        assert wait_for(lambda: host.connect().call("bash", command="uname | cat").ok, seconds=8)


def test_a_peer_that_pings_and_never_reads_is_dropped(box):
    with socket.create_connection(("127.0.0.1", box.port), 30) as peer, pytest.raises(ConnectionError):
        peer.sendall(websocket.Upgrade("box", "/ws").request)
        assert b" 101 " in peer.recv(4096)
        for _ in range(300):
            peer.sendall(websocket.encode(websocket.PING, bytes(125)) * 1000)


def test_waiting_calls_are_bounded_in_bytes_too(start_host):
    remote = start_host(yaml=ALLOW_SH + "limits: {running_calls: 1, request_bytes: 10000}\n").connect()

    async def main():
        first = remote.stream_async("bash", command="sh -c 'echo; sleep 100'")
        await anext(first)
        calls = [asyncio.create_task(remote.call_async("bash", command="echo " + "x" * 9500)) for _ in range(17)]
        assert "request_bytes" in (await asyncio.wait_for(calls.pop(), 10)).error
        await first.aclose()
        assert all(result.ok for result in await asyncio.gather(*calls))

    asyncio.run(main())


def test_slow_checks_that_one_caller_abandons_leave_threads_for_others():
    checks, ending = GateExecutor(), threading.Event()

    def run(caller, check, seconds):
        return asyncio.wait_for(checks.run(Call("bash", {"command": caller}, Caller(caller)), check), seconds)

    async def main():
        for _ in range(8):
            with pytest.raises(TimeoutError):
                await run("noisy", lambda: ending.wait(30), 0.02)
        assert await run("quiet", lambda: "checked", 10) == "checked"
        ending.set()
        assert await run("noisy", lambda: "checked", 10) == "checked"

    asyncio.run(main())
    checks.close()


def test_landlock_lets_go_of_a_deleted_file_with_no_further_call(start_host):
    host = start_host(wrapper=CONFINEMENTS["landlock"])
    (host.project / "large.log").touch()
    remote = host.connect()
    assert remote.call("bash", command="cat large.log").ok
    assert len(descendants(host.process.pid)) == 2  # the plain spawner and the confined one
    (host.project / "large.log").unlink()
    wait_for(lambda: len(descendants(host.process.pid)) == 1, "the confined spawner to end")
    assert remote.call("bash", command="cat /dev/null").ok
