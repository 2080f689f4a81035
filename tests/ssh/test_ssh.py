"""Real ssh, Ansible and Fabric through `co ssh-config`, with no sshd."""

import asyncio
import os
import socket
import subprocess
import sys
import termios
from contextlib import contextmanager
from pathlib import Path

import asyncssh
import pytest

from support.hosts import CO, co, descendants, is_alive, wait_for
from support.proxy import Proxy
from support.relays import free_port
from support.ssh import SshUser
from support.trees import plant

pytestmark = pytest.mark.xdist_group("ssh")


def test_a_command_has_its_streams_and_its_exit_code(host, caller):
    text = os.urandom(2_000_000).hex()
    done = caller("login").run("ssh", "me@box.co", "cat; echo oops >&2; exit 3", input=text)
    assert (done.returncode, done.stdout == text, done.stderr) == (3, True, "oops\n")
    assert caller("login").run("ssh", "box.co", input="echo $((6 * 7)); pwd").stdout == f"42\n{host.project}\n"
    assert caller("login").run("ssh", "box.co", "head -c 2", input=text).stdout == text[:2]


def test_a_line_is_never_taken_for_an_option_of_bash(caller):
    done = caller("login").run("ssh", "box.co", "--", "--version")
    assert done.returncode == 127 and "--version: command not found" in done.stderr


