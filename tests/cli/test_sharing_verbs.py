"""Every verb through the sharing process's workers, beside the same verb in a process of its own."""

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from connectonion.cli.procfs import standing_of
from connectonion.state import remotes
from support.drafts import Owned, contents
from support.hosts import CO, Host, descendants, is_alive, wait_for
from support.proxy import Proxy
from support.sharing import sharing_processes

pytestmark = pytest.mark.xdist_group("sharing-verbs")
both_launchers = pytest.mark.parametrize("launcher", [CO, f"{CO}-python"], ids=["native", "python"])
YAML = 'write: [.]\npermissions:\n  "Bash(sh *)": {allowed: true, tty: true}\n  write: true\n'
SLEEPER = "sh -c 'echo $$; exec sleep 100'"
SLEEPS_IN_A_WORKER = ("call", "--out", "/dev/null", "box", "sh -c 'echo $$ >&2; exec sleep 100'")

# Each line with its exit code. It runs in an empty folder, and WAY differs between the two runs.
LINES = {
    "co rsh -l me box \"sh -c 'cat; echo oops >&2; exit 3'\" < ../notes": 3,
    "echo piped | co rsh box cat": 0,
    "timeout 20 co rsh box cat < /dev/null": 0,
    "timeout 20 co call -i --out saved box wc -c < /dev/null": 0,
    "co rsh box 'sh -c yes' | head -1; exit ${PIPESTATUS[0]}": 141,
    "co call --out saved box echo hi": 0,
    "co call --out saved box \"sh -c 'echo part; exit 4'\"": 4,
    "co call --job $WAY box cat < ../notes": 0,
    "co job attach box $WAY": 0,
    "co job remove box $WAY && co job list box": 0,
    "echo typed | co call -t box \"sh -c 'read line; echo $line $TERM'\" | tail -1": 0,
    "TERM=vt52 co call -n -t box \"sh -c 'echo \\$TERM'\"": 0,
    "co call --fold box,twin cat < ../notes": 0,
    "co call --in nobody box pwd": 126,
    "co cp ../notes box:sent && mkdir below && cd below && co cp box:sent got": 0,
    "co cp missing box:": 1,
    "co tools box": 0,
    "co tools nowhere": 2,
    "co tools box > /dev/full": 1,
    "co shell box": 126,
    "co forward box 0:localhost:9 -R nonsense": 2,
    "co --on box check sh -c true": 0,
    "co --on box status": 0,
    "co cp --help": 0,
    "echo hello | co ask box -": 1,
    "co ask box again": 1,
}
# These connect for themselves, or start a process of their own.
OTHER_LINES = {
    "co cp <(echo streamed) box:piped && co cp box:piped /dev/stdout": 0,
    "umask 077; co cp box:sent private": 0,
}


class User:
    def __init__(self, host, proxy, folder):
        self.host, self.proxy, self.folder = host, proxy, folder
        self.env = {**host.env, "CO_SHARE": "1", "TERM": "xterm", "PATH": f"{Path(CO).parent}:{os.environ['PATH']}"}

    def start(self, *command, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, **{"env": self.env, "cwd": self.folder, **streams, **options})

    def run(self, line, way="shared"):
        """Its exit code, its output, and the files that it left."""
        (folder := self.folder / way).mkdir()
        env = self.env | {"WAY": way, "CO_SHARE": "0" if way == "direct" else "1"}
        process = self.start("bash", "-c", line, env=env, cwd=folder)
        out, err = process.communicate(timeout=60)
        files = {p.relative_to(folder): (p.stat().st_mode, p.read_bytes()) for p in folder.rglob("*") if p.is_file()}
        shutil.rmtree(folder)
        return process.returncode, out, err.replace(os.fsencode(folder), b"."), files

    def workers(self):
        """The first descendant only makes them."""
        return [pid for process in sharing_processes(self.host.home) for pid in descendants(process)[1:]]


@pytest.fixture(scope="module")
def shared_user(tmp_path_factory):
    project, home, folder = map(tmp_path_factory.mktemp, ("project", "home", "work"))
    (folder / "notes").write_text("one\ntwo\n")
    with Host(project, home, yaml=YAML) as host, Proxy(host.port) as proxy, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        for name in ("box", "twin"):
            remotes.save(remotes.SavedRemote(name, host.address, (proxy.url,)))
        patch.undo()
        yield User(host, proxy, folder)
        shutil.rmtree(home / ".co" / "share", ignore_errors=True)


@pytest.fixture
def user(shared_user):
    assert shared_user.run("co call box,twin pwd && co rsh box pwd")[0] == 0
    return shared_user


