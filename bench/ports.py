"""`co forward` beside `ssh -L` over ControlMaster, on loopback and on a link with 50 ms of round-trip delay."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.contenders import CO, PEERS, OpenSsh, our_host, running
from bench.measure import Figure, check, compare, interleave, megabytes, output_of, per_second, timed
from connectonion.core.tuning import raise_descriptor_limit
from support.hosts import Host
from support.proxy import Proxy
from support.relays import free_port

_SSH = "ssh ControlMaster"
_BLOCK = bytes(1 << 20)
_REQUEST = b"e" * 100
_CONNECTIONS = 1000


def ports(folder: Path, ssh: OpenSsh) -> Iterator[Figure]:
    raise_descriptor_limit()
    with ExitStack() as stack:
        host, far = stack.enter_context(our_host(folder, "ports")), free_port()
        stack.enter_context(running([sys.executable, PEERS / "port_server.py", far], far))

        def forwards(our_port: int, their_port: int) -> dict[str, int]:
            near = {"ours": free_port(), _SSH: free_port()}
            ours, theirs = (f"{port}:127.0.0.1:{far}" for port in near.values())
            command = [CO, "forward", "--url", f"ws://127.0.0.1:{our_port}", host.address, "-L", ours]
            stack.enter_context(running(command, near["ours"], env=host.env))
            output_of([*ssh.over_master(their_port), "-O", "forward", "-L", theirs])
            return near

        near = forwards(host.port, ssh.port)
        yield _memory(host.process.pid, near["ours"])
        yield from _beside_ssh("Forward", near, blocks=500, times=200, faster=1.5)
        yield from _other_kinds(host, ssh, far, stack)
        links = [stack.enter_context(Proxy(port, delay=0.025)) for port in (host.port, ssh.port)]
        yield from _beside_ssh("Forward, 50 ms link", forwards(*(each.port for each in links)), 200, 3, 3)


def _beside_ssh(work: str, near: dict[str, int], blocks: int, times: int, faster: float) -> Iterator[Figure]:
    size = blocks * len(_BLOCK)
    for way, transfer in (("down", _download), ("up", _upload)):
        streams = {
            name: per_second(timed(partial(transfer, port, blocks), size), size / 1e6) for name, port in near.items()
        }
        yield from compare(f"{work}: one stream {way}", "MB/s", interleave(streams, 3), {_SSH: faster})
    new = {name: timed(partial(_ask_anew, port), _REQUEST, times) for name, port in near.items()}
    yield from compare(f"{work}: a new connection and its first reply", "ms", interleave(new, 5), {_SSH: 1})
    with ExitStack() as stack:
        socks = {name: stack.enter_context(_dial(port)) for name, port in near.items()}
        small = {name: timed(partial(_ask, sock), _REQUEST, times) for name, sock in socks.items()}
        yield from compare(f"{work}: a small request", "ms", interleave(small, 5), {_SSH: 1})


def _other_kinds(host: Host, ssh: OpenSsh, far: int, stack: ExitStack) -> Iterator[Figure]:
    """-R and -D carry bytes as -L does, and differ in how a connection is made."""
    for flag, destination, ask in (("-R", f":127.0.0.1:{far}", _ask_anew), ("-D", "", partial(_ask_by_socks, far))):
        ours, theirs = free_port(), free_port()
        command = [CO, "forward", "--url", host.url, host.address, flag, f"{ours}{destination}"]
        stack.enter_context(running(command, ours, env=host.env))
        output_of([*ssh.over_master(), "-O", "forward", flag, f"{theirs}{destination}"])
        new = {name: timed(partial(ask, port), _REQUEST, 100) for name, port in (("ours", ours), (_SSH, theirs))}
        yield from compare(f"Forward {flag}: a new connection and its first reply", "ms", interleave(new, 5), {})


def _ask_by_socks(far: int, port: int) -> bytes:
    with _dial(port) as sock:
        for request, size in ((b"\5\1\0", 2), (b"\5\1\0\1\x7f\0\0\1" + far.to_bytes(2), 10)):
            sock.sendall(request)
            sock.recv(size, socket.MSG_WAITALL)
        return _ask(sock)


def _memory(pid: int, port: int) -> Figure:
    before = megabytes([pid])
    with ExitStack() as stack:
        for sock in [stack.enter_context(_dial(port)) for _ in range(_CONNECTIONS)]:
            check(_ask(sock), _REQUEST)
        grown = megabytes([pid]) - before
    return Figure("Forward: 1,000 open connections", "ours, the host's growth", [grown], "MB", grown, "", 50, True)


def _dial(port: int) -> socket.socket:
    sock = socket.socket()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.connect(("127.0.0.1", port))
    return sock


def _ask(sock: socket.socket) -> bytes:
    sock.sendall(_REQUEST)
    return sock.recv(len(_REQUEST), socket.MSG_WAITALL)


def _ask_anew(port: int) -> bytes:
    with _dial(port) as sock:
        return _ask(sock)


def _download(port: int, blocks: int) -> int:
    buffer, received = bytearray(_BLOCK), 0
    with _dial(port) as sock:
        sock.sendall(b"d%d" % blocks)
        while received < blocks * len(_BLOCK) and (size := sock.recv_into(buffer)):
            received += size
    return received


def _upload(port: int, blocks: int) -> int:
    with _dial(port) as sock:
        sock.sendall(b"u")
        for _ in range(blocks):
            sock.sendall(_BLOCK)
        sock.shutdown(socket.SHUT_WR)
        return int(sock.recv(32))
