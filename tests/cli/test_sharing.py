"""Shared connections, through both launchers. A proxy in front of the host counts the connections."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import connectonion
from connectonion import address
from connectonion.client import pool
from connectonion.client.call import CallHandle, new_request
from connectonion.client.discovery import Destination
from connectonion.state import remotes
from support.hosts import CO, is_alive, wait_for
from support.proxy import Proxy
from support.sharing import sharing_processes

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
both_launchers = pytest.mark.parametrize("user", [CO, f"{CO}-python"], ids=["native", "python"], indirect=True)


class User:
    """The box's owner, in a home of their own, with the box saved as `box` behind the proxy."""

    def __init__(self, launcher, home, proxy):
        self.launcher, self.home, self.proxy, self.folder = launcher, home, proxy, home / ".co" / "share"

    def start(self, *words, env=None, wrapper=(), **options):
        options = {"stdin": subprocess.DEVNULL, "cwd": self.home, **PIPES, **options}
        return subprocess.Popen([*wrapper, self.launcher, "call", *words], env=os.environ | (env or {}), **options)

    def call(self, *words, input=b"", **options):
        process = self.start(*words, stdin=subprocess.PIPE, **options)
        out, err = process.communicate(input, 60)
        return process.returncode, out, err

    def ping(self, **options):
        assert self.call("box", "echo", "hi", **options) == (0, b"hi\n", b"")

    def sleeper(self, **options):
        """A running call, and the pid of its remote command."""
        process = self.start("box", "sh -c 'echo $$; exec sleep 100'", **options)
        return process, int(process.stdout.readline())

    def processes(self):
        return sharing_processes(self.home)


@pytest.fixture
def user(request, box, private_home, monkeypatch):
    monkeypatch.delenv("CO_SHARE")
    address.save(box.keys, private_home / ".co")
    with Proxy(box.port) as proxy:
        remotes.save(remotes.SavedRemote("box", box.address, (proxy.url,)))
        user = User(getattr(request, "param", CO), private_home, proxy)
        yield user
        shutil.rmtree(user.folder, ignore_errors=True)


def test_the_launcher_under_test_is_native():
    assert Path(CO).read_bytes().startswith(b"\x7fELF")


@both_launchers
def test_a_shared_call_gives_what_a_direct_one_does(user):
    calls = [
        ["box", "sh -c 'printf data; printf careful >&2; exit 3'"],
        ["box", "sh", "-c", 'printf "[%s]" "$@"', "sh", "a  b", "", "--", os.fsdecode(b"\xff")],
        ["box", "touch é"],
        ["-i", "box", "cat"],
        ["--timeout", "0.2", "box", "sleep 9"],
        ["--tool", "fail", "box"],
        ["--tool", "picture", "box"],
        ["--nope", "box", "ls"],
    ]
    stdin = os.urandom(5 << 20)
    shared = [user.call(*words, input=stdin) for words in calls]
    assert json.loads(user.call("--json", "box", "echo hi")[1])["text"] == "hi\n"
    assert user.proxy.connections == 1
    assert (user.home / "screenshot.png").read_bytes().startswith(b"\x89PNG")
    assert [code for code, *_ in shared] == [3, 0, 126, 0, 124, 1, 0, 2]
    (user.home / "screenshot.png").unlink()
    assert shared == [user.call(*words, input=stdin, env={"CO_SHARE": "0"}) for words in calls]
    assert user.proxy.connections == len(calls)
    with open("/dev/full", "wb") as full:
        assert user.call("box", "pwd", stdout=full) == (1, None, b"co: [Errno 28] No space left on device\n")


@both_launchers
def test_a_signal_or_the_callers_death_ends_the_remote_command(user):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        process, remote_pid = user.sleeper(wrapper=["env", "--block-signal"])
        process.send_signal(number)
        assert (process.communicate(timeout=30), process.returncode) == ((b"", b""), 128 + number)
        assert not is_alive(remote_pid)
    process, remote_pid = user.sleeper(wrapper=["nohup"])
    process.send_signal(signal.SIGHUP)
    user.ping()
    assert is_alive(remote_pid)
    process.kill()
    wait_for(lambda: not is_alive(remote_pid), "the remote command to end")
    assert (process.communicate(timeout=30), user.proxy.connections) == ((b"", b""), 1)


def test_a_closed_stdout_ends_the_call(user):
    process, remote_pid = user.sleeper()
    process.stdout.close()
    assert (process.wait(30), is_alive(remote_pid)) == (141, False)


