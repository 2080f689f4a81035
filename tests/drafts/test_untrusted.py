"""A draft is its caller's, in every byte and at every moment. Nothing in it runs, or leads the host, outside it."""

import os
import subprocess
import sys

import pytest

from support.drafts import SCALE, Owned, cases, contents, sh, write_files

PLANT = r"""
printf '#!/bin/sh\ntouch {ran}\ncat\n' > run; chmod +x run
git clone -q . nested; echo x >> a.txt; echo y >> nested/a.txt; git commit -qam Work
for top in . nested; do
    mkdir -p $top/.git/hooks
    for hook in post-checkout post-index-change reference-transaction pre-auto-gc post-merge; do
        cp run $top/.git/hooks/$hook
    done
    echo '* filter=x diff=x merge=x export-ignore eol=crlf ident' | tee $top/.gitattributes > $top/.git/info/attributes
    for key in core.fsmonitor core.pager core.alternateRefsCommand diff.external diff.x.textconv merge.x.driver \
        uploadpack.packObjectsHook filter.x.clean filter.x.smudge; do
        git -C $top config $key "touch {ran}; false"
    done
done
"""
# Swaps a folder and a file for links that lead outside, and back, as fast as it can.
SWAP = """
import ctypes, os, sys
os.symlink(sys.argv[1], "other-folder"), os.symlink(sys.argv[1] + "/a.txt", "other-file")
exchange = ctypes.CDLL(None).renameat2
print(flush=True)
for n in range(10**9):
    exchange(-100, b"lib", -100, b"other-folder", 2), exchange(-100, b"b.txt", -100, b"other-file", 2)
    if n % 2:
        os.sched_yield()
"""


@pytest.fixture
def owner(tmp_path):
    write_files(tmp_path / "outside", {"a.txt": "CANARY\n", "CANARY-name": "", ".gitignore": ""})
    return Owned(tmp_path / "app", {"a.txt": "a\n", "b.txt": "b\n", "lib/a.txt": "lib\n"})


def in_the_store(agent):
    return sh(agent.files.parent / "store", "git cat-file --batch-all-objects --batch")


def test_no_setting_hook_or_attribute_of_the_drafts_runs(owner, tmp_path):
    agent = owner.coder()
    agent.sh(PLANT.replace("{ran}", str(tmp_path / "ran")))
    assert "+x\n" in owner.draft("diff", "agent").out and owner.listed()["agent"]["commits"] == 1
    owner.sh("echo later >> b.txt; git commit -qam Later")
    for words in (["fetch"], ["apply"], ["update"], ["restore", "1"], ["update"], ["discard", "--force"]):
        owner.draft(words[0], "agent", *words[1:])
    assert not (tmp_path / "ran").exists()
    assert (owner.path / "nested/a.txt").read_bytes() == b"a\ny\n" and not (owner.path / "nested/.git").exists()


@cases(
    "script",
    [
        "rm -rf .git; echo 'gitdir: {other}/.git' > .git",
        "rm -rf .git; ln -s {other}/.git .git",
        "rm -rf .git/objects; ln -s {other}/.git/objects .git/objects; echo {id} > .git/refs/heads/main",
        "echo {other}/.git/objects > .git/objects/info/alternates; echo {id} > .git/refs/heads/main",
        "rm -r .git/refs .git/HEAD .git/info; ln -s {other}/.git/{{refs,info}} .git; mkfifo .git/HEAD .gitignore",
    ],
)
def test_a_repository_that_leads_elsewhere_is_neither_read_nor_written(owner, tmp_path, script):
    other, agent = Owned(tmp_path / "other", {"plan": "CANARY\n"}), owner.coder()
    before = contents(other.path, skip=())
    agent.sh(script.format(other=other.path, id=other.sh("git rev-parse HEAD").strip()))
    owner.draft("fetch", "agent", code=1)
    owner.draft("update", "agent")
    owner.draft("restore", "agent", "1")
    assert "CANARY" not in in_the_store(agent) and contents(other.path, skip=()) == before
    assert agent.sh("git log --format=%s") == "Start\n"


@pytest.mark.fuzz
def test_links_that_are_swapped_in_meanwhile_lead_nowhere(owner, tmp_path):
    agent, outside = owner.coder(), contents(tmp_path / "outside")
    command = [sys.executable, "-c", SWAP, tmp_path / "outside"]
    with subprocess.Popen(command, cwd=agent.files, stdout=subprocess.PIPE) as swapping:
        try:
            swapping.stdout.readline()
            for n in range(2 * SCALE):
                owner.sh(f"echo {n} > lib/new{n}")
                for words in (["diff"], ["apply"], ["revert"], ["update"], ["restore", "1"]):
                    owner.draft(words[0], "agent", *words[1:], code=None)
                owner.sh("git reset -q --hard; git clean -qfd")
        finally:
            swapping.kill()
    assert contents(tmp_path / "outside") == outside and "CANARY" not in in_the_store(agent)


def test_apply_writes_what_diff_showed_though_the_caller_goes_on(owner, monkeypatch):
    agent = owner.coder()
    agent.sh("echo shown | tee a.txt new.txt")
    shown, rename = contents(agent.files), os.replace
    owner.draft("diff", "agent")

    def with_the_caller_busy(*args):
        if args[1].endswith("draft.json"):  # from its checkpoint on, at each step of the apply
            agent.sh("echo unseen | tee -a a.txt new.txt more.txt")
        rename(*args)

    monkeypatch.setattr(os, "replace", with_the_caller_busy)
    owner.draft("apply", "agent")
    assert contents(owner.path) == shown and owner.changed() == {"a.txt", "new.txt", "more.txt"}
