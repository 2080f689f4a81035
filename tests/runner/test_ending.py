"""However a call ends, its whole process tree ends with it."""

import asyncio
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.hosts import ALLOW_SH, CO, descendants, is_alive, wait_for
from support.proxy import Proxy

TREES = {
    "plain": "sleep 100 & echo $!; wait",
    "ignores TERM": 'trap "" TERM; sleep 100 & echo $!; wait',
    "own session": "setsid sleep 100 & echo $!; wait",
    "orphan in its own session": "(setsid sleep 100 & echo $!); sleep 100",
    "stopped": "sleep 100 & kill -STOP $!; echo $!; sleep 100",
}


def co_call(host, *args):
    command = [CO, "call", "--url", host.url, *args]
    return subprocess.Popen(command, env=host.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize("tree", TREES)
def test_closing_a_stream_ends_the_tree(remote, tree):
    events = remote.stream("bash", command=f"sh -c '{TREES[tree]}'")
    pid = int(next(events).data)
    assert is_alive(pid)
    events.close()
    assert not is_alive(pid)


def test_a_timeout_keeps_the_output_and_ends_earlier_commands_children(remote):
    result = remote.call("bash", command="sh -c 'sleep 100 & echo $!'; sleep 100 | cat", timeout=1.5)
    assert (result.error_kind, result.exit_code) == ("timeout", None)
    assert not is_alive(int(result.text))


def test_term_comes_before_kill(remote):
    result = remote.call("bash", command="""sh -c 'trap "echo tidy; exit" TERM; sleep 100 & wait'""", timeout=1.5)
    assert result.text == "tidy\n"


def test_a_background_child_neither_holds_the_call_nor_is_killed(remote):
    result = remote.call("bash", command="sh -c 'sleep 100 & echo $!'", timeout=30)
    assert result.ok and is_alive(int(result.text))
    os.kill(int(result.text), signal.SIGKILL)


def test_a_cancelled_task_ends_the_tree(remote, tmp_path):
    async def main():
        task = asyncio.create_task(remote.call_async("bash", command=f"sh -c 'echo $$ > {tmp_path}/pid; sleep 100'"))
        pid = await asyncio.to_thread(wait_for, lambda: [*tmp_path.iterdir()] and (tmp_path / "pid").read_text())
        task.cancel()
        return int(pid)

    pid = asyncio.run(main())
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_co_call_ends_the_tree(box, number, code):
    with co_call(box, box.address, "sh", "-c", TREES["plain"]) as client:
        pid = int(client.stdout.readline())
        client.send_signal(number)
        assert (client.wait(30), client.stderr.read()) == (code, b"")
    assert number == signal.SIGKILL or not is_alive(pid)
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize("then", ["yes", "sleep 100"])
def test_a_closed_pipe_ends_the_tree(box, then):
    with co_call(box, box.address, "sh", "-c", f"echo $$; exec {then}") as client:
        pid = int(client.stdout.readline())
        client.stdout.close()
        assert (client.wait(30), client.stderr.read()) == (141, b"")
    assert not is_alive(pid)


def test_co_call_exits_124_on_a_timeout(box):
    done = box.call("sh -c 'echo $$; sleep 100'", options=["--timeout", 2])
    assert done.returncode == 124 and "timed out" in done.err and not is_alive(int(done.out))


def test_sigterm_lets_short_calls_finish_and_ends_long_ones(start_host):
    host = start_host(yaml=ALLOW_SH)
    remote = host.connect()
    short = remote.stream("bash", command="sh -c 'echo started; sleep 1; echo done'")
    long = remote.stream("bash", command="sh -c 'echo $$; exec sleep 100'")
    pid = int(next(long).data)
    next(short)
    host.process.terminate()
    assert [next(short).data, next(short).ok] == [b"done\n", True]
    assert "the host stopped" in next(long).error
    assert (host.process.wait(30), is_alive(pid)) == (0, False)


def test_kill_9_of_the_host_leaves_no_process(start_host):
    host = start_host(yaml=ALLOW_SH)
    streams = [
        host.connect().stream("bash", command=line) for line in ("sh -c 'echo; sleep 100'", "echo; tail -f /dev/null")
    ]
    assert all(next(stream).data for stream in streams)
    wait_for(lambda: len(host.commands()) >= 2)
    family = descendants(host.process.pid)
    host.process.kill()
    wait_for(lambda: not any(map(is_alive, family)), "its children to end")
    assert "outcome is unknown" in next(streams[0]).error


def test_a_killed_spawner_is_replaced(start_host):
    host = start_host()
    remote = host.connect()
    assert remote.call("bash", command="uname").ok
    for pid in descendants(host.process.pid):
        os.kill(pid, signal.SIGKILL)
    assert wait_for(lambda: remote.call("bash", command="uname").ok)


def test_keepalives_find_a_dead_peer_on_both_sides(start_host):
    host = start_host(yaml=ALLOW_SH + "limits: {keepalive_seconds: 0.7}\n")
    with Proxy(host.port) as proxy:
        events = host.connect(url=proxy.url).stream("bash", command="sh -c 'echo $$; sleep 100'", timeout=None)
        pid = int(next(events).data)
        proxy.flowing.clear()
        result = next(events)
        assert (result.error_kind, "silent" in result.error) == ("transport", True)
        wait_for(lambda: not is_alive(pid))


def test_keepalives_neither_cap_a_call_nor_reset_its_deadline(start_host):
    remote = start_host(yaml=ALLOW_SH + "limits: {keepalive_seconds: 0.7}\n").connect()
    with ThreadPoolExecutor() as pool:
        long = pool.submit(remote.call, "bash", command="sh -c 'sleep 3; echo done'", timeout=600)
        late = pool.submit(remote.call, "bash", command="sh -c 'sleep 60'", timeout=2)
    assert (long.result().text, late.result().error_kind) == ("done\n", "timeout")


def test_500_calls_ended_at_random_moments_leave_nothing(start_host):
    host, rng = start_host(yaml=ALLOW_SH), random.Random(4)
    remote = host.connect()
    assert remote.call("bash", command="uname; cat /dev/null").ok
    assert remote.jobs() == []  # by this answer the host has closed the command's pipes
    before = host.descriptors()
    lines = [
        "sh -c 'sleep 100 | cat'",
        "tail -f /dev/null | cat",
        "cat /dev/zero | wc",
        "sh -c 'sleep 100 & wait'",
        "cat",
    ]

    async def end(way, line, moment):
        caller = host.connect() if way == "vanish" else remote
        quiet = {"stdin": forever()} if line == "cat" else {}
        if way == "timeout":
            assert not (await caller.call_async("bash", command=line, timeout=moment, **quiet)).ok
        elif way == "stop reading":
            events = caller.stream_async("bash", command=f"echo; {line}", **quiet)
            await anext(events)
            await asyncio.sleep(moment)
            await events.aclose()
        else:
            task = asyncio.create_task(caller.call_async("bash", command=line, **quiet))
            await asyncio.sleep(moment)
            caller.close() if way == "vanish" else task.cancel()
            await asyncio.wait([task])

    async def forever():
        yield b"x"
        await asyncio.sleep(1)
        yield b"y"
        await asyncio.Event().wait()

    async def main():
        ways = ["timeout", "cancel", "vanish", "stop reading"]
        for _ in range(25):
            await asyncio.gather(*(end(way, rng.choice(lines), rng.uniform(0.001, 0.08)) for way in ways * 5))

    asyncio.run(main())
    wait_for(lambda: not host.commands(), "the commands to end")
    wait_for(lambda: host.descriptors() == before, "the descriptors to close")
    time.sleep(0.2)
    assert not host.commands()


def test_ctrl_c_works_while_nobody_reads_the_output(box):
    with co_call(box, box.address, "sh", "-c", "echo $$; exec yes") as client:
        pid = int(client.stdout.readline())
        client.send_signal(signal.SIGSTOP)
        assert box.call("pwd").returncode == 0
        client.send_signal(signal.SIGCONT)
        time.sleep(0.3)
        client.send_signal(signal.SIGINT)
        assert (client.wait(30), is_alive(pid)) == (130, False)


def test_a_result_that_came_while_co_call_was_suspended_is_not_a_timeout(box):
    with co_call(box, "--timeout", "2", box.address, "sh", "-c", "echo; sleep 0.5; echo done") as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        time.sleep(5)
        client.send_signal(signal.SIGCONT)
        assert (client.wait(30), client.stdout.read()) == (0, b"done\n")