def test_each_verb_does_what_it_does_in_a_process_of_its_own(user):
    workers, connections = user.workers(), user.proxy.connections
    shared = {line: user.run(line) for line in LINES}
    assert (user.workers(), user.proxy.connections) == (workers, connections)
    shared |= {line: user.run(line) for line in OTHER_LINES}
    for line, code in (LINES | OTHER_LINES).items():
        assert (line, shared[line]) == (line, user.run(line, "direct"))
        assert shared[line][0] == code, (line, shared[line])


def test_a_local_verb_remembers_nothing_from_the_last(user):
    """It runs in a new worker, which sees the files and the machine as they are then."""
    line = "co init . > /dev/null 2>&1; mkdir bin; ln -s $(which co bash) bin; {}; rm -r .co bin"
    steps = "co check 'cat a' && touch .env && ln -s .env a; co check 'cat a'; rm a .env"
    statuses = "for path in $PATH $PWD/bin; do PATH=$path co status | grep ^sandbox; done"
    workers = user.workers()
    shared, direct = (user.run(line.format(f"{steps}; {statuses}"), way) for way in ("shared", "direct"))
    allowed, refused, with_bubblewrap, without = shared[1].decode().splitlines()
    assert allowed.startswith("allowed") and "secret" in refused and with_bubblewrap != without
    assert shared == direct and user.workers() == workers
    makers = (descendants(process)[0] for process in sharing_processes(user.host.home))
    assert any("_yaml" in Path(f"/proc/{pid}/maps").read_text() for pid in makers)  # so the verbs did go that way


def test_a_draft_is_applied_by_a_worker_which_sees_a_new_secret(user, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(user.host.home))
    owner = Owned(tmp_path / "project", {"a.txt": "a\n", "b.txt": "b\n"})
    owner.coder().sh("echo mine | tee -a a.txt b.txt")
    steps = "co draft diff agent --stat | tail -1 && ln -s b.txt .env && co draft apply agent"
    code, out, err, _ = user.run(f"cd {owner.path} && co draft log agent > /dev/null && {steps}")
    assert code == 1 and b"2 files" in out and b"changed since your last diff" in err
    assert user.run(f"cd {owner.path} && co draft diff agent > /dev/null && co draft apply agent")[0] == 0
    assert contents(owner.path) == {"a.txt": (b"a\nmine\n", False), "b.txt": (b"b\n", False), ".env": "b.txt"}
    makers = (descendants(process)[0] for process in sharing_processes(user.host.home))
    assert any("pydantic_core" in Path(f"/proc/{pid}/maps").read_text() for pid in makers)  # so it did go that way


def test_a_worker_keeps_no_stream_thread_or_folder_of_its_verbs(user):
    def held():
        folders = [os.readlink(f"/proc/{pid}/cwd") for pid in user.workers()]
        return folders, [len(os.listdir(f"/proc/{pid}/{kind}")) for pid in user.workers() for kind in ("task", "fd")]

    wait_for(lambda: set(held()[0]) == {"/"})
    before, (quiet, writer) = held(), os.pipe()
    for words in (
        ["call", "-i", "--out", "/dev/null", "box", "pwd"],
        ["call", "-t", "box", "sh -c :"],
        ["call", "box,twin", "pwd"],
    ):
        assert user.start(CO, *words, stdin=quiet).communicate(timeout=30)[1] == b""
    assert user.run("co tools box | :; co --on box status | :")[0] == 0
    os.close(quiet)
    with pytest.raises(BrokenPipeError), open(writer, "wb", buffering=0) as unread:
        unread.write(b"for whoever comes next")
    wait_for(lambda: held() == before, "the verbs to be forgotten")


@both_launchers
def test_a_signal_or_the_callers_death_ends_the_verb(user, launcher):
    for number, code in ((signal.SIGINT, 130), (signal.SIGHUP, 129), (signal.SIGKILL, -9)):
        process = user.start(launcher, *SLEEPS_IN_A_WORKER)
        remote_pid = int(process.stderr.readline())
        process.send_signal(number)
        assert (process.communicate(timeout=30), process.returncode) == ((b"", b""), code)
        wait_for(lambda pid=remote_pid: not is_alive(pid), "the remote command to end")
    # This verb catches no SIGTERM, so it dies of it.
    process = user.start(launcher, "call", "--job", Path(launcher).name, "box", SLEEPER)
    process.stdout.readline()
    attached = user.start(launcher, "job", "attach", "box", Path(launcher).name)
    attached.stdout.readline()
    attached.terminate()
    process.send_signal(signal.SIGINT)
    assert (attached.wait(30), process.wait(30)) == (-signal.SIGTERM, 130)
    assert b"co job attach box" in process.stderr.read()


