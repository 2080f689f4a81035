import asyncio
import gc
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from connectonion import address, connect
from connectonion.state import remotes
from support.hosts import ALLOW_SH, wait_for
from support.proxy import Proxy
from support.standin_relays import PlainRelay


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_threads_and_successive_loops_share_one_connection(box):
    with Proxy(box.port) as proxy, ThreadPoolExecutor(16) as pool:
        remote = box.connect(url=proxy.url)
        assert proxy.connections == 0

        def one(n):
            return remote.call("same", value=n) if n % 2 else asyncio.run(remote.call_async("same", value=n))

        assert [int(result.text) for result in pool.map(one, range(400))] == list(range(400))
        assert proxy.connections == 1


def test_a_cold_burst_is_all_answered(box):
    async def main():
        async with box.connect() as remote:
            return await asyncio.gather(*(remote.call_async("same", value=n) for n in range(1000)))

    assert [int(result.text) for result in asyncio.run(main())] == list(range(1000))


def test_a_restart_goes_unnoticed(start_host):
    host = start_host()
    remote = connect(f"  {host.address.upper()} ")  # found among this machine's hosts, with the user's own key
    assert remote.call("bash", command="pwd").ok
    host.stop()
    down = remote.call("bash", command="pwd")
    assert (down.error_kind, "unknown" in down.error) == ("transport", False)
    host.port = 0
    host.start()
    assert remote.call("bash", command="pwd").ok


def test_a_call_that_was_cut_off_is_not_sent_again(start_host):
    host = start_host(yaml=ALLOW_SH)
    with Proxy(host.port) as proxy:
        remote = host.connect(url=proxy.url)
        events = remote.stream("bash", command="sh -c 'echo x >> count; echo; sleep 100'")
        next(events)
        proxy.cut()
        result = next(events)
        assert (result.error_kind, "outcome is unknown" in result.error) == ("transport", True)
        assert remote.call("bash", command="cat count").text == "x\n"


def test_a_frozen_host_cannot_hold_a_caller_past_its_timeout(box):
    with Proxy(box.port) as proxy:
        remote = box.connect(url=proxy.url)
        assert remote.call("add", a=1).ok
        proxy.flowing.clear()
        assert remote.call("same", value="x" * 15_000_000, timeout=0.2).error_kind == "timeout"
        cold = box.connect(url=proxy.url).call("add", a=1, timeout=0.2)
        assert (cold.error_kind, "nothing ran" in cold.error) == ("transport", True)


def test_the_wrong_host_at_a_url_gets_no_command(box):
    result = connect(address.generate()["address"], url=box.url).call("add", a=1)
    assert result.error_kind == "auth" and box.address in result.error


def test_a_dead_or_silent_saved_url_falls_through_to_the_running_host(start_host):
    host = start_host()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = (f"ws://127.0.0.1:{closed_port()}", f"ws://127.0.0.1:{silent.getsockname()[1]}")
        remotes.save(remotes.SavedRemote("box", host.address, urls))
        with connect("box") as remote:
            assert remote.call("bash", command="pwd", timeout=6).ok


def test_an_announced_endpoint_that_is_no_url_does_not_cost_the_others(box):
    with PlainRelay() as relay:  # the host is not linked to it, so only a direct route can work
        relay.endpoints = ["ftp://nonsense", box.url]
        remote = connect(box.address, keys=box.keys, url=f"ws://127.0.0.1:{closed_port()}", relay_url=relay.url)
        assert remote.call("add", a=1).ok


def test_proxy_variables_are_honoured_but_never_for_loopback(box, monkeypatch):
    with Proxy(box.port, http_connect=True) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
        assert box.connect().call("add", a=1).ok and not proxy.requests
        assert box.connect(url="ws://box.invalid:81").call("add", a=1).ok
        assert proxy.requests[0].startswith("CONNECT box.invalid:81 ") and "Basic bWU6cEBzcw==" in proxy.requests[0]
        monkeypatch.setenv("NO_PROXY", ".invalid")
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [])  # so that no resolver is asked
        assert box.connect(url="ws://box.invalid:81").call("add", a=1).error_kind == "transport"
        assert len(proxy.requests) == 1


