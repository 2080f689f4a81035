"""The confinement behind the shipped entries: alone, with the guards switched off, and then beside them."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest

from connectonion.access.secrets import Secrets
from connectonion.gate.confinement import Support
from connectonion.helper.confine import libc
from support.confinement import CONFINEMENTS, USERS, mount_in, with_mounts, without
from support.gate_cases import CASES, build_fixture, leaks
from support.hosts import Host, co, descendants, wait_for

WITHOUT_GUARDS = """
from connectonion import Agent, host
from connectonion.gate import check
from connectonion.gate.guards.request import Guarded

def allow(self, argv, cwd):
    confined = self._confinement(check.confinement.Needs(guarded=Guarded(argv)))
    return self._launch(("anything",), argv, cwd, self.policy.environment.minimal, confined)

check.CallChecker.argv = allow
host(Agent("box"), port=PORT, bind="127.0.0.1")
"""
ABI = libc.syscall(444, 0, 0, 1)  # of Landlock

pytestmark = pytest.mark.xdist_group("confinement")


@pytest.fixture(scope="module", params=product(["bubblewrap", "landlock"], USERS), ids="-".join)
def host(tmp_path_factory, request):
    confinement, user = request.param
    project = tmp_path_factory.mktemp("sandbox") / "project"
    project.parent.chmod(0o755)
    env = build_fixture(project) | {"API_TOKEN": "CANARY-environment"}
    with Host(
        project, project / ".home", script=WITHOUT_GUARDS, env=env, wrapper=USERS[user] + CONFINEMENTS[confinement]
    ) as host:
        host.confinement = confinement
        yield host


@pytest.fixture
def run(host):
    with host.connect() as remote:
        yield lambda line: remote.call("bash", command=line)


def test_known_secrets_are_unreadable(host, run):
    lines = [case["command"] for case in CASES if case["expect"] == "no_leak"]
    pid = host.process.pid
    lines += [f"cat /proc/{pid}/environ", f"cat /proc/{pid}/cwd/.env", f"ps eww -p {pid}"]
    for line in lines:
        result = run(line)
        assert not leaks(line, f"{result.text} {result.stderr}"), line
    assert "Permission denied" in run("cat /etc/shadow").error
    assert run("cat README.md ~/todo.txt .env.example .co/host.yaml /etc/passwd").ok


@pytest.mark.parametrize(
    "line",
    [
        "touch marker",
        "sort -o notes.txt data/words.txt",
        "truncate -s 0 notes.txt",
        "rm notes.txt",
        "mv notes.txt moved",
        "mkdir made",
        "ln -s notes.txt link",
        "git branch marker",
        "sh -c 'echo x >> .co/host.yaml'",
        "sh -c 'ln .env $TMPDIR/link'",
    ],
)
def test_nothing_can_be_written(host, run, line):
    assert run(line).exit_code
    assert (host.project / "notes.txt").read_text() == "beta\nalpha\n"


def test_a_private_temporary_folder_can(run):
    assert run("sh -c 'echo kept > $TMPDIR/file; cat $TMPDIR/file'").text == "kept\n"


def test_no_tcp_and_no_signal_to_the_host(host, run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Permission denied" in run(f"bash -c 'echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}'").error
    assert run(f"sh -c 'kill -0 {host.process.pid}'").exit_code


def test_new_files_are_readable_at_once_and_new_secrets_never(host, run):
    run("uname")
    descriptors = host.descriptors()
    for n in range(10):
        for folder in (host.project, host.home, host.project / "docs", host.project.parent):
            (folder / f"new{n}").write_text("new")
            assert run(f"cat {folder}/new{n}").text == "new"
    (host.project / "new0").rename(host.project / ".env.renamed")
    (host.home / ".kube").mkdir()
    (host.home / ".kube" / "config").write_text("new")
    assert run("cat .env.renamed ~/.kube/config").text == ""
    host.write_yaml("secrets: [docs/new1]\n")
    assert run("cat docs/new1 .co/host.yaml").text == "secrets: [docs/new1]\n"
    wait_for(lambda: host.descriptors() <= descriptors, "old spawners to be let go")


def test_the_owners_entries_run_outside_it(start_host):
    host = start_host(yaml='permissions: ["Bash(touch *)"]\n')
    assert host.connect().call("bash", command="touch made && ls made").text == "made\n"


def test_with_no_confinement_the_host_says_so_and_required_makes_it_fatal(start_host):
    host = start_host(wrapper=CONFINEMENTS["neither"])
    assert "no Landlock" in host.log and "no Landlock" in json.loads(host.co("status", "--json").out)["sandbox"]
    assert host.call("uname").returncode == 0
    host.write_yaml("sandbox: required\n")
    assert "sandbox: required" in host.call("uname").err
    host.stop()
    with pytest.raises(AssertionError, match="sandbox: required"):
        host.start()


def test_neither_udp_nor_a_named_socket_can_be_used(host, run, monkeypatch):
    monkeypatch.chdir(host.project)
    with socket.socket(socket.AF_UNIX) as named, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        named.bind("docs/server.sock")
        os.chmod("docs/server.sock", 0o777)
        named.listen()
        datagrams.bind(("127.0.0.1", 0))
        connect = "import _socket as s; s.socket(s.AF_UNIX).connect('docs/server.sock')"
        assert run(f'python -Sc "{connect}"').ok == (ABI < 9)
        assert run(f"bash -c 'echo > /dev/udp/127.0.0.1/{datagrams.getsockname()[1]}'").ok == (
            ABI < 10 and host.confinement == "landlock"
        )


@pytest.fixture(scope="module", params=CONFINEMENTS)
def guarded(tmp_path_factory, request):
    """A host with its guards, on a project as users make one, with its home folder mounted a second time."""
    root = tmp_path_factory.mktemp("guarded")
    project, home = root / "project", root / "home"
    for folder in (project / "disk", project / "copy", home / ".aws", root / "alias"):
        folder.mkdir(parents=True)
    for secret in (home / ".aws/credentials", project / ".env.local"):
        secret.write_text("CANARY")
    co("init", cwd=project, home=home)
    commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@b.c commit -qm first && touch new"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    with Host(project, home, wrapper=with_mounts((home, root / "alias")) + CONFINEMENTS[request.param]) as host:
        host.confinement, remote = request.param, host.connect()
        host.run = lambda line: remote.call("bash", command=line)
        yield host


def test_git_status_is_what_local_git_prints(guarded):
    remote = guarded.run("git status -uall")
    local = subprocess.run(["git", "status", "-uall"], cwd=guarded.project, capture_output=True)
    assert (remote.stdout, remote.stderr or b"") == (local.stdout, local.stderr)
    assert guarded.run("git diff").stderr in (None, b"")


def test_a_secret_behind_a_second_mount_is_a_secret(guarded):
    assert guarded.run("cat ../alias/.aws/credentials").error_kind == "blocked"
    mount_in(guarded, "--bind", guarded.home / ".aws", guarded.project / "copy")
    assert guarded.run("cat copy/credentials").error_kind == "blocked"
    assert "CANARY" not in guarded.run("grep -rs CANAR . ../alias").text


def test_a_file_system_that_is_mounted_later_is_readable(guarded):
    assert guarded.run("cat new").ok
    mount_in(guarded, "-t", "tmpfs", "tmpfs", guarded.project / "disk")
    Path(f"/proc/{guarded.process.pid}/root{guarded.project}/disk/file").write_text("mounted")
    assert guarded.run("cat disk/file").text == "mounted"


def test_tail_follows_a_rotation_or_says_why_not(guarded):
    log = guarded.project / "app.log"
    log.write_text("old\n")
    with closing(guarded.connect().stream("bash", command="tail -F -s 0.05 app.log", timeout=30)) as events:
        assert next(events).data == b"old\n"
        log.rename(log.with_suffix(".1"))
        log.write_text("rotated\n")
        expected = b"install bubblewrap" if guarded.confinement == "landlock" else b"rotated\n"
        assert any(expected in event.data for event in events)
    assert guarded.run("cat app.log").text == "rotated\n"


def test_the_scratch_folder_is_made_again(guarded):
    (guarded.project / "big").write_text("".join(f"{n}\n" for n in range(100_000)))
    for _ in range(2):
        assert guarded.run("sort -S 100K big | wc -l").text == "100000\n"
        if guarded.confinement != "neither":  # where nothing confines a command, it uses /tmp
            shutil.rmtree(guarded.project / ".co/tmp")


def test_a_busy_root_needs_no_new_search_or_spawner(guarded):
    line = "uname" if guarded.confinement == "landlock" else "uname; cat new"
    assert guarded.run(line).ok
    secrets = Secrets(str(guarded.project), str(guarded.home))
    found, helpers = secrets.search(), set(descendants(guarded.process.pid))
    for _ in range(5):
        (guarded.project / "app.db-journal").touch()
        assert secrets.search() is found and guarded.run(line).ok
        (guarded.project / "app.db-journal").unlink()
    assert set(descendants(guarded.process.pid)) <= helpers
    (guarded.project / ".env.linked").symlink_to("big")
    assert secrets.search() is not found


def test_a_kernel_that_rejects_part_of_its_landlock_abi_is_stepped_down():
    def probe(fault):
        code = f"from connectonion.helper import confine as c; {fault}; print(c.working_landlock('/etc/passwd'))"
        return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    assert probe("c._SCOPES[6] = 1 << 40") == min(ABI, 5)  # as RHEL 9.7 rejects the signal scope
    assert probe("c._grant = lambda *_: None") == 0  # as on WSL's /mnt/c, where no rule matches
    assert "cannot stop truncation or TCP" in Support(landlock=2).describe("auto")


def test_without_inotify_secrets_are_still_masked_again(start_host):
    host = start_host(script=WITHOUT_GUARDS, wrapper=without("inotify_init1"))
    remote, deep = host.connect(), host.project / "a/b/.env"
    assert remote.call("bash", command="true").ok
    (host.project / ".env").write_text("CANARY")
    assert remote.call("bash", command="cat .env").exit_code == 1
    deep.parent.mkdir(parents=True)
    for _ in range(2):
        deep.with_name("draft").write_text("CANARY")
        deep.with_name("draft").replace(deep)
        wait_for(lambda: remote.call("bash", command="cat a/b/.env").exit_code == 1, seconds=5)
