"""The second wall, with the guards switched off: every command is allowed, and runs behind the wall."""

import json
import socket
from itertools import product

import pytest

from support.gate_cases import CASES, build_fixture
from support.hosts import Host, wait_for
from support.walls import USERS, WALLS

WITHOUT_GUARDS = """
from connectonion import Agent, host
from connectonion.gate import check

def allow(self, argv, cwd):
    return self._launch(("anything",), argv, cwd, self.policy.environment.minimal, "wall")

check.CallChecker.argv = allow
host(Agent("box"), port=PORT, bind="127.0.0.1")
"""

pytestmark = pytest.mark.xdist_group("walls")


@pytest.fixture(scope="module", params=product(["bubblewrap", "landlock"], USERS), ids="-".join)
def host(tmp_path_factory, request):
    wall, user = request.param
    project = tmp_path_factory.mktemp("sandbox") / "project"
    env = build_fixture(project) | {"API_TOKEN": "CANARY-environment"}
    with Host(project, project / ".home", script=WITHOUT_GUARDS, env=env, wrapper=USERS[user] + WALLS[wall]) as host:
        host.wall = wall
        yield host


@pytest.fixture
def run(host):
    with host.connect() as remote:
        yield lambda line: remote.call("bash", command=line)


def test_known_secrets_are_unreadable(host, run):
    lines = [case["command"] for case in CASES if case["expect"] == "no_leak"]
    lines += [f"cat /proc/{host.process.pid}/environ", "sh -c 'cat /proc/*/environ /proc/*/cwd/.env'", "ps axeww"]
    for line in lines:
        result = run(line)
        seen = f"{result.text} {result.stderr}"
        if host.wall == "landlock":  # these two lie deeper, where only the guards and bubblewrap reach
            seen = seen.replace("CANARY-prod", "").replace("CANARY-staging", "")
        assert "CANARY" not in seen, line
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


def test_with_neither_wall_the_host_says_so_and_required_makes_it_fatal(start_host):
    host = start_host(wrapper=WALLS["neither"])
    assert "no Landlock" in host.log and "no Landlock" in json.loads(host.co("status", "--json").out)["sandbox"]
    assert host.call("uname").returncode == 0
    host.write_yaml("sandbox: required\n")
    assert "sandbox: required" in host.call("uname").err
    host.stop()
    with pytest.raises(AssertionError, match="sandbox: required"):
        host.start()
