"""What a forward carries, and how it starts, fails and ends, for a caller who may reach anything."""

import asyncio
import hashlib
import os
import queue
import random
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from connectonion.core.errors import ConnectError, UsageError, UserError
from connectonion.protocol import handshake
from support.hosts import wait_for
from support.ports import (
    PATIENCE,
    Forwarding,
    Server,
    answers,
    as_caller,
    dial,
    echo,
    echoes,
    exchange,
    open_sockets,
    read_all,
    web_page,
)
from support.proxy import Proxy
from support.relays import free_port

pytestmark = pytest.mark.xdist_group("ports")


def forwarding(host, *words, url=None):
    return Forwarding(host.address, "--url", url or host.url, *words, env=as_caller(host.keys))


def threads(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def abort(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def test_every_form_at_once(host, server):
    with (
        Server(web_page, "::1") as web,
        forwarding(host, "-L", f"0:localhost:{server.port}", "-R", f"0:127.0.0.1:{server.port}", "-D", "0") as running,
    ):
        local, remote, proxy = running.ports
        assert running.lines[0].startswith(f"localhost:{local} here is localhost:{server.port} on 0x")
        for port in (local, remote):
            assert exchange(port) == exchange(port, ip="::1") == b"ping"
        for scheme, target in (("socks5h", "localhost"), ("socks4a", "localhost"), ("socks5", "[::1]")):
            curl = ["curl", "-sS", "-x", f"{scheme}://127.0.0.1:{proxy}", f"http://{target}:{web.port}/"]
            assert subprocess.run(curl, capture_output=True, check=True).stdout == b"the page"
        curl[-1] = f"http://127.0.0.1:{(dead := free_port())}/"
        assert subprocess.run(curl, capture_output=True, check=False).returncode == 97  # the proxy said no
        running.wait_to_say(f"co: the host cannot connect to 127.0.0.1:{dead}: Connection refused\n")
        for port in running.ports:  # 127.0.0.2 would be reached if it listened on every address
            with pytest.raises(ConnectionRefusedError):
                dial(port, "127.0.0.2")
    wait_for(lambda: not answers(remote), "the host to stop listening")


@pytest.mark.parametrize("option", ["-L", "-R"])
def test_bulk_in_both_directions_at_once_arrives_whole(host, server, option):
    data = random.Random(1).randbytes(1 << 20) * 12
    with forwarding(host, option, f"0:localhost:{server.port}") as running, dial(running.ports[0]) as sock:
        threading.Thread(target=lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR))).start()
        assert read_all(sock) == data


def test_either_side_can_half_close(owner):
    heard = queue.Queue()

    def greet_then_listen(sock):
        sock.sendall(b"hello")
        sock.shutdown(socket.SHUT_WR)
        heard.put(read_all(sock))

    def digest(sock):
        sock.sendall(hashlib.sha1(read_all(sock)).digest())

    with Server(digest) as digester, owner.forward(digester.port) as port:
        for data in (b"", b"x" * 3_000_000):
            assert exchange(port, data) == hashlib.sha1(data).digest()
    with Server(greet_then_listen) as greeter:
        with owner.forward(greeter.port) as port, dial(port) as sock:
            assert read_all(sock) == b"hello"
            sock.sendall(b"y" * 3_000_000)  # and the `with` is left at once
        assert heard.get(timeout=PATIENCE) == b"y" * 3_000_000


def test_a_reset_is_never_taken_for_the_end_of_the_stream(owner):
    ends = queue.Queue()

    def serve(sock):
        if sock.recv(1) == b"r":
            return abort(sock)
        sock.sendall(b"ready")
        try:
            ends.put(read_all(sock))
        except ConnectionResetError:
            ends.put("reset")

    with Server(serve) as far, owner.forward(far.port) as port:
        with dial(port) as sock, pytest.raises(ConnectionResetError):
            sock.sendall(b"r")
            read_all(sock)
        with dial(port) as sock:
            sock.sendall(b"w")
            assert sock.recv(5) == b"ready"
            abort(sock)
        assert ends.get(timeout=PATIENCE) == "reset"


def test_stalled_connections_delay_no_other_and_hold_little(host, owner, server):
    def memory():
        return int(Path(f"/proc/{host.process.pid}/statm").read_text().split()[1]) * 4096

    with owner.forward(server.port) as port, ExitStack() as stack:
        before = memory()
        for _ in range(2):  # it never reads its echo, so both directions fill up
            stalled = stack.enter_context(dial(port))
            stalled.settimeout(0.3)
            with pytest.raises(TimeoutError):
                for _ in range(200):
                    stalled.sendall(bytes(1 << 20))
        assert exchange(port, b"z" * 100_000) == b"z" * 100_000
        assert owner.call("bash", command="echo still").text == "still\n"
        assert memory() - before < 48 << 20