def test_one_ssh_after_another_uses_one_worker_and_its_connection(user):
    ssh = "co ssh-config > config && ssh -F config box.co"
    assert user.run(f"{ssh} true")[0] == 0
    workers, connections = user.workers(), user.proxy.connections
    for number in range(3):
        wait_for(lambda: {os.readlink(f"/proc/{pid}/cwd") for pid in user.workers()} == {"/"}, "the proxy to end")
        assert user.run(f"echo {number} | ({ssh} \"sh -c 'cat; exit 3'\")")[:2] == (3, b"%d\n" % number)
    assert (user.workers(), user.proxy.connections) == (workers, connections)


def test_a_forward_runs_beside_other_verbs_and_frees_its_port(user):
    forward = user.start(CO, "forward", "box", "-L", f"0:localhost:{user.proxy.port}")
    port = int(re.search(rb":(\d+)", forward.stdout.readline())[1])
    assert user.run(f"co call --out page --url ws://127.0.0.1:{port} box echo hi")[3][Path("page")][1] == b"hi\n"
    forward.terminate()
    assert forward.wait(30) == 143
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_the_death_of_the_sharing_process_ends_its_workers_and_their_verbs(user):
    process = user.start(CO, *SLEEPS_IN_A_WORKER)
    pids = [int(process.stderr.readline()), *user.workers()]
    for pid in sharing_processes(user.host.home):
        os.kill(pid, signal.SIGKILL)
    assert b"outcome is unknown" in process.communicate(timeout=30)[1] and process.returncode == 255
    wait_for(lambda: not any(map(is_alive, pids)), "the workers and the remote command to end")


def test_a_worker_lends_no_connection_that_was_made_with_another_key(user):
    key = user.host.home / ".co" / "keys" / "agent.key"
    own, lines = key.read_bytes(), ("co tools box", "co call box,twin pwd")
    assert [user.run(line)[0] for line in lines] == [0, 0]
    key.write_bytes(os.urandom(32))
    try:
        assert [user.run(line)[0] for line in lines] == [255, 255]
    finally:
        key.write_bytes(own)


def test_a_stopped_caller_stops_its_worker_and_its_death_then_ends_it(user):
    def stopped():
        return [pid for pid in user.workers() if standing_of(pid).is_stopped]

    process = user.start(CO, *SLEEPS_IN_A_WORKER)
    remote_pid = int(process.stderr.readline())
    process.send_signal(signal.SIGSTOP)
    [worker] = wait_for(stopped, "the worker to stop")
    process.kill()
    wait_for(lambda: not is_alive(worker) and not is_alive(remote_pid), "the worker and the remote command to end")


@pytest.mark.parametrize("wrapper", ["nice", "setpriv --no-new-privs"])
def test_a_caller_that_is_held_back_or_confined_borrows_no_worker(user, wrapper):
    connections = user.proxy.connections
    assert user.run(f"{wrapper} co tools box && {wrapper} co tools box")[0] == 0
    assert user.proxy.connections == connections + 2


@both_launchers
def test_job_control_and_resizes_reach_a_verb(user, launcher):
    master, slave = os.openpty()
    shown = bytearray()

    def after(keys, expected):
        def has_come():
            while select.select([master], [], [], 0)[0]:
                shown.extend(os.read(master, 4096))
            return expected.encode() in shown

        shown.clear()
        os.write(master, keys.encode())
        wait_for(has_come, expected)

    connections = user.proxy.connections
    shell = user.start("setsid", "--ctty", "bash", "--norc", "-ib", stdin=slave, stdout=slave, stderr=slave)
    try:
        after(f"{launcher} rsh box \"sh -c 'echo \\$((6*7)); exec tr -d x'\" \n", "42")
        after("\x1a", "Stopped")
        after("echo $((7*7))\n", "49")
        after("bg\n", "&")
        after("sleep 0.5\necho $((8*8))\n", "64")  # typed ahead, for the verb to steal if it could
        after("jobs -l\n", "tty input")
        after("fg\n", "tr -d")
        after("1x2x3\n\x04", "123")
        after("echo code $?\n", "code 0")
        watch = 'trap \\"stty size; exit\\" WINCH; echo \\$((9*9)); while sleep 0.05; do :; done'
        after(f"{launcher} call -t box \"sh -c '{watch}'\"; echo code $?\n", "81")
        termios.tcsetwinsize(master, (33, 111))
        after("", "code 0")
        assert (b"33 111" in shown, user.proxy.connections) == (True, connections)
    finally:
        os.close(master)
        os.close(slave)
        with suppress(subprocess.TimeoutExpired):
            shell.wait(10)
        shell.kill()
