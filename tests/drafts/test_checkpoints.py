"""`co draft log`, `restore` and `update`."""

import json
import os
import subprocess

import pytest

from support.drafts import Owned, cases, contents, numbered
from support.hosts import CO

FILES = {"a.txt": numbered("a"), "b.txt": numbered("b"), ".gitignore": "*.log\nnode_modules\n", "node_modules/x.js": ""}


@pytest.fixture
def owner(tmp_path):
    return Owned(tmp_path, FILES)


@pytest.fixture
def agent(owner):
    return owner.coder()


def log_of(owner):
    return json.loads(owner.draft("log", "agent", "--json").out)


@cases(
    "damage",
    [
        "find . -mindepth 1 -delete",
        "git switch -q main; git branch -qD fix; git reflog expire --expire=now --all; git prune; touch junk",
        "rm -r a.txt new .git; mkfifo a.txt; ln -s /tmp new; ln -s /tmp .git",
        "git stash -qu; git switch -q main; echo other >> a.txt; git commit -qam Other; ! git rebase fix",
        "echo '[broken' > .git/config; echo x > a.txt",
    ],
)
def test_restore_brings_back_files_branches_and_commits(owner, agent, damage):
    agent.sh("git switch -qc fix; echo 1 >> a.txt; git commit -qam One; git tag t; mkdir new; echo 2 > new/file")
    state = "git status --short --branch; git log --format=%H --branches --tags; git branch; git config user.name"
    files, before, inode = contents(agent.files), agent.sh(state), agent.files.stat().st_ino
    id = owner.checkpoint()
    agent.sh(damage)
    damaged = contents(agent.files)
    owner.draft("restore", "agent", id)
    assert (contents(agent.files), agent.sh(state), agent.files.stat().st_ino) == (files, before, inode)

    newest, *older = log_of(owner)
    assert [row["id"] for row in older] == [id, "1"] and newest["time"].endswith("Z")
    owner.draft("restore", "agent", newest["id"])
    assert contents(agent.files) == damaged | {"node_modules/x.js": (b"", False)}


def test_restore_undoes_a_chmod_that_locks_the_host_out(owner, agent):
    agent.sh("mkdir -p in/ner; echo x | tee in/ner/a a.txt")
    files, id = contents(agent.files), owner.checkpoint()
    agent.sh("echo y | tee in/ner/a a.txt; chmod 0 in/ner/a in/ner in a.txt .git/objects .git .")
    unprivileged = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    subprocess.run([*unprivileged, CO, "draft", "restore", "agent", id], cwd=owner.path, check=True)
    assert contents(agent.files) == files and agent.sh("git status --short") == " M a.txt\n?? in/\n"


def test_restore_leaves_the_files_that_no_diff_covers(owner, agent):
    agent.sh("echo x | tee build.log .env node_modules/x.js")
    files = contents(agent.files)
    owner.draft("restore", "agent", "1")
    assert contents(agent.files) == files
    assert "no checkpoint '9'" in owner.draft("restore", "agent", "9", code=2).err


def test_the_oldest_checkpoints_go_and_free_their_room(owner, agent):
    owner.configure(yaml="limits: {draft_checkpoints: 2}")
    for n in range(4):
        agent.sh(f"head -c 1M /dev/urandom > big; echo {n} > n; git add n; git commit -qm {n}")
        with owner.opened() as draft:
            draft.checkpoint("quiet")
            draft.tidy()
    assert [row["id"] for row in log_of(owner)] == ["5", "4"]
    assert owner.listed()["agent"]["bytes"] < 9 << 19
    agent.sh("rm -rf .git n")
    owner.draft("restore", "agent", "4")
    assert agent.sh("cat n; git fsck; git log --format=%s").split() == ["2", "2", "1", "0", "Start"]


def test_update_merges_and_moves_the_branch(owner, agent):
    agent.sh("git switch -qc fix; sed -i 's/a 2$/agent/' a.txt")
    owner.sh("sed -i 's/a 9$/owner/' a.txt; git rm -q b.txt; git commit -qam Later; echo new > c.txt; echo A=1 > .env")
    inode = agent.files.stat().st_ino
    assert owner.draft("update", "agent").out == "changed a.txt\ndeleted b.txt\nadded   c.txt\n"
    assert agent.sh("grep 'agent\\|owner' a.txt; git status --short") == "agent\nowner\n M a.txt\n?? c.txt\n"
    assert agent.sh("git rev-parse fix main") == 2 * owner.sh("git rev-parse main")
    row = owner.listed()["agent"]
    assert (row["changed"], row["commits"], row["behind"], agent.files.stat().st_ino) == (1, 0, False, inode)

    owner.draft("restore", "agent", log_of(owner)[0]["id"])
    assert owner.changed() == {"a.txt"} and owner.listed()["agent"]["behind"]
    owner.draft("apply", "agent")
    assert owner.sh("grep 'agent\\|owner' a.txt; ls") == "agent\nowner\na.txt\nc.txt\nnode_modules\n"


@pytest.mark.parametrize("has_history", [True, False])
def test_after_an_update_the_callers_commits_can_be_rebased_and_fetched(tmp_path, has_history):
    owner = Owned(tmp_path, FILES | ({} if has_history else {".env": "A=a-secret\n"}))
    agent = owner.coder()
    agent.sh("echo agent >> a.txt; git commit -qam Mine")
    owner.sh("echo owner >> b.txt; git commit -qam Later")
    assert "project/NAME" in owner.draft("update", "agent").err
    assert agent.sh("git rebase -q --autostash project/main > /dev/null; git status --short") == ""
    owner.draft("fetch", "agent")
    assert owner.sh("git log --format=%s draft/agent").split() == ["Mine", "Later", "Start"]


def test_an_update_that_conflicts_writes_nothing(owner, agent):
    agent.sh("echo agent >> a.txt")
    owner.sh("echo owner | tee -a a.txt b.txt")
    before = contents(agent.files)
    assert "\n  a.txt\n" in owner.draft("update", "agent", code=1).err
    assert contents(agent.files) == before and owner.changed() == {"a.txt"}


def test_revert_after_an_update_shows_the_change_again(owner, agent):
    agent.sh("sed -i 's/a 2$/agent/' a.txt")
    owner.sh("sed -i 's/a 9$/owner/' a.txt")
    for verb in ("apply", "update", "revert"):
        owner.draft(verb, "agent")
    patch = owner.draft("diff", "agent").out
    assert [line for line in patch.splitlines()[4:] if line[0] in "+-"] == ["-a 2", "+agent"]
    assert owner.sh("grep 'agent\\|owner' a.txt") == "owner\n"