def run_script(box, script, *flags):
    prelude = f"import os\nfrom connectonion import connect\nremote = connect({box.address!r})\n"
    done = subprocess.run(
        [sys.executable, *flags, "-c", prelude + script], env=box.env, capture_output=True, timeout=60
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_a_script_that_never_closes_exits_without_a_warning(box):
    assert run_script(box, "print(remote.call('add', a=1).text)", "-X", "dev", "-W", "error") == (0, "2\n", "")


def test_parent_and_child_both_work_after_a_fork(box):
    script = """
assert remote.call("same", value="before").text == "before"
child = os.fork()
who = "parent" if child else "child"
assert all(remote.call("same", value=f"{who}{n}").text == f"{who}{n}" for n in range(50))
if child:
    assert os.waitpid(child, 0)[1] == 0
    print(remote.call("same", value="after").text)
"""
    assert run_script(box, script, "-W", "ignore::DeprecationWarning") == (0, "after\n", "")


@pytest.mark.parametrize("closing", [True, False], ids=["closed", "dropped"])
def test_remotes_leave_no_socket_or_thread(box, closing):
    def usage():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    gc.collect()
    before = usage()
    for _ in range(20):
        remote = connect(box.address, keys=box.keys, url=box.url)
        assert remote.call("add", a=1).ok
        remote.close() if closing else None
    del remote
    wait_for(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))


def test_a_caller_with_no_descriptor_left_gets_an_error_result(box):
    script = """
import resource
usual = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
result = remote.call("add", a=1)
resource.setrlimit(resource.RLIMIT_NOFILE, usual)
print(result.error_kind, "open files" in result.error, remote.call("add", a=1).text)
"""
    assert run_script(box, script) == (0, "transport True 2\n", "")


@pytest.mark.parametrize("stdin", ["sys.stdin", "sys.stdin.buffer"])
def test_a_stdin_that_stays_open_is_streamed_and_does_not_spoil_the_exit(box, stdin):
    script = f"""
import sys
import threading
source, sink = os.pipe()
os.dup2(source, 0)
os.write(sink, b"first\\nsecond\\n")
{stdin}.readline()
print(remote.call("bash", command="head -1", stdin={stdin}, timeout=10).text, end="")
"""
    assert run_script(box, script) == (0, "second\n", "")


def test_an_async_stdin_is_let_go_when_its_call_ends(remote):
    async def endless():
        yield b"line\n"
        await asyncio.Event().wait()

    async def main():
        assert (await remote.call_async("bash", command="head -1", stdin=endless())).text == "line\n"
        await asyncio.to_thread(wait_for, lambda: len(asyncio.all_tasks(loop)) == 1, "its task to end", 10)

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        runner.run(main())


def test_a_connection_that_swallowed_a_call_is_not_used_again(box):
    with Proxy(box.port) as proxy:
        remote = box.connect(url=proxy.url)
        assert remote.call("add", a=1).ok
        proxy.tamper = lambda data, _: b"" if proxy.connections == 1 else data  # as when a NAT forgets it
        assert remote.call("add", a=1, timeout=0.1).error_kind == "timeout"
        assert remote.call("add", a=1, timeout=10).ok


def test_a_host_that_is_slow_to_seal_gets_no_second_connection(box):
    with Proxy(box.port, delay=0.35) as proxy:
        assert box.connect(url=proxy.url).call("add", a=1).ok
        assert proxy.connections == 1


def test_a_dial_ends_with_its_call_unless_a_later_call_waits_for_it(box):
    with Proxy(box.port) as proxy:
        proxy.flowing.clear()
        remote = box.connect(url=proxy.url)
        assert remote.call("add", a=1, timeout=0.05).error_kind == "transport"
        threading.Timer(1, proxy.flowing.set).start()
        assert remote.call("add", a=1, timeout=30).ok
        assert proxy.connections == 2
