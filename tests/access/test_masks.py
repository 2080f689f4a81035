"""Masks as a shell that writes in place meets them: what they are, and how they follow the owner's changes."""

import itertools
import json
import resource
import stat
import subprocess
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from support.confinement import CONFINEMENTS
from support.hosts import CO, Host, descendants, is_alive, wait_for

pytestmark = pytest.mark.xdist_group("masks")
BASH = {"bash": {"allowed": True, "sandbox": True}}
COMMIT = "git -c user.name=a -c user.email=a@b.c commit -qm a"


def settings(**more):
    return json.dumps({"write": ["."], "permissions": BASH, **more})


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("masks")
    host = Host(root / "project", root / "home", yaml=settings())
    host.sh = lambda line: subprocess.run(line, shell=True, cwd=host.project, check=True)
    host.sh(f"echo CANARY > .env && echo .env > .gitignore && git init -q && git add .gitignore && {COMMIT}")
    with host:
        remote = host.connect()
        host.run = lambda line: remote.call("bash", command=line)
        yield host


@pytest.fixture(autouse=True)
def default_settings(host):
    host.write_yaml(settings())


def test_a_mask_is_a_plain_file_that_nothing_else_touches(host, tmp_path):
    before = host.run("stat -c '%F %s %y' .env").text
    assert before.startswith("regular empty file 0 ")
    assert host.run("echo x > /dev/null; stat -c '%F %s %y' .env").text == before
    (tmp_path / ".env").write_text("mine")
    rsh = f"{CO} rsh --url {host.url}"
    pulled = subprocess.run(
        ["rsync", "-a", "-e", rsh, f"{host.address}:./", tmp_path], env=host.env, capture_output=True
    )
    assert pulled.returncode == 23 and (tmp_path / ".gitignore").exists()
    assert stat.S_ISREG((tmp_path / ".env").lstat().st_mode) and (tmp_path / ".env").read_text() == "mine"


@pytest.mark.parametrize("line", ["diff -r old new", "cmp old/id_rsa new/id_rsa"])
def test_a_shell_never_finds_two_secrets_equal(host, line):
    host.sh("for side in old new; do mkdir -p $side && echo CANARY $side > $side/id_rsa; done")
    result = host.run(line)
    host.sh("rm -r old new")
    assert result.exit_code == 2 and "id_rsa: Permission denied" in result.text + (result.error or "")


@pytest.mark.parametrize("temporary", [".env.py.part", "env.py.tfstate"])
def test_a_mask_does_not_follow_a_file_to_a_public_name(host, temporary):
    host.sh(f"echo text > {temporary}")
    assert not host.run(f"cat {temporary}").ok
    host.sh(f"mv {temporary} env.py")
    assert host.run("cat env.py").text == "text\n"


def test_a_file_that_the_tools_write_is_readable_whatever_its_name(host):
    remote = host.connect()
    for number in range(5):
        assert remote.call("write", path="env.py", content=f"{number}\n").ok
        assert host.run("cat env.py").text == f"{number}\n"


def test_tracked_test_files_work_and_history_goes_while_it_holds_a_secret(host):
    host.sh("mkdir -p tests && echo 1 > .env.test && echo 2 > tests/.env")
    assert not host.run("echo kept > /tmp/state; cat .env.test").ok
    host.sh(f"git add -f .env.test tests/.env && {COMMIT} && echo 3 >> .env.test")
    assert host.run("cat tests/.env && git diff | tail -n 1").text == "2\n+3\n"

    host.sh(f"echo CANARY-key > id_rsa && git add id_rsa && {COMMIT}")
    for line in ("git log", "git diff", "git status 2>&1 | head", "echo 'git describe' | sh; true"):
        assert host.run(line).stderr.endswith(b"If that is harmless: co allow --public id_rsa\n"), line
    assert host.run("echo git").stderr == b""
    assert "co allow --public id_rsa" in host.co("tools", host.address).out
    assert host.co("allow", "--public", "id_rsa").returncode == 0
    assert host.run("git show HEAD:id_rsa && cat id_rsa /tmp/state").text == "CANARY-key\nCANARY-key\nkept\n"
    assert not host.run("touch .git/hooks/pre-commit").ok
    host.sh("git reset -q --hard HEAD~1 && git reflog expire --expire=now --all && git gc -q --prune=now")


def test_a_login_in_gits_settings_is_left_out(host):
    host.sh("git remote add origin https://me:CANARY@git.example/a.git")
    result = host.run("git remote -v; cat .git/config")
    assert "git.example/a.git" in result.text and "CANARY" not in result.text
    host.sh("git remote set-url origin https://git.example/b.git")
    assert "git.example/b.git" in host.run("git remote -v").text


def test_a_pasted_edit_rule_makes_its_paths_unwritable(host):
    host.sh("mkdir -p docs lib/deep && touch docs/a lib/deep/uv.lock lib/free")
    rules = ["Edit(./docs/**)", "Write(*.lock)", "Edit(.github/workflows/**)", "Edit(deploy/*)"]
    host.write_yaml(settings(permissions=BASH | {"deny": rules}))
    remote = host.connect()
    for path in ("docs/a", "docs/new", "lib/deep/uv.lock"):
        assert not host.run(f"echo x > {path}").ok, path
        assert remote.call("write", path=path, content="x").error_kind == "blocked", path
    assert not host.run("mv docs old || mv lib/deep lib/old").ok
    assert host.run("echo x > lib/free").ok
    for folder in (".github/workflows", "deploy", "deploy"):  # which are missing, at first and once more
        assert not host.run(f"mkdir -p {folder} && echo x > {folder}/new").ok, folder
        host.sh(f"rmdir {folder}")