def test_a_slow_reader_delays_no_other_call_and_its_stream_is_let_go(user):
    slow = user.start("box", "sh -c 'echo $$; exec cat /dev/zero'")
    remote_pid = int(slow.stdout.readline())
    assert user.call("box", "sh -c 'head -c 20000000 /dev/zero'")[:2] == (0, bytes(20_000_000))
    slow.kill()
    hang_up = select.poll()
    hang_up.register(slow.stdout, 0)
    assert hang_up.poll(30_000)
    wait_for(lambda: not is_alive(remote_pid), "the remote command to end")
    assert user.proxy.connections == 1


def test_a_stopped_caller_writes_nothing_to_its_terminal(user):
    screen, terminal = pty.openpty()
    process = user.start("-i", "box", "cat", stdin=subprocess.PIPE, stdout=terminal, bufsize=0)
    process.stdin.write(b"one")
    assert os.read(screen, 100) == b"one"
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    process.stdin.write(b"two")
    assert not select.select([screen], [], [], 0.3)[0]
    process.send_signal(signal.SIGCONT)
    assert os.read(screen, 100) == b"two"
    assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 0)


def test_twenty_first_calls_start_one_process_which_holds_nothing_and_leaves_with_its_socket(user):
    inherited, kept_open = os.pipe()
    calls = [user.start("box", "echo", str(n), pass_fds=[kept_open]) for n in range(20)]
    os.close(kept_open)
    assert [call.communicate(timeout=100) for call in calls] == [(b"%d\n" % n, b"") for n in range(20)]
    assert os.read(inherited, 1) == b""
    [pid] = user.processes()
    assert Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0") == b"co: sharing connections"
    assert (os.readlink(f"/proc/{pid}/cwd"), user.folder.stat().st_mode & 0o777) == ("/", 0o700)
    shutil.rmtree(user.folder)
    wait_for(lambda: not is_alive(pid), "the process to leave")


def test_a_scripts_calls_share_its_pipe_and_leave_no_thread_or_descriptor_behind(user):
    def counts():
        return [len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("task", "fd")]

    user.ping()
    [pid] = user.processes()
    threads, descriptors = counts()
    script = 'for n in $(seq 20); do "$0" "$@" echo $n; done; for n in $(seq 20); do "$0" "$@" "$SLOW" & done; wait'
    assert user.call("box", wrapper=["sh", "-c", script], env={"SLOW": "sh -c 'sleep 0.2'"}) == (
        0,
        b"".join(b"%d\n" % n for n in range(1, 21)),
        b"",
    )
    wait_for(lambda: counts()[0] <= threads + 2 and counts()[1] <= descriptors, "the calls to be forgotten")
    user.ping()
    assert user.proxy.connections == 1


def test_the_process_leaves_when_idle(user):
    brief = "from connectonion.client import pool; pool.IDLE_SECONDS = 0.5; from connectonion.cli.launcher import main"
    done = subprocess.run([sys.executable, "-c", f"{brief}; main()", "call", "box", "echo hi"], **PIPES)
    assert (done.stdout, user.folder.exists()) == (b"hi\n", True)
    wait_for(lambda: os.listdir(user.folder) == ["lock"], "the process to leave")


@both_launchers
def test_a_killed_process_fails_its_calls_once_and_is_replaced(user):
    process, remote_pid = user.sleeper()
    os.kill(*user.processes(), signal.SIGKILL)
    assert b"outcome is unknown" in process.communicate(timeout=30)[1] and process.returncode == 255
    wait_for(lambda: not is_alive(remote_pid), "the remote command to end")
    user.ping()
    user.ping()
    assert user.proxy.connections == 2


@both_launchers
def test_a_stopped_process_delays_no_call_timeout_or_signal(user):
    user.ping()
    [pid] = user.processes()
    os.kill(pid, signal.SIGSTOP)
    user.ping()
    assert user.proxy.connections == 1
    late = user.start("--timeout", "0.5", "box", "sh -c 'echo; exec sleep 100'")
    late.stdout.readline()
    os.kill(pid, signal.SIGSTOP)
    assert late.wait(30) == 124
    process, remote_pid = user.sleeper()
    os.kill(pid, signal.SIGSTOP)
    process.terminate()
    assert (process.wait(30), is_alive(remote_pid)) == (143, False)


