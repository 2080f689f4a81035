"""Real rsync and git through `co rsh`, under narrow entries and for a sandboxed caller."""

import os
import subprocess
from pathlib import Path

import pytest

from connectonion import address
from support.hosts import CO, Host, co
from support.trees import contents, plant

pytestmark = pytest.mark.xdist_group("rsh")

YAML = """
roles:
  narrow:
    defaults: false
    permissions:
      - Bash(rsync --server *)
      - Bash(git-receive-pack narrow/app.git)
      - Bash(git-upload-pack narrow/app.git)
      - Bash(sh *)
  coder: {draft: false}
  confined:
    defaults: false
    write: [confined]
    permissions:
      "Bash(rsync --server *)": {allowed: true, sandbox: true}
      "Bash(git-receive-pack *)": {allowed: true, sandbox: true}
      "Bash(git-upload-pack *)": {allowed: true, sandbox: true}
"""
ROLES = ["narrow", "confined", "coder"]
TREE = {"a.txt": "a", "b c.txt": "b", "deep/big": os.urandom(3_000_000), "link": Path("a.txt")}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("rsh")
    for role in ROLES:
        subprocess.run(["git", "init", "-q", "--bare", "-b", "main", root / "project" / role / "app.git"], check=True)
    with Host(root / "project", root / "home", yaml=YAML) as host:
        for role in ROLES:
            host.co("trust", "add", address.load_or_create(root / role / ".co")["address"], "--role", role)
            co("remote", "add", "box", host.address, "--url", host.url, home=root / role)
        yield host


def shell(host, role, line, cwd, **options):
    """Type a line as the caller who has that role."""
    who = {f"GIT_{whose}_{what}": "t@t" for whose in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    env = os.environ | who | {"HOME": str(host.project.parent / role), "GIT_SSH_COMMAND": "co rsh"}
    env |= {"RSYNC_RSH": "co rsh", "PATH": f"{os.path.dirname(CO)}:{env['PATH']}"}
    return subprocess.run(
        ["bash", "-ec", line], cwd=cwd, env=env, capture_output=True, text=True, timeout=100, **options
    )


@pytest.mark.parametrize("role", ROLES)
def test_rsync_with_a_space_a_tilde_and_a_glob(host, role, tmp_path):
    plant(tmp_path / "site", TREE)
    line = f"""
        rsync -a site/ 'me@box:{role}/my site/'
        rsync -az 'box:{role}/my site/' back/
        rsync 'box:{role}/my site/*.txt' globbed/
    """
    done = shell(host, role, line, tmp_path)
    assert done.returncode == 0, done.stderr
    assert contents(host.project / role / "my site") == contents(tmp_path / "back") == contents(tmp_path / "site")
    assert contents(tmp_path / "globbed") == {"a.txt": "a", "b c.txt": "b"}
    done = shell(host, role, f"rsync site/a.txt 'box:~/{role}.txt'; rsync 'box:~/{role}.txt' from-home", tmp_path)
    assert (done.returncode == 0) == (tmp_path / "from-home").exists() == (role != "confined")
    assert (host.home / f"{role}.txt").exists() == (role == "narrow")  # a sandbox has a home of its own


@pytest.mark.parametrize("target", ["box:/tmp/", "box:/var/tmp/f", "box:confined/../../f", "-s box:/tmp/"])
def test_an_upload_into_a_folder_that_nobody_can_see_is_an_error(host, tmp_path, target):
    done = shell(host, "confined", f"rsync f {target}", plant(tmp_path, {"f": "f"}))
    assert done.returncode != 0 and "co allow --write PATH" in done.stderr


@pytest.mark.parametrize("role", ROLES)
def test_git_push_clone_and_fetch(host, role, tmp_path):
    plant(tmp_path / "work", TREE)
    line = f"""
        git -C work init -q -b main && git -C work add . && git -C work commit -qm one
        git -C work push -q git@box:{role}/app.git main
        git clone -q box:{role}/app.git clone
        git -C work commit -qm two --allow-empty && git -C work push -q box:{role}/app.git main
        git -C clone fetch -q && git -C clone log --format=%s origin/main
    """
    done = shell(host, role, line, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "two\none\n", "")
    assert (tmp_path / "clone/deep/big").read_bytes() == TREE["deep/big"]


def test_entries_and_the_sandbox_bound_them(host, tmp_path):
    plant(tmp_path, {"f": "f"})
    done = shell(host, "narrow", "git clone box:coder/app.git", tmp_path)
    assert done.returncode != 0 and "`git-upload-pack coder/app.git` matches no entry" in done.stderr
    done = shell(host, "confined", "rsync f box:narrow/", tmp_path)
    assert "Read-only file system" in done.stderr and not (host.project / "narrow/f").exists()


@pytest.mark.parametrize(
    ("words", "code", "output"),
    [
        ("box sh -c \"'cat; exit 3'\"", 3, "input"),
        ("-l me box -l me -- sh -c \"'echo \\$#'\" zero 'one two'", 0, "2\n"),
        ("-n box sh -c cat", 0, ""),
        ("-o BatchMode=yes -oPort=22 -p22 -Txaq -C -4 box -6 -p 2222 sh -c cat", 0, "input"),
        ("box -qn sh -c \"'cat; echo \\$0'\" -t", 0, "-t\n"),
        ("box id", 126, ""),
        ("box", 2, ""),
        ("box,box sh -c true", 2, ""),
    ],
)
def test_it_takes_ssh_s_arguments(host, tmp_path, words, code, output):
    done = shell(host, "narrow", f"co rsh {words}", tmp_path, input="input")
    assert (done.returncode, done.stdout) == (code, output), done.stderr


@pytest.mark.parametrize("words", ["-t box sh", "-L 80:localhost:80 box sh", "box -i key sh", "-qv box sh", "-G box"])
def test_any_other_option_points_to_ssh_config(host, tmp_path, words):
    done = shell(host, "narrow", f"co rsh {words}", tmp_path, input="echo ran")
    assert (done.returncode, done.stdout) == (2, "") and "co ssh-config" in done.stderr
