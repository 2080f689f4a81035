"""ssh's -L, -R, -D and -W, to a server that the test runs on loopback."""

import hashlib
import os
import socket
import socketserver
import struct
import subprocess
import threading
import time
from contextlib import suppress
from functools import partial

import pytest

from support.hosts import Host, wait_for
from support.relays import RelayProcess, free_port
from support.ssh import SshUser
from support.trees import plant

pytestmark = pytest.mark.xdist_group("ssh")

SENT = os.urandom(3_000_000)


class Digest(socketserver.StreamRequestHandler):
    """Speaks first, and answers only after the end of its input, so it needs a half-close."""

    def handle(self):
        self.wfile.write(b"ready ")
        self.wfile.write(hashlib.sha256(self.rfile.read()).hexdigest().encode())


def answer_to(data):
    return f"ready {hashlib.sha256(data).hexdigest()}"


@pytest.fixture(scope="module")
def port():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Digest) as server:
        threading.Thread(target=partial(server.serve_forever, 0.05), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def exchange(at, socks_to=None):
    with socket.create_connection(("127.0.0.1", at), timeout=60) as sock, sock.makefile("rb") as replies:
        if socks_to:
            sock.sendall(struct.pack(">BBH4sx", 4, 1, socks_to, socket.inet_aton("127.0.0.1")))
            assert replies.read(8)[1] == 90
        sock.sendall(SENT)
        sock.shutdown(socket.SHUT_WR)
        return replies.read().decode()


def is_listening(at):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", at)) == 0


@pytest.mark.parametrize("option", ["-L", "-R", "-D"])
def test_a_forward_carries_both_ways_until_it_is_cancelled(caller, port, option):
    user, at = caller("login"), free_port()
    spec = at if option == "-D" else f"{at}:localhost:{port}"
    assert user.run("ssh", "-O", "forward", option, spec, "box.co").returncode == 0
    assert exchange(at, port if option == "-D" else None) == answer_to(SENT)
    assert user.run("ssh", "-O", "cancel", option, spec, "box.co").returncode == 0
    wait_for(lambda: not is_listening(at), "the port to close")


def test_the_host_picks_a_port(caller, port):
    done = caller("login").run("ssh", "-O", "forward", "-R", f"0:localhost:{port}", "box.co")
    assert exchange(int(done.stdout)) == answer_to(SENT)


def test_stdio_is_forwarded_and_logged(host, caller, port):
    assert caller("login").run("ssh", "-W", f"localhost:{port}", "box.co", input="hi").stdout == answer_to(b"hi")
    assert any(each.get("name") == "login" and each["args"].get("port") == port for each in host.audit())


@pytest.mark.parametrize("is_forward", [False, True], ids=["a command", "-W"])
def test_ssh_gets_no_further_ahead_the_longer_a_slow_reader_reads(caller, is_forward):
    sent, megabyte = [], bytes(1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as server:
        at = server.getsockname()[1]
        words = ["-W", f"localhost:{at}", "box.co"] if is_forward else ["box.co", f"cat > /dev/tcp/127.0.0.1/{at}"]
        user = caller("login")
        with subprocess.Popen(user.argv("ssh", *words), env=user.env, stdin=subprocess.PIPE, bufsize=0) as ssh:

            def send():
                with suppress(OSError, ValueError):
                    while True:
                        sent.append(ssh.stdin.write(megabyte))

            threading.Thread(target=send, daemon=True).start()
            with server.accept()[0] as reader:
                for _ in range(200):
                    reader.recv(len(megabyte), socket.MSG_WAITALL)
                    time.sleep(0.01)
                ahead = len(sent) - 200
                ssh.kill()
    assert ahead < 80


def test_a_port_that_is_not_listed_is_refused_with_the_line_that_permits_it(caller, port):
    alone = ("ssh", "-S", "none", "-o", "ExitOnForwardFailure=yes")
    done = caller("guest").run(*alone, "-W", f"localhost:{port}", "box.co")
    assert (done.returncode, done.stdout) == (255, "") and f"--forward {port}" in done.stderr
    done = caller("guest").run(*alone, "-N", "-R", f"{(at := free_port())}:localhost:{port}", "box.co")
    assert done.returncode == 255 and f"--listen {at}" in done.stderr


def test_through_a_relay(port, tmp_path):
    yaml = "permissions: {bash: true}\n"
    with (
        RelayProcess() as relay,
        Host(tmp_path / "project", tmp_path / "owner", "--relay", relay.url, "--relay-only", yaml=yaml) as host,
    ):
        relay.wait_until_listed(host.address)
        user = SshUser(tmp_path / "user", host, "--relay", relay.url)
        host.co("trust", "add", user.address)
        plant(user.home, {"a.txt": "by the relay"})
        with user.share("shared", cwd=user.home) as ssh:
            try:
                wait_for((user.home / "shared").exists, "ssh to connect")
                assert user.run("scp", "a.txt", "box.co:").returncode == 0
                assert user.run("ssh", "-tt", "box.co", "cat a.txt").stdout == "by the relay"
                user.run("ssh", "-O", "forward", "-L", f"{(at := free_port())}:localhost:{port}", "box.co")
                assert exchange(at) == answer_to(SENT)
            finally:
                ssh.terminate()