def test_a_change_of_key_route_or_proxy_gets_no_stale_connection(user, box):
    user.ping()
    with Proxy(box.port) as other, Proxy(box.port, http_connect=True) as web_proxy:
        assert user.call("--url", other.url, "box", "pwd")[0] == 0
        remotes.save(remotes.SavedRemote("box", box.address, (other.url,)))
        user.ping()
        assert (user.proxy.connections, other.connections) == (1, 2)
        remotes.save(remotes.SavedRemote("box", box.address, ("ws://box.invalid:1",)))
        user.ping(env={"http_proxy": f"127.0.0.1:{web_proxy.port}"})
        assert user.call("box", "pwd", env={"http_proxy": "127.0.0.1:1"})[0] == 255
    remotes.save(remotes.SavedRemote("box", box.address, (user.proxy.url,)))
    user.ping()
    (user.home / ".co" / "keys" / "agent.key").write_bytes(os.urandom(32))
    assert user.call("box", "pwd")[0] == 255


def test_files_that_were_long_unchanged_are_still_looked_at_for_each_call(user, box):
    def settle():
        time.sleep(0.05)  # a file that has only just changed is never remembered
        user.ping()

    with remotes.joining(box.keys):
        remotes.save(remotes.SavedRemote("box", box.address, (user.proxy.url,), key=box.keys["address"]))
    settle()
    remotes.set_default_relay("ws://127.0.0.1:1")
    settle()
    assert user.proxy.connections == 2
    Path(remotes.key_path_for(remotes.find("box"))).write_text(address.to_text(address.generate()))
    assert user.call("box", "pwd")[0] == 255
    remotes.remove("box")
    assert user.call("box", "pwd")[0] == 2


def test_an_upgrade_gets_a_new_process(user, tmp_path):
    package = tmp_path / "connectonion"
    package.mkdir()
    (package / "__init__.py").write_text(f"__version__ = '1'; __path__ = {connectonion.__path__!r}")
    for _ in range(2):
        user.ping(env={"PYTHONPATH": str(tmp_path)})
    (package / "__init__.py").write_text(f"__version__ = '2.0'; __path__ = {connectonion.__path__!r}")
    user.ping(env={"PYTHONPATH": str(tmp_path)})
    assert (user.proxy.connections, len(user.processes())) == (2, 2)


def test_where_it_must_not_or_cannot_start_the_call_goes_directly(user, box):
    user.ping(env={"CO_KEY": address.to_text(box.keys)})
    assert not user.folder.exists()
    user.folder.touch()
    user.ping()
    user.folder.unlink()
    assert (user.proxy.connections, user.processes()) == (2, [])


def test_a_command_that_a_host_started_is_not_served_by_its_owners_process(user):
    user.ping()
    user.ping(wrapper=["prlimit", "--locks=0"])  # that is its mark
    assert (user.proxy.connections, len(user.processes())) == (2, 2)


@both_launchers
def test_odd_streams(user):
    user.ping()
    user.ping(wrapper=["sh", "-c", '"$@" <&-', "sh"])


def test_only_a_caller_that_can_write_in_the_users_folder_is_served(user):
    user.ping()
    [path] = user.folder.glob("*.sock")
    script = """
import os, socket, sys
for proof, flags in (("lock", os.O_RDWR), ("lock", os.O_RDONLY), ("lock", os.O_PATH), ("/dev/null", os.O_RDWR)):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        control.connect(sys.argv[1])
        socket.send_fds(control, [f"{sys.argv[2]}\\0call\\0box\\0pwd".encode()], [os.open(proof, flags)])
        print(len(control.recv(1)), end="")
"""
    command = [sys.executable, "-c", script, path, Path(CO).resolve().parent]
    assert subprocess.check_output(command, cwd=user.folder, env=os.environ) == b"1000"


def test_the_sandbox_does_not_show_the_socket(user, start_host):
    user.ping()
    [path] = user.folder.glob("*.sock")
    (user.home / "seen").touch()
    host = start_host(yaml='read: [".", "~"]\npermissions:\n  bash: {allowed: true, sandbox: true}\n')
    looks = f"for file in {user.home}/seen {path}; do test -e $file; echo $?; done"
    assert host.connect().call("bash", command=looks).text == "0\n1\n"


def test_a_link_that_died_in_silence_gets_no_call_and_a_live_one_is_kept(box, monkeypatch):
    monkeypatch.setattr(pool, "_PING_SECONDS", 0)
    connections = pool.ConnectionPool()

    def call():
        destination = Destination(box.address, keys=box.keys, urls=[proxy.url])
        with connections.shared(destination, destination.fingerprint()) as connector:
            assert CallHandle(connector, new_request("add", {"a": 1}, 30)).wait().ok
            return connector.live_driver

    with Proxy(box.port) as proxy:
        first = call()
        first.heard_at = heard_at = time.time() - 1
        connections.maintain()
        wait_for(lambda: first.heard_at > heard_at, "the answer to a ping")
        assert call() is first
        first.heard_at -= 60  # as after a suspend
        assert call() is not first
        connections.maintain()
        assert first.closed_by_caller