def test_a_repository_that_the_caller_made_is_its_own(host):
    assert host.run("git init -q made && git clone -q made build/deps/copy").ok
    host.sh("git init -q owners")
    assert host.run(f"cd made && touch a && git add a && {COMMIT}").ok
    assert host.run("rm -rf made build").ok
    for repository in ("owners", "."):
        assert not host.run(f"touch {repository}/.git/hooks/pre-commit").ok
    host.sh("rm -rf owners")


def test_a_caller_can_make_use_and_remove_a_virtualenv_named_dot_env(host):
    slowly = "mkdir -p app/.env; sleep .2; mkdir app/.env/lib; sleep .2; python3 -m venv --without-pip app/.env"
    assert host.run(slowly).ok
    assert host.run("app/.env/bin/python -c 'print(1)' && rm -r app").text == "1\n"


def test_a_caller_can_delete_its_repository_however_slowly(host):
    """Half a repository cannot be searched, and one that stays so is hidden."""
    for name in ("deleted", "damaged"):
        assert host.run(f"git init -q {name} && cd {name} && echo text > a && git add a && {COMMIT}").ok
    slowly = "for each in HEAD index hooks objects refs; do rm -r deleted/.git/$each; touch nudge$each; sleep .02; done"
    assert host.run(f"{slowly}; rm -r deleted nudge*").ok
    host.sh("rm damaged/.git/HEAD && echo bad > damaged/.git/index")
    assert not host.run("ls damaged/.git/objects").ok
    host.sh("rm -rf damaged")


def test_allow_read_adds_to_what_each_caller_could_read(start_host, tmp_path):
    host = start_host()
    for path in (host.project / ".env", host.project / "own", tmp_path / "added", host.home / "other"):
        path.write_text("text\n")

    def readable(*who):
        paths = ("own", tmp_path / "added", host.home / "other")
        return [host.co("check", *who, f"cat {path}").returncode == 0 for path in paths]

    assert readable("--for", "guest") == [True, False, False]
    assert host.co("allow", "--read", tmp_path).returncode == 0
    assert (readable("--for", "guest"), readable()) == ([True, True, False], [True, True, True])
    assert host.co("check", "--for", "guest", "ls /var").returncode == 0

    refused = host.co("allow", "--role", "coder", "--read", ".env")
    assert refused.returncode == 2 and "co allow --public .env" in refused.err
    assert "cannot be made public" in host.co("allow", "--public", ".co/keys").err


def test_a_bubblewrap_that_cannot_run_is_as_none(start_host):
    host = start_host(yaml="read: [.]\nwrite: [uploads]\n", wrapper=CONFINEMENTS["landlock"])
    (host.project / "notes.txt").write_text("notes\n")
    assert host.co("check", "cat notes.txt").out == "allowed by Bash(cat *)\n"
    assert host.call("cat notes.txt").out == "notes\n"


def test_a_mask_that_cannot_be_placed_ends_the_sandbox(start_host):
    host = start_host(yaml=settings())
    remote = host.connect()
    assert remote.call("bash", command="true").ok
    [keeper] = [
        pid for pid in descendants(host.process.pid) if b"view.keeper" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    with closing(remote.stream("bash", command="echo; until [ -e go ]; do sleep 0.01; done; cat .env")) as events:
        next(events)
        resource.prlimit(keeper, resource.RLIMIT_NOFILE, (4, 4))  # so it can open no file to put a mask on
        (host.project / ".env").write_text("CANARY")
        wait_for(lambda: not is_alive(keeper))
        (host.project / "go").touch()
        [result] = events
    assert not result.ok and ".env could not be protected" in result.error


@pytest.mark.parametrize("churn", ["install", "save"])
def test_secrets_that_keep_appearing_stop_no_call_and_end_no_process(host, churn):
    stop, folder = threading.Event(), host.project / churn
    folder.mkdir()

    def write_secrets():
        for number in itertools.count():
            (folder / "new").write_text("CANARY")
            (folder / "new").rename(folder / (f"{number}.env" if churn == "install" else "terraform.tfstate"))
            if stop.wait(0.002):
                return

    assert host.run("sleep 60 >/dev/null 2>&1 & echo $! > /tmp/pid").ok
    writer = threading.Thread(target=write_secrets)
    writer.start()
    try:
        results = [host.run(f"cat {churn}/0.env; kill -0 $(cat /tmp/pid) && echo alive") for _ in range(3)]
    finally:
        stop.set()
        writer.join()
        host.sh(f"rm -r {churn}")
    assert all("alive" in result.text and "CANARY" not in result.text for result in results), results


def test_a_command_ends_the_hosts_rest_so_that_a_new_secret_is_masked_while_it_runs(start_host):
    script = (
        "import sys; del sys.path[0]\n"  # or the project would be read-only
        "from connectonion.view import pool; pool._REST_SECONDS = 1000\n"
        "from connectonion import Agent, host; host(Agent('a'), port=PORT, bind='127.0.0.1', relay_url=None)"
    )
    host = start_host(yaml=settings(), script=script)
    remote = host.connect()
    assert remote.call("bash", command="for each in 1; do true; done").ok
    for name in "abc":  # with no command running, the search for one of these is followed by a rest
        (host.project / name).touch()
        time.sleep(0.1)
    line = "echo CANARY > .env && while cat .env > /dev/null; do sleep 0.02; done"
    assert remote.call("bash", command=line, timeout=20).ok
