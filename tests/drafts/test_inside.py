"""A draft as its caller's sandbox shows it, and `--in`, by which an admin tries the work there."""

import json
import subprocess
import time

import pytest

from connectonion import address
from support.hosts import Host, co, wait_for

pytestmark = pytest.mark.xdist_group("inside")
YAML = """
roles:
  frontend: {extends: coder, write: [src], read: [., data]}
permissions:
  "Bash(touch by-owner-entry)": {allowed: true, callers: [agent]}
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    root = tmp_path_factory.mktemp("inside")
    project = root / "project"
    for name, text in {
        "src/app.py": "old\n",
        ".gitignore": "data\n.env\n",
        "data/rows": "1\n",
        "data/.env": "CANARY",
    }.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    commit = "git init -q && git add -A && git -c user.name=a -c user.email=a@b.c commit -qm first"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    with Host(project, root / "home", yaml=YAML) as host:
        yield host


def admit(host, name, role, *options):
    keys = address.generate()
    assert host.co("trust", "add", keys["address"], "--name", name, "--role", role, *options).returncode == 0
    remote = host.connect(keys=keys)
    return lambda line: remote.call("bash", command=line)


def test_a_coder_owns_all_that_it_makes_and_changes_nothing_of_the_owners(host, tmp_path):
    run = admit(host, "agent", "coder")
    steps = "echo new > src/app.py && git commit -qam change && echo mine > .env && git init -q sub && cat .env"
    assert run(steps).text == "mine\n"
    assert (
        run("echo scratch > /tmp/note; cat .env && rm -r .env sub && git log --format=%an -1").text == "mine\nagent\n"
    )
    assert (host.project / "src/app.py").read_text() == "old\n"
    assert "+new" in run("co draft diff").text
    assert "fresh.txt:new" in run("echo new > fresh.txt").text + run("co --version; grep -r new .").text
    assert run("touch by-owner-entry").ok and (host.project / "by-owner-entry").exists()

    assert host.call("cat src/app.py /tmp/note", options=["--in", "agent"]).out == "new\nscratch\n"
    assert host.call("cat src/app.py", options=["--in", "agent", "--job", "try"]).out == "new\n"
    assert host.call("cat src/app.py").out == "old\n"
    assert host.co("cp", "--in", "agent", f"{host.address}:src/app.py", tmp_path / "copy").returncode == 0
    assert (tmp_path / "copy").read_text() == "new\n"
    assert {record["in"] for record in host.audit()} == {None, "agent"}


def test_a_narrower_write_bounds_a_draft_and_an_ignored_path_shows_read_only(host):
    run = admit(host, "narrow", "frontend")
    assert run("echo new > src/b.py && cat data/rows").text == "1\n"
    for line in ("touch top", "echo 2 >> data/rows", "cat data/.env"):
        result = run(line)
        assert not result.ok and "CANARY" not in result.text, line

    assert run("git switch -qc work && git add src && git commit -qm narrow && echo more >> src/b.py").ok
    assert run("git stash -q && git stash pop -q && git log -1 --format=%s").text == "narrow\n"
    assert "1 commit" in host.co("draft", "fetch", "narrow").err
    assert "runs as you" not in host.co("allow", "Bash(make)", "--for", "narrow").err  # it runs in the real project


def test_a_command_of_the_hosts_that_is_typed_in_a_shell_says_how_to_send_it(host):
    run = admit(host, "typist", "coder")
    for words in ("draft diff --stat", "sandbox restart"):
        result = run(f"PYTHONPATH=/.sandbox python3 -m connectonion {words} 2>&1")
        assert result.exit_code == 2 and f"co call HOST co {words}" in result.text
    assert "required: NAME. See" in host.co("draft", "diff").err


def test_only_an_admin_gets_in_and_an_expired_callers_work_can_be_tried(host, tmp_path):
    run = admit(host, "brief", "coder")
    assert run("echo late > late.txt").ok
    [row] = [row for row in json.loads(host.co("trust", "list", "--json").out) if row["name"] == "brief"]
    assert host.co("trust", "add", row["address"], "--expires", "1s").returncode == 0
    wait_for(lambda: not run("true").ok)
    inside = ["--in", "brief"]
    assert host.call("(sleep 30 > /dev/null 2>&1 &); cat late.txt", options=inside).out == "late\n"
    time.sleep(0.3)  # the host looks at who may keep a sandbox ten times a second
    assert host.call("pgrep sleep", options=inside).returncode == 0

    assert host.call("true", options=["--in", "nobody"]).returncode == 126
    guest = address.load_or_create(tmp_path / ".co")
    host.co("trust", "add", guest["address"])
    refused = co("call", "--url", host.url, *inside, host.address, "cat late.txt", home=tmp_path)
    assert refused.returncode == 126 and "only the owner and admins" in refused.err