def test_a_command_ends_when_nobody_reads_its_output(caller):
    user = caller("login")
    argv = user.argv("ssh", "box.co", "echo $$; exec yes")
    with subprocess.Popen(argv, env=user.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:
        command = int(ssh.stdout.readline())
        ssh.stdout.close()
        try:
            assert ssh.wait(30) == 141
        finally:
            ssh.kill()
    wait_for(lambda: not is_alive(command), "the command to end")


def test_the_whitelist_and_the_log_apply(host, caller):
    guest = caller("guest")
    assert guest.run("ssh", "box.co", "cat", "README").stdout == "hello\n"
    done = guest.run("ssh", "box.co", "touch made")
    assert done.returncode == 126 and "`touch made` matches no entry" in done.stderr
    [record] = [each for each in host.audit() if each["args"] == {"command": "touch made"}]
    assert (record["caller"], record["decision"]) == (guest.address, "blocked")
    done = guest.run("ssh", "-tt", "box.co", "cat README")
    assert done.returncode == 126 and "not under a terminal" in done.stderr
    assert guest.run("ssh", "-s", "box.co", "netconf").returncode == 255


class Screen:
    def __init__(self, fd, ssh):
        self.fd, self.ssh, self.shown = fd, ssh, b""

    def expect(self, text):
        while text.encode() not in self.shown:
            self.shown += os.read(self.fd, 4096)

    def type(self, keys):
        os.write(self.fd, keys.encode())


@contextmanager
def on_a_terminal(user, *words):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    argv = ["setsid", "--ctty", *user.argv("ssh", *words)]
    with subprocess.Popen(argv, env=user.env | {"TERM": "vt100"}, stdin=theirs, stdout=theirs, stderr=theirs) as ssh:
        os.close(theirs)
        try:
            yield Screen(ours, ssh)
        finally:
            ssh.kill()
            os.close(ours)


def test_a_terminal_is_resized_and_outlasts_a_lost_link(host, tmp_path):
    with Proxy(host.port) as link:
        user = SshUser(tmp_path, host, "--url", f"ws://127.0.0.1:{link.port}")
        host.co("trust", "add", user.address, "--role", "login")
        with on_a_terminal(user, "box.co") as screen:
            screen.type("kept=$((6 * 7)); echo $TERM $(stty size)\n")
            screen.expect("vt100 30 100")
            link.cut()
            screen.expect("reconnecting")
            termios.tcsetwinsize(screen.fd, (40, 120))
            screen.type("until [ \"$(stty size)\" = '40 120' ]; do sleep .05; done; echo still $kept; exit 5\n")
            screen.expect("still 42")
            assert screen.ssh.wait(30) == 5


def test_the_proxy_listens_nowhere_and_ends_with_ssh(host, caller):
    user = caller("login")
    with on_a_terminal(user, "-S", "none", "-t", "box.co", "echo pid $$ is up; exec sleep 600") as screen:
        screen.expect(" is up")
        [proxy] = descendants(screen.ssh.pid)
        sockets = {os.readlink(fd) for fd in Path(f"/proc/{proxy}/fd").iterdir()}
        unix = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
        tcp = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
        assert [row[3] for row in tcp if f"socket:[{row[9]}]" in sockets] == ["01"]  # its connection to the host
        assert {len(row) for row in unix if f"socket:[{row[6]}]" in sockets} == {7}  # none has a name
    command = int(screen.shown.split(b"pid ")[1].split()[0])
    wait_for(lambda: not is_alive(proxy) and not is_alive(command), "both to end")
    assert (user.home / ".co/ssh").stat().st_mode & 0o077 == 0


def test_the_proxy_works_on_one_socket_as_libssh_starts_it(caller):
    user, data = caller("login"), os.urandom(3_000_000)
    ours, theirs = socket.socketpair()
    with (
        ours,
        subprocess.Popen([CO, "ssh-config", "--proxy", "box"], env=user.env, stdin=theirs, stdout=theirs) as proxy,
    ):
        theirs.close()

        async def copied():
            async with asyncssh.connect("box.invalid", sock=ours, known_hosts=None, config=None) as connection:
                return (await connection.run("cat", input=data, encoding=None)).stdout

        assert asyncio.run(copied()) == data
        assert proxy.wait(30) == 0


def test_the_proxy_says_that_it_is_not_for_people_to_run(caller):
    command = [CO, "ssh-config", "--proxy", "box"]
    done = subprocess.run(command, env=caller("login").env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "is for ssh to start" in done.stderr


def test_ssh_is_told_why_it_cannot_connect(host, tmp_path):
    user = SshUser(tmp_path, host)
    done = user.run("ssh", "box.co", "true")
    assert done.returncode == 255 and "co trust" in done.stderr
    co("remote", "add", "box", host.address, "--url", f"ws://127.0.0.1:{free_port()}", home=tmp_path)
    done = user.run("ssh", "-N", "box.co")
    assert done.returncode == 255 and "Connection refused" in done.stderr


def test_the_block_captures_no_other_name(host, private_home):
    assert "no remote is saved" in co("ssh-config").err
    for name in ("box", "hf"):
        co("remote", "add", name, host.address, "--url", host.url)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", private_home / "server"], check=True)
    plant(private_home, {".ssh/known_hosts": f"hf.co {(private_home / 'server.pub').read_text()}"})
    subprocess.run(["ssh-keygen", "-H", "-f", private_home / ".ssh/known_hosts"], check=True, capture_output=True)
    with open(private_home / ".ssh/known_hosts", "a") as file:
        file.write("torn\n")
    printed = co("ssh-config")
    assert "hf is left out" in printed.err
    (private_home / "config").write_text(f"Host earlier\n  Port 2{printed.out}")

    def settings(name):  # which connects to nothing
        return subprocess.check_output(["ssh", "-TG", "-F", private_home / "config", name], text=True)

    assert f"proxycommand {CO} " in settings("box.co") and ".invalid\n" in settings("box.co")
    for name in ("hf.co", "example.co", "www.box.co", "box.com", "box", "earlier"):
        assert "proxycommand" not in settings(name) and "hostkeyalias" not in settings(name)


PLAY = """
- hosts: all
  gather_facts: false
  tasks:
    - copy: {content: "TOKEN=1", dest: "{{ folder }}/app.env", mode: "0600"}
"""


def test_ansible(caller, tmp_path):
    user = caller("login")
    plant(tmp_path, {"play.yaml": PLAY})
    options = subprocess.list2cmdline(user.argv("ssh")[1:])
    env = user.env | {"ANSIBLE_SSH_ARGS": options, "ANSIBLE_SSH_TRANSFER_METHOD": "sftp"}
    variables = f"folder={tmp_path} ansible_python_interpreter={sys.executable} ansible_remote_tmp={tmp_path}/tmp"
    argv = ["ansible-playbook", "-i", "box.co,", "-e", variables, "play.yaml"]
    done = subprocess.run(argv, cwd=tmp_path, env=env, input="", capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "changed=1" in done.stdout, done.stdout + done.stderr
    assert (tmp_path / "app.env").read_text() == "TOKEN=1"


FABRIC = """
from fabric import Connection
with Connection("box.co") as box:
    box.put("sent", "fabric.txt")
    box.get("fabric.txt", "back")
    print(box.run("exit 4", warn=True).exited, box.run("tty", pty=True, hide=True).stdout[:8])
"""


def test_fabric(host, caller):
    user = caller("login")
    plant(user.home, {"sent": "by Fabric"})
    argv = [sys.executable, "-c", FABRIC]
    done = subprocess.run(argv, cwd=user.home, env=user.env, input="", capture_output=True, text=True, timeout=100)
    assert done.stdout == "4 /dev/pts\n", done.stderr
    assert (host.project / "fabric.txt").read_text() == (user.home / "back").read_text() == "by Fabric"