def test_connections_cost_no_thread_and_no_slot_and_have_their_own_limit(host, owner, server):
    host.write_yaml("limits: {forwarded_connections: 60, running_calls: 1, call_seconds: 0.5}\n")
    with forwarding(host, "-L", f"0:localhost:{server.port}", "-R", f"0:localhost:{server.port}") as running:
        assert all(map(answers, running.ports)) and owner.call("bash", command="echo").ok
        pids, descriptors = (host.process.pid, running.process.pid), open_sockets(host)
        before = [*map(threads, pids)]
        with ExitStack() as stack:
            socks = [stack.enter_context(dial(running.ports[n % 2])) for n in range(60)]
            assert all(map(echoes, socks))
            assert all(threads(pid) <= count + 1 for pid, count in zip(pids, before, strict=True))
            assert not any(map(answers, running.ports))
            running.wait_to_say("(forwarded_connections)")
            assert owner.call("bash", command="echo still").text == "still\n"
            threading.Event().wait(0.6)
            assert all(map(echoes, socks))
        wait_for(lambda: open_sockets(host) <= descriptors, "the host to close them")
        assert all(map(answers, running.ports))


def test_it_reconnects_after_a_cut(host, server):
    target = f"0:localhost:{server.port}"
    with Proxy(host.port) as link, forwarding(host, "-L", target, "-R", target, url=link.url) as running:
        with dial(running.ports[0]) as sock:
            assert echoes(sock)
            link.cut()
            with pytest.raises(ConnectionResetError):
                sock.recv(1)
        running.wait_to_say("co: reconnected")
        wait_for(lambda: all(map(answers, running.ports)), "both forwards")


def test_it_outlasts_a_restart_of_the_host(start_host, server):
    host, target = start_host(), f"0:localhost:{server.port}"
    with forwarding(host, "-L", target, "-R", target) as running:
        host.stop()
        assert "Stopping" not in host.log  # no forward is waited for
        running.wait_to_say("Reconnecting")
        assert not answers(running.ports[0])
        host.start()
        wait_for(lambda: all(map(answers, running.ports)), "both forwards")


@pytest.mark.parametrize(("ip", "option"), [("127.0.0.1", ""), ("::1", "-D"), ("127.0.0.1", "-R")])
def test_a_port_in_use_is_one_line(host, ip, option):
    with Server(echo, ip) as holder:
        spec = f"{holder.port}:localhost:1" if option == "-R" else holder.port
        done = host.co("forward", host.address, *filter(None, [option]), spec)
    where = "on the host" if option == "-R" else "on this machine"
    assert (done.returncode, done.out, done.err.count("\n")) == (1, "", 1)
    assert done.err.startswith(f"co: port {holder.port} is already in use {where}.")


def test_a_host_that_is_too_old_is_one_line(host, server, monkeypatch):
    monkeypatch.setattr(handshake, "EXTENSIONS", [name for name in handshake.EXTENSIONS if name != "forward/1"])
    with pytest.raises(UserError) as raised, host.connect().forward(server.port):
        pass
    said = "cannot forward: this host is too old for it (no forward/1). Upgrade connectonion-exec there"
    assert str(raised.value) == said


def test_a_remote_forward_with_no_destination_is_a_socks_proxy(host, server):
    with forwarding(host, "-R", "0") as running:
        request = b"\4\1" + server.port.to_bytes(2) + b"\0\0\0\1\0localhost\0"
        assert exchange(running.ports[0], request + b"ping") == b"\0\x5a" + bytes(6) + b"ping"
        assert exchange(running.ports[0], request.replace(b"localhost", b"no\nhost")) == b"\0\x5b" + bytes(6)


def test_a_forward_that_is_killed_resets_its_connections(host, server):
    with forwarding(host, "-L", f"0:localhost:{server.port}") as running, dial(running.ports[0]) as sock:
        assert echoes(sock)
        running.process.kill()
        with pytest.raises(ConnectionResetError):
            sock.recv(1)


def test_a_remote_forward_to_nothing_is_reset_and_reported(host):
    with forwarding(host, "-R", f"0:localhost:{(dead := free_port())}") as running:
        with pytest.raises(ConnectionResetError), dial(running.ports[0]) as sock:
            sock.recv(1)
        running.wait_to_say(f"cannot connect to localhost:{dead} on this machine: Connection refused")


def test_from_python(host, owner, server):
    async def blocking_inside_a_coroutine():
        async with owner.forward_async(server.port, "127.0.0.1") as port:
            return exchange(port), port

    said, port = asyncio.run(blocking_inside_a_coroutine())
    assert said == b"ping" and not answers(port)
    with owner.forward(server.port, local_port=port) as same, dial(same) as sock:
        assert same == port and echoes(sock)
    for bad in (("5432",), (0,), (70000,), (80, "a b"), (80, "")):
        with pytest.raises(UsageError), owner.forward(*bad):
            pass
    away = host.connect(relay_url=f"ws://127.0.0.1:{free_port()}")
    with pytest.raises(ConnectError, match="cannot reach"), away.forward(server.port):
        pass
    records = [record for record in host.audit() if record.get("args", {}).get("port") == server.port]
    assert [(record["tool"], record["decision"], record["entry"]) for record in records] == 2 * [
        ("forward", "allowed", "owner"),
        ("connect", "allowed", "owner"),
    ]


def test_a_forward_that_its_caller_ends_is_not_logged_as_a_lost_link(host, server):
    def records():
        rows = [row for row in host.audit() if row.get("args", {}).get("port") == server.port]
        return rows if all(row["duration_ms"] is not None for row in rows) else None

    with forwarding(host, "-L", f"0:localhost:{server.port}") as forward:
        connection = dial(forward.ports[0])
        wait_for(lambda: server.connections, "the connection")
    connection.close()
    assert [(row["tool"], row["ended_by"]) for row in wait_for(records)] == [("forward", None), ("connect", None)]
