"""git under a running host, in a repository that holds a secret and a login."""

import os
import subprocess
from collections import namedtuple

import pytest

from connectonion import address
from support.hosts import Host

pytestmark = pytest.mark.xdist_group("git")

Ran = namedtuple("Ran", "exit_code stdout stderr")

SETUP = """
git init -q; git config user.name a; git config user.email a; git remote add origin https://me:CANARY@example.invalid/a
echo TOKEN=CANARY-old > .env; echo A=1 > .env.test; echo one > app.py
mkdir conf; echo TOKEN=CANARY-same > conf/same.env
git add .; git commit -qm First; echo two >> app.py; git commit -qam Second
echo TOKEN=CANARY-staged > .env; git add .env; echo B=2 >> .env.test
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("git").resolve()
    (root / "project").mkdir()
    subprocess.run(["bash", "-ec", SETUP], cwd=root / "project", env={"PATH": os.environ["PATH"]}, check=True)
    with Host(root / "project", root / "home") as host:
        host.root = root
        yield host


def test_a_guest_uses_git_and_sees_no_secret(host):
    keys = address.load_or_create(host.root / "alice/.co")
    assert host.co("trust", "add", keys["address"], "--name", "alice").returncode == 0
    remote = host.connect(keys=keys)

    def run(command):
        result = remote.call("bash", command=command)
        assert "CANARY" not in result.text, command
        return Ran(result.exit_code, (result.stdout or b"").decode(), (result.stderr or b"").decode())

    assert run("git show HEAD~1:.env").exit_code != 0
    assert "https://***@example.invalid/a" in run("git remote -v").stdout
    log = run("git log -p")
    assert log.exit_code == 0 and "+two" in log.stdout and "+A=1" in log.stdout
    assert log.stderr == "co: git log skipped 2 secrets: .env, conf/same.env\n"
    diff = run("git diff")
    assert (diff.exit_code, diff.stderr) == (0, "") and "+B=2" in diff.stdout
    staged = run("git diff --cached --exit-code")
    assert (staged.exit_code, staged.stdout, staged.stderr) == (1, "", "co: git diff skipped 1 secret: .env\n")
    assert run("git diff --quiet HEAD conf").exit_code == 0
    assert run("git diff --name-only HEAD").stdout == ".env\n.env.test\n"
    assert run("git status -suno").stdout == "M  .env\n M .env.test\n"
    assert run("git config --get user.name").stdout == "a\n"


LARGE_FILES = """
git init -q; git config user.name a; git config user.email a; git lfs install --local; git lfs track '*.bin'
seq 99999 > same.bin; seq 5 > changed.bin; seq 7 > pointer.bin; touch empty.bin; git add .gitattributes *.bin
git commit -qm First; git show :pointer.bin > pointer.bin; git add pointer.bin
seq 6 > changed.bin; touch -d tomorrow *.bin
"""


def test_a_file_of_git_lfs_shows_as_modified_only_if_it_is(start_host):
    host, lines = start_host(), "git status -suno; git diff"
    subprocess.run(["bash", "-ec", LARGE_FILES], cwd=host.project, check=True)
    seen = []
    for name, options in {"guest": [], "reader": ["--role", "reader"]}.items():
        keys = address.load_or_create(host.home / name / ".co")
        host.co("trust", "add", keys["address"], *options)
        remote = host.connect(keys=keys)
        seen.append(remote.call("bash", command=lines).text)
    expected = subprocess.check_output(lines, shell=True, cwd=host.project, text=True)
    assert seen == [expected, expected] and expected.startswith(" M changed.bin\ndiff")
    assert remote.call("bash", command="git archive HEAD same.bin | tar xO | wc -l").text == "99999\n"
    own = "git init -q ~/own; cd ~/own; git lfs track a; echo a > a; git add a; find .git/lfs/objects -type f | wc -l"
    assert remote.call("bash", command=own).text.endswith("\n1\n")
